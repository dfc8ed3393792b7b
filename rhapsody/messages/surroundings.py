"""What a node must prepare before a task or a replica can start."""

from msgspec import Struct

from rhapsody.messages.services import ServicePlan
from rhapsody.messages.tasks import Template


class Surroundings(Struct, frozen=True, array_like=True):
    """A warm process serves only work whose surroundings are equal."""

    env: tuple[tuple[str, str], ...]
    setup: tuple[str, ...]
    container: str | None
    stage: tuple[str, ...]
    workdir: str
    files: tuple[str, ...] = ()
    """What the work reads and writes, and a container must therefore see."""
    import_path: tuple[str, ...] = ()
    """The script's, where Python runs in a container."""


def surroundings_of(work: Template | ServicePlan) -> Surroundings | None:
    """None where there is nothing to prepare."""
    if not (work.setup or work.container or work.stage):
        return None
    if not work.container:
        return Surroundings(work.env, work.setup, None, work.stage, work.workdir)
    if isinstance(work, Template):
        files = (*work.inputs, *work.outputs, *filter(None, (work.stdout, work.stderr)))
        import_path = tuple(work.function.import_path) if work.function else ()
    else:
        files, import_path = (), tuple(work.model.import_path) if work.model else work.import_path
    return Surroundings(work.env, work.setup, work.container, work.stage, work.workdir, files, import_path)
