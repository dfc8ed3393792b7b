"""A call that a client of the API has pickled. Only the worker opens it."""

import pickle
from typing import Any

from rhapsody.client import pickling
from rhapsody.client.snapshot import Restorer

_restorer = Restorer("")


def call_pickled(pickled: bytes, *results: Any) -> Any:
    """`pickled` holds the function's snapshot and the arguments, whose gaps `results` fill."""
    code, arguments = pickle.loads(pickled)
    function = _restorer.restore(code)
    args, kwargs = pickling.loads(arguments, results)
    return function(*args, **kwargs)
