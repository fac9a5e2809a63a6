"""Messages to and from other nodes: where to send them, and whose to heed.

Nothing is heeded from another cluster, or from a second process that claims a node id while the first is alive.
"""

from __future__ import annotations

from collections.abc import Callable

from skidway.broker.config import NodeConfig, NodeError
from skidway.broker.node.environment import Environment
from skidway.coordinator.controller.sessions import Sessions
from skidway.coordinator.metadata.image import Image
from skidway.internal.v1 import peer_pb2 as pb


class Peers:
    def __init__(self, config: NodeConfig, env: Environment, image: Callable[[], Image]) -> None:
        self.cluster_id = ""
        self.incarnation = env.random_id()
        self.sessions = Sessions(config.node_id, env.now())
        self._config = config
        self._env = env
        self._image = image
        self._rejected_by: set[int] = set()

    def others(self) -> list[int]:
        known = {*self._config.voters, *self._image().brokers, *self.sessions.heard(self._env.now())}
        return sorted(known - {self._config.node_id})

    def address_of(self, node: int) -> str:
        if node in self._config.voters:
            return self._config.voters[node]
        session = self.sessions.get(node)
        if session is not None and session.status.address:
            return session.status.address
        broker = self._image().brokers.get(node)
        return broker.address if broker else ""

    def nodes_at(self, address: str) -> list[int]:
        return [node for node in self.others() if self.address_of(node) == address]

    def send(self, node: int, message: pb.LinkRequest, address: str = "") -> None:
        message.cluster_id, message.incarnation = self.cluster_id, self.incarnation
        message.sender, message.receiver = self._config.node_id, node
        if address := address or self.address_of(node):
            self._env.network.send(address, message)

    def admit(self, message: pb.LinkRequest) -> bool:
        """Whether to heed a message. Raises `NodeError` once a majority of the voters has rejected this process."""
        if message.receiver != self._config.node_id:
            return False
        if message.HasField("rejection"):
            self._note_rejection(message.sender, message.rejection)
            return False
        if message.cluster_id and self.cluster_id and message.cluster_id != self.cluster_id:
            self._reject(
                message,
                f"the data directory belongs to cluster {message.cluster_id}, but the voters are of cluster "
                f"{self.cluster_id}: use this node's own directory, or an empty one, or correct --voters",
            )
            return False
        if message.sender == self._config.node_id:
            return False
        if self.sessions.admit(message.sender, message.incarnation, self._env.now()):
            return True
        if self.sessions.is_duplicate(message.sender, message.incarnation):
            self._reject(
                message,
                f"node id {message.sender} is in use by a live broker at {self.address_of(message.sender)}: "
                "choose another --node-id, or stop that broker",
            )
        return False

    def _reject(self, message: pb.LinkRequest, reason: str) -> None:
        # Only a heartbeat says where its sender is.
        if message.status.address:
            rejection = pb.Rejection(incarnation=message.incarnation, reason=reason)
            self.send(message.sender, pb.LinkRequest(rejection=rejection), message.status.address)

    def _note_rejection(self, sender: int, rejection: pb.Rejection) -> None:
        if rejection.incarnation == self.incarnation and sender in self._config.voters:
            self._rejected_by.add(sender)
            if len(self._rejected_by) >= self._config.majority:
                raise NodeError(rejection.reason)
