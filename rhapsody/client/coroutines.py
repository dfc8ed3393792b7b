"""Users' functions and methods may be `async def`."""

from types import CoroutineType
from typing import Any


def awaited(value: Any) -> Any:
    if type(value) is not CoroutineType:
        return value
    import asyncio

    return asyncio.run(value)
