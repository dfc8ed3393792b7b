"""A function that is imported only where it runs."""

from pkgutil import resolve_name
from typing import Any


class ByName:
    """For `module:name` that the submitting process cannot import."""

    def __init__(self, reference: str) -> None:
        from rhapsody.client.definitions import fingerprint

        self.reference = reference
        self.source = fingerprint(None, reference.partition(":")[0]).key  # makes the module's text part of the key

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return resolve_name(self.reference)(*args, **kwargs)
