"""A rank's part is a safetensors file, in memory as on disk. Its metadata holds the structure of the state."""

from typing import Any, Literal

from msgspec import Raw, Struct, json

_METADATA, _STRUCTURE = "__metadata__", "rhapsody"
RESERVED_NAME = _METADATA
ALIGNMENT = 64
MOST_HEADER_BYTES = 100_000_000
"""What readers of safetensors accept."""


class Entry(Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Node(Struct, tag=str.lower, omit_defaults=True):
    pass


class Plain(_Node):
    value: bool | int | float | str | None


class Pickled(_Node):
    name: str


class Array(_Node):
    name: str
    dtype: Any
    """torch's name for it, or NumPy's description."""
    shape: tuple[int, ...]
    kind: Literal["numpy", "fortran", "torch", "parameter"]
    requires_grad: bool = False


class Part(_Node):
    array: Array
    offset: tuple[int, ...]
    shape: tuple[int, ...]


class Items(_Node):
    items: list["Node"]
    is_tuple: bool = False


class Mapping(_Node):
    keys: list[str] | Pickled
    values: list["Node"]
    attributes: "Node | None" = None
    """Those of an `OrderedDict`. torch keeps its modules' versions there."""


Node = Plain | Pickled | Array | Part | Items | Mapping


def header_of(entries: dict[str, Entry], structure: Node) -> bytes:
    """With its length in front, and padded so that the data is aligned."""
    text = json.encode({_METADATA: {_STRUCTURE: json.encode(structure).decode()}, **entries})
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def parse_header(text: bytes) -> tuple[dict[str, Entry], Node]:
    fields = json.decode(text, type=dict[str, Raw])
    metadata = json.decode(fields.pop(_METADATA), type=dict[str, str])
    entries = {name: json.decode(raw, type=Entry) for name, raw in fields.items()}
    return entries, _decode_structure(metadata[_STRUCTURE])


_decode_structure = json.Decoder(Node).decode
