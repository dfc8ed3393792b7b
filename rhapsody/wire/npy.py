"""NumPy's `.npy` format, without a copy of the data. It never unpickles."""

from copy import deepcopy
from functools import lru_cache
from io import BytesIO
from math import prod
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

MAGIC = b"\x93NUMPY"
CONTENT_TYPE = "application/x-npy"
LONGEST_HEADER = 10_000


def parts(array: "np.ndarray[Any, Any]") -> tuple[bytes, memoryview]:
    """The header and the data. Raises `ValueError` for what the format cannot hold as plain data."""
    if array.dtype.hasobject or array.dtype.metadata or array.dtype.isbuiltin == 2 or not array.dtype.itemsize:
        raise ValueError(f"an array of {array.dtype} is not plain data")
    fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    return _header(array.dtype, fortran, array.shape), array.ravel("F" if fortran else "C").view("u1").data


def view(buffer: Any) -> "np.ndarray[Any, Any]":
    """An array over the buffer's own memory. Raises `ValueError`."""
    import numpy as np

    data = memoryview(buffer)
    dtype, fortran, shape, offset = layout(data, len(data))
    dtype = deepcopy(dtype) if dtype.names else dtype  # it is cached, and its fields can be renamed in place
    return np.frombuffer(data, dtype, prod(shape), offset).reshape(shape, order="F" if fortran else "C")


def layout(start: bytes | memoryview, size: int) -> "tuple[np.dtype[Any], bool, tuple[int, ...], int]":
    """From the start of a file of this size: type, order, shape and where the data begins. Raises `ValueError`."""
    width = 2 if start[6:7] == b"\1" else 4
    offset = 8 + width + int.from_bytes(start[8 : 8 + width], "little")
    if start[:6] != MAGIC or offset > min(size, LONGEST_HEADER):
        raise ValueError("it does not start with a header of the .npy format")
    if start[6] > 2:
        raise ValueError("its version of the .npy format is not 1 or 2. Give its fields names in ASCII")
    dtype, fortran, shape = _parsed(bytes(start[:offset]))
    if (expected := dtype.itemsize * prod(shape)) != size - offset:
        raise ValueError(f"its header announces {expected:,} bytes of data, and it has {size - offset:,}")
    return dtype, fortran, shape, offset


@lru_cache(256)
def _header(dtype: "np.dtype[Any]", fortran: bool, shape: tuple[int, ...]) -> bytes:
    from numpy.lib import format

    fields = {"descr": format.dtype_to_descr(dtype), "fortran_order": fortran, "shape": shape}
    format.write_array_header_1_0(file := BytesIO(), fields)
    if file.tell() > LONGEST_HEADER:
        raise ValueError("the array's type has too many fields")
    return file.getvalue()


@lru_cache(256)
def _parsed(header: bytes) -> "tuple[np.dtype[Any], bool, tuple[int, ...]]":
    from numpy.lib import format

    file = BytesIO(header)
    try:
        read = format.read_array_header_1_0 if format.read_magic(file) == (1, 0) else format.read_array_header_2_0
        shape, fortran, dtype = read(file)
    except Exception as error:  # it evaluates the header's text, which can fail in many ways
        raise ValueError(f"its header is not of the .npy format: {error!s:.200}") from None
    if dtype.hasobject or not dtype.itemsize or min(shape, default=0) < 0:
        raise ValueError("its header does not describe an array of plain data")
    return dtype, fortran, shape
