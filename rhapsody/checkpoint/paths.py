"""Where a node keeps its buffers."""

PIECE_BYTES = 4 << 20
"""Between nodes, a piece holds up every other message that is behind it."""


def buffer_path(scratch: str, buffer: str) -> str:
    return f"{scratch}/buffers/{buffer}"
