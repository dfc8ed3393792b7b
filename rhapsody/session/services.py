"""Starting a service."""

import os
import sys
from functools import partial

from rhapsody.client import failures, stamps
from rhapsody.client.content import files_of
from rhapsody.client.definitions import fingerprint
from rhapsody.client.digest import atoms_as_bytes, hash_bytes
from rhapsody.messages.control import StartService
from rhapsody.messages.services import ServicePlan
from rhapsody.serving.caller import Caller
from rhapsody.serving.handle import ServiceHandle
from rhapsody.serving.replica import build_model
from rhapsody.specs.service import Service
from rhapsody.submitting.cwd import cwd
from rhapsody.submitting.templates import Templates

_POOL_RUNTIMES = {"dask": "dask-replicas", "ray": "ray-pool-replicas"}


def start_service(spec: Service, templates: Templates, caller: Caller) -> ServiceHandle:
    plan, key = _plan(spec, templates)
    named = (spec.args, dict(spec.kwargs), plan.container)
    staged = [stamps.stamp(os.fsencode(path)) for path in plan.stage]
    plan.content = hash_bytes(key + files_of(named) + atoms_as_bytes(staged))
    reply = caller.ask(StartService(0, plan))
    if reply.failure:
        raise failures.to_exception(reply.failure, f"service {plan.name!r}", caller.run_dir, plan.name)
    caller.unretrieved.renew(plan.name)
    return ServiceHandle(caller, (plan.name, reply.answer), key, is_pool=spec.model is None, resumes=bool(spec.resume))


def _plan(spec: Service, templates: Templates) -> tuple[ServicePlan, bytes]:
    """The plan, and what the service adds to the key of a task that gets its handle."""
    plan = ServicePlan(
        name=spec.name,
        shape=spec._shape(),
        model=None,
        workdir=cwd(),
        replicas=spec.replicas,
        max_batch=0,
        restarts=spec.restarts,
        start_timeout=spec.start_timeout,
        env=tuple(sorted(spec.env.items())),
        setup=spec.setup,
        container=spec.container,
        stage=tuple(map(os.path.expanduser, spec.stage)),
    )
    environment = plan.env, plan.setup, plan.container, plan.stage
    if spec.model is None:
        plan.runtime = _POOL_RUNTIMES[str(spec.runtime)]
        plan.import_path = tuple(map(os.path.abspath, sys.path))
        return plan, hash_bytes(atoms_as_bytes((spec.name, environment, spec.runtime)))
    snapshot = templates.snapshot(partial(build_model, spec.model, spec.args, dict(spec.kwargs)), spec.name)
    plan.model, plan.max_batch = snapshot.code, spec.max_batch
    named = fingerprint(None, spec.model.partition(":")[0]).key if isinstance(spec.model, str) else b""
    return plan, hash_bytes(snapshot.fingerprint.key + named + atoms_as_bytes((spec.name, environment)))
