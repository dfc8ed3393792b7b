"""The run's policies: the script's, or else the defaults."""

import pickle

from rhapsody import plugins
from rhapsody.client import failures
from rhapsody.errors import SpecError
from rhapsody.messages.control import Launch
from rhapsody.messages.plugins import ScalingPolicy, SchedulingPolicy, WatchPolicy


def load_policies(launch: Launch) -> tuple[SchedulingPolicy, ScalingPolicy, WatchPolicy | None]:
    try:
        given = {policy.kind: policy for policy in map(pickle.loads, launch.policies)}
    except Exception as error:
        raise SpecError(f"the controller cannot load a policy: {failures.summary(error)}") from error
    for kind, default in (("order", "backfill"), ("scale", "autoscale")):
        if kind not in given:
            given[kind] = plugins.load("policies", default)()
    return given["order"], given["scale"], given.get("watch")
