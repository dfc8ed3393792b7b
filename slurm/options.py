"""Options of sbatch and srun, as users write them and as an #SBATCH line holds them."""

import re
from typing import NamedTuple

_LONG = {
    **{"A": "account", "C": "constraint", "J": "job-name", "N": "nodes", "S": "core-spec"},
    **{"G": "gpus", "W": "wait", "a": "array", "p": "partition", "q": "qos", "s": "oversubscribe", "t": "time"},
}
_REFUSED = {
    "nodes": "Give --nodes to rhapsody sbatch itself",
    "time": "Give --time to rhapsody sbatch itself",
    "array": "All of an array's jobs would use one run directory. Sweep inside the run instead",
    "wrap": "The script has its own command",
    "wait": "Each job of a chain would wait for the next",
}
_OPTION = re.compile(r"--([A-Za-z][\w-]*)(?:(?:=| +)(.*))?|-([A-Za-z]) *(.+)?", re.DOTALL | re.ASCII)


class Option(NamedTuple):
    name: str
    value: str | None = None

    def __str__(self) -> str:
        if len(self.name) == 1:
            return f"-{self.name}{self.value or ''}"
        return f"--{self.name}" if self.value is None else f"--{self.name}={self.value}"

    def directive(self) -> str:
        """sbatch splits such a line by rules of its own, which are not the shell's."""
        value = self.value
        if value and not re.fullmatch(r"[\w%+,./:=@-]+", value):
            value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
        # Anywhere in the line, even in quotes, either word would start a second job.
        return re.sub(r"(?i)(het|pack)(job)", r"\1\\\2", str(Option(self.name, value)))


def parse_option(option: str) -> Option:
    """All that follows the name is its value."""
    match = _OPTION.fullmatch(option.lstrip())
    if not match:
        raise ValueError(f"{option!r:.80} is not an option. Give one such as '--exclusive' or '--mail-type=END'")
    if not option.isprintable():
        raise ValueError(f"{option!r:.80} has a line break or a control character, which Slurm cannot take. Remove it")
    if re.match(r"-[\w-]+ +-", option.lstrip()):
        raise ValueError(f"{option!r:.80} is more than one option. Give each by itself")
    parsed = Option(match[1], match[2]) if match[1] else Option(_LONG.get(match[3], match[3]), match[4])
    if parsed.name in _REFUSED:
        raise ValueError(f"leave out {option!r:.80}. {_REFUSED[parsed.name]}")
    return parsed
