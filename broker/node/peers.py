"""Messages to and from other nodes: where to send them, and whose to heed.

Nothing is heeded from another cluster, or from a second process that claims a node id while the first is alive.
A node too old for the cluster's feature level is not heeded either, and can read nothing but its rejection.
"""

from __future__ import annotations

from collections.abc import Callable

import structlog

from skidway.broker.config import NodeConfig, NodeError
from skidway.broker.node.environment import Environment
from skidway.coordinator.controller.sessions import Sessions
from skidway.coordinator.metadata.image import Image
from skidway.coordinator.metadata.levels import FIRST_LEVEL, LATEST_LEVEL
from skidway.internal.v1 import peer_pb2 as pb

_NO_NODE = -1

log = structlog.get_logger()


class Peers:
    def __init__(self, config: NodeConfig, env: Environment, image: Callable[[], Image]) -> None:
        self.cluster_id = ""
        self.incarnation = env.random_id()
        self.sessions = Sessions(config.node_id, env.now())
        self.known_level = LATEST_LEVEL
        self.stored_level = FIRST_LEVEL
        """The feature level in the identity file, which counts until the metadata has been replayed that far."""
        self._config = config
        self._env = env
        self._image = image
        self._rejected_by: set[int] = set()
        self._too_old: dict[int, str] = {}

    @property
    def level(self) -> int:
        return max(self.stored_level, self._image().feature_level)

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
        message.known_level = self.known_level
        if self.level > FIRST_LEVEL and not message.HasField("rejection"):
            message.receiver, message.gate.receiver, message.gate.level = _NO_NODE, node, self.level
        if address := address or self.address_of(node):
            self._env.network.send(address, message)

    def admit(self, message: pb.LinkRequest) -> bool:
        """Whether to heed a message. Raises `NodeError` once a majority of the voters has rejected this process."""
        receiver = message.gate.receiver if message.HasField("gate") else message.receiver
        if receiver != self._config.node_id or message.gate.level > self.known_level:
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
        if (known := max(FIRST_LEVEL, message.known_level)) < self.level:
            self._reject_as_too_old(message, known)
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

    def _reject_as_too_old(self, message: pb.LinkRequest, known: int) -> None:
        if message.sender in self.others() and self._too_old.get(message.sender) != message.incarnation:
            self._too_old[message.sender] = message.incarnation
            log.warning("a broker is too old for the cluster", broker=message.sender, knows=known, level=self.level)
        self._reject(
            message,
            f"the cluster is at feature level {self.level}, and this release knows only level {known}: "
            "run the release that the other brokers run, or a later one",
        )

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
