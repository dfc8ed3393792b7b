"""The words of a command or a shell line that may be files or programs. A word too many costs only a look."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from rhapsody.client import stamps

_SHELLS = ("bash", "sh")
_BEFORE_A_COMMAND = frozenset({"then", "do", "else", "if", "while", "until", "!", "{"})
_WRAPPERS = frozenset(
    {"env", "exec", "time", "timeout", "nice", "nohup", "stdbuf", "taskset", "numactl", "xargs"}
    | {"srun", "mpirun", "mpiexec"}
)
_BUILT_IN = frozenset({"echo", "printf", "test", "[", "true", "false", "kill", "pwd", "cd"})
_is_plain = re.compile(r"[\w.+][\w.+-]*").fullmatch


@lru_cache(maxsize=64)
def read_command(command: tuple[str, ...]) -> tuple[list[bytes], list[bytes], list[bytes]]:
    """What may be files among its arguments, and in its shell line, and the programs that it takes from PATH."""
    if not command:
        return [], [], []
    program, *arguments = command
    words: list[bytes] = []
    commands: list[bytes] = []
    if os.path.basename(program) in _SHELLS and arguments[1:] and re.fullmatch(r"-[a-z]*c[a-z]*", arguments[0]):
        words, commands = read_line(arguments[1])
        arguments = arguments[3:]
    elif os.path.basename(program) in _WRAPPERS:
        commands = [os.fsencode(word) for word in arguments if _is_plain(word)]
    if os.sep in program:
        return list(stamps.names_in([program, arguments])), words, commands
    return list(stamps.names_in(arguments)), words, [os.fsencode(program), *commands]


@lru_cache(maxsize=64)
def read_line(line: str) -> tuple[list[bytes], list[bytes]]:
    """A shell line's words, but for the files that it redirects to, and the plain names of its commands."""
    words, commands, folders = [], [], []
    starts, wrapped, before = True, False, ""
    for token in _tokens(re.sub(r"\$PWD/|\$\{PWD}/|\$\(pwd\)/", "./", line)):
        if _is_operator(token):
            starts, wrapped = not {"<", ">"}.intersection(token), False
        elif _is_operator(before) and ">" in before:
            pass
        elif not (starts and (token in _BEFORE_A_COMMAND or re.match(r"\w+=", token))):
            if (starts or wrapped) and _is_plain(token) and token not in _BUILT_IN:
                commands.append(os.fsencode(token))
            if not (starts and _is_plain(token)):
                words.append(token)
            for inner in re.findall(r"\$\(([^()]*)\)", token):
                words += inner.split()
            folders += [token] * (before == "cd")
            starts, wrapped = False, wrapped or (starts and token in _WRAPPERS)
        before = token
    words += [os.path.join(folder, word) for folder in folders for word in words]
    return list(stamps.names_in(words)), list(dict.fromkeys(commands))


def _is_operator(token: str) -> bool:
    return bool(token) and not token.strip("();<>|&\n")


def _tokens(line: str) -> Iterator[str]:
    """A quote in a comment or a here-document may pair up with any other, so each line is also read by itself."""
    line = line.replace("\\\n", "")
    for text in dict.fromkeys([line, *line.split("\n")]):
        reader = shlex.shlex(text, posix=True, punctuation_chars="();<>|&\n")
        reader.whitespace, reader.whitespace_split, reader.commenters = " \t\r", True, ""
        with suppress(ValueError):
            yield from reader
        yield "\n"
