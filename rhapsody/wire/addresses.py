"""What this node's agent has published for the node's processes: URLs, the secret, and what each service is.

Each rank's wrapper imports this, so it uses next to nothing.
"""

import marshal
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

_PROXIES = ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")
_NO_PROXY = ("no_proxy", "NO_PROXY")

Traits = tuple[bool, str, int]
"""Of a service: whether it runs a command, its routing, and how many calls its replicas can take at once."""


class Addresses:
    def __init__(self, secret: bytes, ip: str, variables: dict[str, str], services: dict[str, Traits]) -> None:
        self.secret, self.ip, self.variables, self.services = secret, ip, variables, services

    def added_to(self, env: "Mapping[str, str]") -> dict[str, str]:
        """The variables for a process that has `env`. A site's proxy could not reach us, and must not see the token."""
        if not any(name in env for name in _PROXIES):
            return self.variables
        direct = [host for name in _NO_PROXY for host in env.get(name, "").split(",") if host]
        return self.variables | dict.fromkeys(_NO_PROXY, "*" if "*" in direct else ",".join({*direct, self.ip}))

    def publish(self, scratch: str) -> None:
        with open(f"{scratch}/addresses.new", "wb") as file:
            marshal.dump((self.secret, self.ip, self.variables, self.services), file)
        os.rename(f"{scratch}/addresses.new", f"{scratch}/addresses")


_NONE = Addresses(b"", "", {}, {})
_latest: dict[str, tuple[object, Addresses]] = {}


def read(scratch: str) -> Addresses:
    """The same object until something changes. Empty once the run has ended."""
    path = f"{scratch}/addresses"
    try:
        found = os.stat(path)
        stamp = found.st_ino, found.st_mtime_ns, found.st_size
        known, addresses = _latest.get(scratch, (None, _NONE))
        if stamp != known:
            with open(path, "rb") as file:
                _latest[scratch] = _, addresses = stamp, Addresses(*marshal.load(file))
    except FileNotFoundError:
        return _NONE
    return addresses
