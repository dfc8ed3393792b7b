from msgspec import Struct


class Message(Struct, tag=True, array_like=True, gc=False):
    """Encoded as an array: the class name, then the fields in order. Messages never form cycles."""
