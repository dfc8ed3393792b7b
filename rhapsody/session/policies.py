"""The policies of a session, checked in the script and packed for the controller."""

import os
import pickle
import sys
from collections.abc import Iterable
from typing import Any

from rhapsody import plugins
from rhapsody.client import failures, pickling
from rhapsody.errors import SpecError
from rhapsody.specs.units import format_size

_KINDS = {"order": ("decide",), "scale": ("replicas",), "watch": ("lags", "distrusts"), "power": ("shed",)}
"""The methods that a policy of each kind needs."""
_MOST_BYTES = 80 * 1024
"""They go on a command line as Base64, where Linux takes 128 KiB for one argument."""


def packed(policies: Any) -> tuple[bytes, ...]:
    if isinstance(policies, str | dict) or hasattr(policies, "kind") or not isinstance(policies, Iterable):
        policies = () if policies is None else (policies,)
    by_kind: dict[str, object] = {}
    for policy in map(_checked, policies):
        if policy.kind in by_kind:
            both = f"{type(by_kind[policy.kind]).__name__} and {type(policy).__name__}"
            raise SpecError(f"policies: {both} are both of the kind {policy.kind!r}, and a run has one of each kind")
        by_kind[policy.kind] = policy
    pickles = tuple(map(_pickled, by_kind.values()))
    if (size := sum(map(len, pickles))) > _MOST_BYTES:
        raise SpecError(f"policies: pickled, they take {format_size(size)}, and the most is {format_size(_MOST_BYTES)}")
    return pickles


def _checked(policy: Any) -> Any:
    if isinstance(policy, str):
        policy = _named(policy)
    if isinstance(policy, type):
        raise SpecError(f"policies: {policy.__name__} is a class. Pass an instance: {policy.__name__}(...)")
    if not isinstance(getattr(policy, "kind", None), str):
        raise SpecError(f"policies: {policy!r:.80} is not a policy, such as rhapsody.policies.Backfill()")
    name = type(policy).__name__
    if policy.kind not in _KINDS:
        raise SpecError(f"policies: {name} is of the kind {policy.kind!r}, but a session takes {', '.join(_KINDS)}")
    for method in _KINDS[policy.kind]:
        if not callable(getattr(policy, method, None)):
            raise SpecError(f"policies: {name} is of the kind {policy.kind!r}, so it needs a method {method}")
    return policy


def _named(name: str) -> object:
    if name not in (installed := plugins.installed("policies")):
        raise SpecError(f"policies: no policy {name!r} is installed. There are {', '.join(sorted(installed))}")
    make = plugins.load("policies", name)
    try:
        return make()
    except TypeError as error:
        raise SpecError(f"policies: {name!r} needs arguments, so pass an instance: {error}") from None


def _pickled(policy: object) -> bytes:
    try:
        pickled = pickling.dumps(policy)
    except Exception as error:
        raise SpecError(f"policies: {type(policy).__name__} cannot be pickled: {failures.summary(error)}") from error
    if type(policy).__module__.startswith("rhapsody."):
        return pickled
    return pickle.dumps(pickling.Call(_load, pickled, [os.path.abspath(folder) for folder in sys.path]))


def _load(pickled: bytes, import_path: list[str]) -> object:
    """In the controller, which would not find a module that lies beside the script."""
    sys.path += [folder for folder in import_path if folder not in sys.path]
    return pickle.loads(pickled)
