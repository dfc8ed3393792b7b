"""The node's gateway, store and checkpoint daemon, and the addresses at which its processes find them."""

from contextlib import suppress

from rhapsody.messages.allocation import Place
from rhapsody.messages.services import Routes, url_variable
from rhapsody.messages.store import STORE, STORE_VARIABLE
from rhapsody.node.daemons import Daemon, RayDaemon
from rhapsody.wire import sockets, tokens
from rhapsody.wire.addresses import Addresses


class Endpoints:
    """They listen where Ray does: on loopback, unless the run spans nodes."""

    def __init__(self, place: Place, ray: RayDaemon) -> None:
        self._place, self._ip = place, ray.ip
        self._gateway = Daemon(place, sockets.GATEWAY, "rhapsody.serving.gateway.gateway:Gateway")
        self._store = Daemon(place, sockets.STORE, "rhapsody.store.daemon:StoreDaemon")
        # It keeps nothing that its successor lacks, so its deaths cost only time.
        Daemon(place, sockets.CHECKPOINT, "rhapsody.checkpoint.daemon:CheckpointDaemon", most_deaths=200)
        secret = bytes.fromhex(tokens.derive(bytes.fromhex(ray.token), "http"))
        self._addresses = Addresses(secret, ray.ip, {STORE_VARIABLE: self._store.url(STORE, ray.ip)}, {})
        self._publish()

    def on_routes(self, routes: Routes) -> None:
        name, addresses = routes.service, self._addresses
        self._gateway.publish(name, routes)
        traits = routes.server is not None, routes.routing, routes.most * routes.max_batch
        if traits != addresses.services.get(name):
            addresses.services[name] = traits
            if routes.max_batch:
                addresses.variables[url_variable(name)] = self._gateway.url(name, self._ip)
            self._publish()

    def _publish(self) -> None:
        with suppress(FileNotFoundError):  # the keeper is clearing up
            self._addresses.publish(self._place.scratch)
