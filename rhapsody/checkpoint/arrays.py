"""NumPy arrays and torch tensors as safetensors has them, and back. torch is imported only for a state that has it."""

import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from rhapsody.checkpoint.image import Array

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

_CODES = {
    **{f"{name}{bits}": f"{code}{bits}" for name, code in (("int", "I"), ("uint", "U")) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{"bool": "BOOL", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
}
_PAIRS = {"complex32": "F16", "complex64": "F32", "complex128": "F64"}


def describe(value: Any, name: str) -> Array | None:
    """None for what is no plain, dense array."""
    if type(value) in (np.ndarray, np.memmap):
        dtype = value.dtype
        if dtype.hasobject or dtype.metadata or dtype.isbuiltin == 2 or not dtype.itemsize:
            return None
        is_fortran = value.flags.f_contiguous and not value.flags.c_contiguous
        with suppress(ValueError):  # its fields overlap, or are out of order
            return Array(name, dtype_to_descr(dtype), value.shape, "fortran" if is_fortran else "numpy")
    if (torch := sys.modules.get("torch")) and type(value) in (torch.Tensor, torch.nn.Parameter):
        if value.layout != torch.strided or value.is_quantized or value.is_nested or value.is_meta:
            return None
        dtype = str(value.dtype).removeprefix("torch.")
        return Array(
            name,
            dtype,
            tuple(value.shape),
            "torch" if type(value) is torch.Tensor else "parameter",
            value.requires_grad,
        )
    return None


def as_stored(value: Any) -> tuple[str, tuple[int, ...], int]:
    """Type, shape and bytes. A type that safetensors lacks gets a last axis, of two floats or of its bytes."""
    name, shape, size = str(value.dtype).removeprefix("torch."), tuple(value.shape), value.nbytes
    if name in _CODES:
        return _CODES[name], shape, size
    return (_PAIRS[name], (*shape, 2), size) if name in _PAIRS else ("U8", (*shape, value.dtype.itemsize), size)


def flat_bytes(value: Any) -> Bytes | None:
    """Its own memory, if that is the CPU's and holds it as the file will."""
    if isinstance(value, np.ndarray):
        return value.reshape(-1).view(np.uint8) if value.flags.c_contiguous else None
    if value.device.type != "cpu" or not value.is_contiguous() or value.is_conj() or value.is_neg():
        return None
    flat: Bytes = value.detach().as_strided([value.numel()], [1]).view(sys.modules["torch"].uint8).numpy()
    return flat


def copy_into(target: Bytes, value: Any) -> None:
    if isinstance(value, np.ndarray):
        np.copyto(target.view(value.dtype).reshape(value.shape), value)
    else:
        sys.modules["torch"].from_numpy(target).view(value.dtype).view(value.shape).copy_(value.detach())


def item_size(array: Array) -> int:
    dtype = getattr(import_module("torch"), array.dtype) if _is_torch(array) else _numpy_dtype(array.dtype)
    return int(dtype.itemsize)


def from_bytes(data: Bytes, array: Array, shape: tuple[int, ...]) -> Any:
    """It shares the memory."""
    if not _is_torch(array):
        value = data.view(_numpy_dtype(array.dtype)).reshape(shape)
        return np.asfortranarray(value) if array.kind == "fortran" else value
    torch = import_module("torch")
    dtype = getattr(torch, array.dtype)
    tensor = torch.from_numpy(data).view(dtype).view(shape) if data.size else torch.empty(shape, dtype=dtype)
    if array.kind == "parameter":
        return torch.nn.Parameter(tensor, array.requires_grad)
    return tensor.detach().requires_grad_(array.requires_grad)


def _is_torch(array: Array) -> bool:
    return array.kind in ("torch", "parameter")


def _numpy_dtype(description: Any) -> np.dtype[Any]:
    return descr_to_dtype(_with_tuples(description))


def _with_tuples(description: Any) -> Any:
    """JSON has made lists of each field's tuple, and of its title and shape."""
    if isinstance(description, str):
        return description
    return [
        (name if isinstance(name, str) else tuple(name), _with_tuples(inner), *map(tuple, shape))
        for name, inner, *shape in description
    ]
