"""What a node sees of Raft: opaque payloads go in, and come out committed and in one order on every voter.

This module imports nothing of PySyncObj, so it is cheap to depend on.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

MAX_PAYLOAD_BYTES = 4 * 1024 * 1024
MAX_SNAPSHOT_BYTES = 64 * 1024 * 1024
MAX_MESSAGE_BYTES = 8 * 1024 * 1024


class RaftStoreError(Exception):
    """The Raft store cannot be used. The message is for the operator: it names the cause and the remedy."""


class StateMachine(Protocol):
    """The replicated state. Every method is called on the Raft thread, and an exception stops the layer."""

    def apply(self, payload: bytes) -> None:
        """Takes each committed payload once, in order. Must be deterministic."""

    def snapshot(self) -> bytes:
        """Returns the state after the last payload applied."""

    def restore(self, data: bytes) -> None:
        """Replaces the state with what `snapshot` returned, here or on another voter."""


@dataclass(frozen=True)
class RaftStatus:
    term: int
    leader: int | None
    #: This node is the leader and has applied an entry of its own term, so its state machine is current.
    leading: bool
    #: False while this node waits to found the cluster or catches up after losing its store.
    voting: bool
    #: The voters that this node must hear from before it can found the cluster or recover.
    waiting_for: tuple[int, ...]


class StoreHealth(NamedTuple):
    #: The number of the commit that is under way, if one is. The same number for long means that the disk hangs.
    commit: int | None
    #: Why the last commit failed, unless that was for lack of space.
    failure: str | None


class RaftListener(Protocol):
    """Raft's way out. Every method is called on the Raft thread and must not block."""

    def send(self, to: int, message: bytes) -> None:
        """One-way: the message may be lost, delayed, repeated or reordered."""

    def status_changed(self, status: RaftStatus) -> None: ...

    def failed(self, error: BaseException) -> None:
        """An unexpected exception or an unrecoverable store has stopped the layer for good."""


class Raft(Protocol):
    """One voter. Only `close` blocks."""

    def receive(self, sender: int, message: bytes) -> None:
        """Takes what a peer passed to `RaftListener.send`. Malformed input and non-members are dropped."""

    def propose(self, payload: bytes) -> None:
        """Appends to the log if this node leads, and otherwise does nothing. Watch the state machine for the outcome.

        Raises ValueError for a payload over `MAX_PAYLOAD_BYTES`.
        """

    def peer_refused(self, node_id: int) -> None:
        """Reports that a peer's port refuses connections, so it is dead. Repeat about every 100 ms while it is so."""

    def step_down(self) -> None:
        """For a controlled shutdown: hands leadership to the most current peer and never stands again. Still votes."""

    def store_health(self) -> StoreHealth:
        """Answers even while the Raft thread is stuck in the store."""

    def close(self) -> None:
        """Stops the voter and closes its store."""
