"""What a voter keeps on disk, and the interface of a store. A commit is atomic, and durable once it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Protocol

from skidway.coordinator.raft.api import RaftStoreError

#: PySyncObj's log opens with an empty entry at this index, in term 0. It is never stored.
ORIGIN_INDEX = 1


class StoreDamagedError(RaftStoreError):
    """The store has lost or changed something that was committed to it."""


class StoreFullError(RaftStoreError):
    """The disk takes no writes for now. The same commit may be tried again."""


class StoreFailedError(RaftStoreError):
    """The disk has returned an error. The same commit may be tried again, and counts only if that succeeds."""


class Standing(StrEnum):
    #: Has taken part in nothing since this store was created.
    BLANK = "blank"
    #: May have voted or acknowledged entries with a store that is now lost.
    RECOVERING = "recovering"
    VOTER = "voter"


@dataclass(frozen=True)
class VoterState:
    node_id: int
    voters: tuple[int, ...]
    #: Drawn at random when the store is created, so that peers can tell this store from a lost one.
    incarnation: int
    standing: Standing = Standing.BLANK
    #: The incarnations that founded the cluster.
    founders: tuple[int, ...] = ()
    term: int = 0
    voted_for: int | None = None
    #: A lower bound: it is saved only along with other changes.
    commit_index: int = ORIGIN_INDEX


class Entry(NamedTuple):
    term: int
    #: None in the entry with which a leader opens its term.
    payload: bytes | None


@dataclass(frozen=True)
class Snapshot:
    index: int
    term: int
    data: bytes


@dataclass(frozen=True)
class Contents:
    state: VoterState
    snapshot: Snapshot | None
    #: The entries that follow the snapshot, or the origin if there is none.
    entries: Sequence[Entry]


@dataclass(frozen=True)
class Changes:
    state: VoterState
    #: If given, replaces the snapshot and every entry up to its index.
    snapshot: Snapshot | None
    #: `entries` replace every entry from this index on.
    first_index: int
    entries: Sequence[Entry]


class RaftStore(Protocol):
    def load(self) -> Contents | None:
        """Returns what was committed, or None if nothing was. Changes nothing. Raises StoreDamagedError."""

    def commit(self, changes: Changes) -> None:
        """Raises StoreFullError or StoreFailedError if it may work later, and RaftStoreError if not."""

    def set_aside(self) -> None:
        """Moves damaged contents out of the way, which leaves the store empty."""

    def close(self) -> None: ...
