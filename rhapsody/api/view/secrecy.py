"""A task may print its environment, or be given a token as an argument. Whoever may only read must not learn it."""

import re
from typing import AnyStr

LONGEST_TOKEN = 80

_TOKEN = r"rh(?:-?[0-9]{1,20}|read|agent)_[0-9a-f]{40}"
_IN_TEXT, _IN_BYTES = re.compile(_TOKEN), re.compile(_TOKEN.encode())


def hidden(text: AnyStr) -> AnyStr:
    """Of the same length, so that offsets hold."""
    if isinstance(text, str):
        return _IN_TEXT.sub(lambda token: "*" * len(token[0]), text)
    return _IN_BYTES.sub(lambda token: b"*" * len(token[0]), text)
