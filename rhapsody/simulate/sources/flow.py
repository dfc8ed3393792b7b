"""A workflow file, whose tasks take as long as their estimates say."""

from pathlib import Path

from rhapsody.errors import SpecError
from rhapsody.messages.tasks import Template
from rhapsody.simulate.workload import Sizing, Work, Workload
from rhapsody.specs.service import Service
from rhapsody.submitting.templates import route
from rhapsody.workflow import load


def read_flow(path: Path) -> Workload:
    workflow = load(path)
    workload = Workload(policies=list(workflow.policies.values()))
    workload.steps = [_sizing(service) for service, _ in workflow.services]
    ids: dict[str, range] = {}
    for step in workflow.steps.values():
        first = len(workload.steps) + 1
        ids[step.name] = range(first, first + step.sweep.size)
        awaited = tuple(task for link in step.links if not link.pairs for task in ids[link.name])
        last = None
        for index, call in enumerate(step.calls(workflow.stand_ins)):
            if (spec := call.spec) is not last:
                if spec.estimate is None:
                    where = f"{path}:{step.node.line}: tasks.{step.name}"
                    raise SpecError(f"{where}: a simulation needs its duration. Add one, as in `estimate: 10 min`")
                last, (runtime, pool) = spec, route(spec)
                template = Template(spec.name or step.name, runtime, "/", spec._shape(), pool=pool)
                template.priority, template.estimate = spec.priority, spec.estimate
                can_stop = bool(template.shape.most_ranks or (spec.restart and spec.restart._plan().can_be_told))
            own = tuple(ids[link.name][row] for link in step.links if link.pairs for row in link.rows_for(index))
            workload.steps.append(Work(first + index, template, spec.estimate or 0.0, awaited + own, can_stop=can_stop))
    return workload


def _sizing(service: Service) -> Sizing:
    least, most = service.replicas if isinstance(service.replicas, tuple) else (service.replicas, service.replicas)
    return Sizing(service.name, service._shape(), max(least, 1), most if service.runtime else 0, service.priority)
