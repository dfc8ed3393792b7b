"""Tells the store's daemons which nodes there are, and which of them are lost."""

from rhapsody.messages import store
from rhapsody.messages.allocation import NodeInfo
from rhapsody.wire.channel import Channel

_SHARE_OF_MEMORY = 4


class Members:
    def __init__(self, nodes: list[NodeInfo], store_memory: int | None) -> None:
        self._limits = {node.name: store_memory or node.memory // _SHARE_OF_MEMORY for node in nodes}
        self.lost: list[str] = []
        self._watchers: list[Channel] = []

    def watch(self, channel: Channel) -> None:
        self._watchers.append(channel)
        channel.send(store.Members(self._limits, self.lost))

    def on_node_lost(self, node: str) -> None:
        self.lost.append(node)
        self._watchers = [channel for channel in self._watchers if not channel.closed]
        for channel in self._watchers:
            channel.send(store.MemberLost(node))
