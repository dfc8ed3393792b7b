"""The media types of values that are not JSON."""

from rhapsody.messages.store import Kind
from rhapsody.wire import npy

PICKLE = "application/x-python-pickle"
MEDIA_TYPES: dict[Kind, str] = {"bytes": "application/octet-stream", "npy": npy.CONTENT_TYPE, "pickle": PICKLE}
KINDS = {media_type: kind for kind, media_type in MEDIA_TYPES.items()}
