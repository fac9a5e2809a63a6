"""All that a node takes from the world. A simulator supplies its own, and runs the same node on virtual time."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from skidway.broker.replication.replicate_reply import ReplicateReply
from skidway.broker.storage.disk import Disk, Offload
from skidway.coordinator.raft.api import Raft, RaftListener, StateMachine
from skidway.internal.v1.peer_pb2 import LinkRequest
from skidway.v1.replication_pb2 import ReplicateRequest


class LinkWatcher(Protocol):
    def link_refused(self, address: str) -> None:
        """Nothing listens at the address. Repeated about every 100 ms while messages are sent there."""

    def link_connected(self, address: str) -> None:
        """The address no longer refuses connections."""


class ReplicaStream(Protocol):
    async def exchange(self, request: ReplicateRequest) -> ReplicateReply:
        """Raises `ConnectionError` if the stream breaks."""

    def close(self) -> None: ...


class Network(Protocol):
    def watch(self, watcher: LinkWatcher) -> None: ...

    def send(self, address: str, message: LinkRequest) -> None:
        """One-way and without waiting. The message may be lost, late or repeated."""

    def open_replication(self, address: str) -> ReplicaStream: ...


class StartRaft(Protocol):
    def __call__(self, machine: StateMachine, listener: RaftListener, *, may_found: bool) -> Raft: ...


@dataclass(frozen=True)
class Environment:
    now: Callable[[], float]
    """The event loop's clock, in seconds. Every deadline is a reading of it."""
    wall_ms: Callable[[], int]
    rng: random.Random
    disk: Disk
    offload: Offload
    network: Network
    start_raft: StartRaft

    def random_id(self) -> str:
        return f"{self.rng.getrandbits(128):032x}"
