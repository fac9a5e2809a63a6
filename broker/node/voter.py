"""This node as a voter: it brings Raft's events to the event loop, and runs the controller while it leads."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Protocol

import structlog

from skidway.broker.config import NodeConfig
from skidway.broker.node.environment import Environment
from skidway.broker.node.peers import Peers
from skidway.coordinator.controller.controller import Controller
from skidway.coordinator.metadata.changes import MetadataMachine, encode_change
from skidway.coordinator.metadata.image import Image
from skidway.coordinator.raft.api import RaftStatus
from skidway.internal.v1 import peer_pb2 as pb

_PROPOSAL_PATIENCE = 1.0

log = structlog.get_logger()


class VoterHost(Protocol):
    image: Image

    def adopt(self, image: Image) -> None: ...
    def controller_changed(self) -> None: ...


class Voter:
    def __init__(
        self,
        config: NodeConfig,
        env: Environment,
        peers: Peers,
        host: VoterHost,
        guard: Callable[..., None],
        *,
        may_found: bool,
    ) -> None:
        """`guard(function, *arguments)` calls the function, and stops the node if it raises."""
        self.status = RaftStatus(term=0, leader=None, leading=False, voting=False, waiting_for=())
        self._config = config
        self._env = env
        self._peers = peers
        self._host = host
        self._guard = guard
        self._loop = asyncio.get_running_loop()
        self._controller: Controller | None = None
        self._proposed: tuple[int, float] = (0, 0.0)
        self._decision_due = False
        machine = MetadataMachine(lambda image: self._on_loop(host.adopt, image))
        self.raft = env.start_raft(machine, self, may_found=may_found)

    # These three are Raft's listener, and are called on its thread.

    def send(self, to: int, message: bytes) -> None:
        self._on_loop(self._peers.send, to, pb.LinkRequest(raft=message))

    def status_changed(self, status: RaftStatus) -> None:
        self._on_loop(self._adopt_status, status)

    def failed(self, error: BaseException) -> None:
        self._on_loop(_raise, error)

    def submit(self, request: pb.Request) -> None:
        if self._controller is not None:
            self._controller.submit(request)
            self.decide_soon()

    def decide_soon(self) -> None:
        """Something that the controller acts on may have changed."""
        if self._controller is not None and not self._decision_due:
            self._decision_due = True
            self._loop.call_soon(self._guard, self._decide)

    def _on_loop(self, function: Callable[..., None], *arguments: object) -> None:
        self._loop.call_soon_threadsafe(self._guard, function, *arguments)

    def _adopt_status(self, status: RaftStatus) -> None:
        before, self.status = self.status, status
        if not status.leading:
            self._controller = None
        elif self._controller is None or status.term != before.term:
            config, env = self._config, self._env
            self._controller = Controller(config.node_id, config.voters, self._peers.sessions, env.rng, env.now())
            self._proposed = (0, 0.0)
        if (status.leader, status.leading) != (before.leader, before.leading):
            if status.leader != before.leader:
                log.info("controller changed", controller=status.leader, term=status.term)
            self._host.controller_changed()
        self.decide_soon()

    def _decide(self) -> None:
        self._decision_due = False
        image, now = self._host.image, self._env.now()
        version, proposed_at = self._proposed
        # One change at a time. A second on the same version is harmless, as only the first to commit applies.
        if self._controller is None or (image.version < version and now - proposed_at < _PROPOSAL_PATIENCE):
            return
        decided = self._controller.decide(image, now)
        if decided is not None:
            self._proposed = (decided.version, now)
            self.raft.propose(encode_change(image, decided))


def _raise(error: BaseException) -> None:
    raise error
