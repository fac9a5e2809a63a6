"""All that a node takes from the world. A simulator supplies its own, and runs the same node on virtual time."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from skidway.broker.node.rpc import Method, Reply, Request
from skidway.broker.storage.disk import Disk, Offload
from skidway.coordinator.raft.api import Raft, RaftListener, StateMachine
from skidway.internal.v1.peer_pb2 import LinkRequest

_Sent = TypeVar("_Sent", contravariant=True)
_Received = TypeVar("_Received", covariant=True)


class LinkWatcher(Protocol):
    def link_refused(self, address: str) -> None:
        """Nothing listens at the address. Repeated about every 100 ms while messages are sent there."""

    def link_connected(self, address: str) -> None:
        """The address no longer refuses connections."""


class Stream(Protocol[_Sent, _Received]):
    """Requests and replies that arrive in order and at most once. Any number of either may be in flight.

    One task may send while another receives. Both raise `ConnectionError` once the stream has broken or ended, or the
    `Fault` with which the other node ended it. After either has been cancelled, the stream can only be closed.
    """

    async def send(self, request: _Sent) -> None:
        """Waits while the other node is slow to read."""

    async def receive(self) -> _Received: ...

    def close(self) -> None:
        """Hangs up. A request that was sent may be served all the same."""


class Network(Protocol):
    def watch(self, watcher: LinkWatcher) -> None: ...

    def send(self, address: str, message: LinkRequest) -> None:
        """One-way and without waiting. The message may be lost, late or repeated."""

    async def call(self, address: str, method: Method[Request, Reply], request: Request, deadline: float) -> Reply:
        """Delivers the request at most once, and raises the other node's `Fault` if it refuses.

        Raises `ConnectionError` if no answer has come by the deadline. The request may have been served all the same.
        """

    async def open_stream(self, address: str, method: Method[Request, Reply]) -> Stream[Request, Reply]:
        """Returns once connected, or raises `ConnectionError`. The caller bounds the wait."""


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
