"""The journal that PySyncObj works on: log, term and vote in memory, written to the store by `sync` in one commit.

The library's own journal is never synced and loses entries around compaction. With this one, whoever calls `sync`
before anything leaves the voter gets group commit, and a truncation is atomic with the entries that replace it.
"""

import itertools
from dataclasses import replace
from typing import Any

from skidway.coordinator.raft.store import ORIGIN_INDEX, Changes, Contents, Entry, RaftStore, Snapshot

#: The library's form of an entry: command, index, term. A command is a kind byte and a body.
Record = tuple[bytes, int, int]

_NO_OP = b"\x01"
#: A kind that the library does not know, so that it would skip such a command rather than unpickle it.
PAYLOAD_KIND = 0x80


def command_of(payload: bytes | None) -> bytes:
    return _NO_OP if payload is None else bytes([PAYLOAD_KIND]) + payload


def payload_of(command: bytes) -> bytes | None:
    return command[1:] if command[0] == PAYLOAD_KIND else None


class Journal:
    def __init__(self, store: RaftStore, contents: Contents, *, stored: bool) -> None:
        self._store = store
        self.state = contents.state
        self.snapshot = contents.snapshot
        base = self.snapshot or Snapshot(ORIGIN_INDEX, 0, b"")
        # The first record only anchors the rest: its command is never applied or sent.
        self._records: list[Record] = [(_NO_OP, base.index, base.term)]
        for index, entry in enumerate(contents.entries, base.index + 1):
            self._records.append((command_of(entry.payload), index, entry.term))
        self.commit_index = max(self.state.commit_index, base.index)
        self._synced_state = self.state if stored else None
        self._synced_snapshot = self.snapshot
        self._unsynced_from: int | None = None
        self._commits = itertools.count(1)
        #: The number of the commit that is under way, for other threads to see.
        self.committing: int | None = None

    @property
    def first_index(self) -> int:
        return self._records[0][1]

    @property
    def last_index(self) -> int:
        return self._records[-1][1]

    @property
    def last_term(self) -> int:
        return self._records[-1][2]

    @property
    def snapshot_index(self) -> int:
        return self.snapshot.index if self.snapshot else ORIGIN_INDEX

    def term_at(self, index: int) -> int | None:
        position = index - self.first_index
        return self._records[position][2] if 0 <= position < len(self._records) else None

    @property
    def synced(self) -> bool:
        return self._unsynced_from is None and self.state is self._synced_state

    def sync(self) -> None:
        """Makes every change durable. If the store raises, the changes stay pending."""
        if not self.synced:
            self._commit(self.snapshot)

    def compact(self, snapshot: Snapshot) -> None:
        """Stores a snapshot in place of the entries that it covers. If the store raises, nothing changes."""
        self.sync()
        self._commit(snapshot)
        # Memory keeps one snapshot's worth more, so that a follower a little behind still gets entries.
        del self._records[: self.snapshot_index - self.first_index]
        self.snapshot = snapshot

    def install(self, snapshot: Snapshot) -> None:
        """Replaces the whole log with a leader's snapshot."""
        self.snapshot = snapshot
        self._records = [(_NO_OP, snapshot.index, snapshot.term)]
        self.commit_index = snapshot.index
        self._unsynced_from = snapshot.index + 1

    def save_commit_index(self) -> None:
        """Makes the next `sync` store the commit index, even if nothing else has changed."""
        if self.state.commit_index != self.commit_index:
            self.state = replace(self.state, commit_index=self.commit_index)

    def _commit(self, snapshot: Snapshot | None) -> None:
        self.save_commit_index()
        first = self.last_index + 1 if self._unsynced_from is None else self._unsynced_from
        entries = [Entry(term, payload_of(command)) for command, _, term in self._records[first - self.first_index :]]
        changes = Changes(self.state, None if snapshot is self._synced_snapshot else snapshot, first, entries)
        self.committing = next(self._commits)
        try:
            self._store.commit(changes)
        finally:
            self.committing = None
        self._synced_state, self._synced_snapshot, self._unsynced_from = self.state, snapshot, None

    def _changed_from(self, index: int) -> None:
        if self._unsynced_from is None or index < self._unsynced_from:
            self._unsynced_from = index

    # What follows is the part of pysyncobj.journal.Journal that the library uses when it does not compact.

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, item: Any) -> Any:
        return self._records[item]

    def add(self, command: bytes, index: int, term: int) -> None:
        if index != self.last_index + 1:
            raise RuntimeError(f"Raft entry {index} does not follow entry {self.last_index}")
        self._records.append((command, index, term))
        self._changed_from(index)

    def deleteEntriesFrom(self, position: int) -> None:
        index = self.first_index + position
        if index <= self.commit_index:
            raise RuntimeError(f"the Raft leader contradicts committed entry {index}")
        del self._records[position:]
        self._changed_from(index)

    def setCurrentTerm(self, term: int, voted_for: int | None) -> None:
        self.state = replace(self.state, term=term, voted_for=voted_for)

    def getCurrentTerm(self) -> int:
        return self.state.term

    def getVotedForNodeId(self) -> int | None:
        return self.state.voted_for

    def setRaftCommitIndex(self, index: int) -> None:
        self.commit_index = index

    def getRaftCommitIndex(self) -> int:
        return self.commit_index

    def onOneSecondTimer(self) -> None:
        """The library's cue to flush, which `sync` makes needless."""
