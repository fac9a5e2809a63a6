"""A Raft store in memory, for tests and the simulator. One store outlives the members that are started on it."""

from skidway.coordinator.raft.store import (
    ORIGIN_INDEX,
    Changes,
    Contents,
    Entry,
    StoreDamagedError,
    StoreFullError,
)


class PowerCut(BaseException):
    """Raised through the member, as nothing that it does after the power has gone may happen."""


class MemoryStore:
    def __init__(self) -> None:
        #: While set, commits fail as on a full disk.
        self.full = False
        #: If set, the next commit raises PowerCut, either "before" or "after" it becomes durable.
        self.power_cut: str | None = None
        #: May wait, or raise.
        self.before_commit = lambda: None
        self.wipe()

    def wipe(self) -> None:
        self.damaged = False
        self._state = None
        self._snapshot = None
        self._entries: dict[int, Entry] = {}
        self._uncommitted: Changes | None = None

    def crash(self) -> None:
        """Drops a commit that was under way. All else that is uncommitted lives in the member: discard that too."""
        self._uncommitted = None
        self.power_cut = None

    def load(self) -> Contents | None:
        if self.damaged:
            raise StoreDamagedError("the Raft store in memory is damaged")
        if self._state is None:
            return None
        first = (self._snapshot.index if self._snapshot else ORIGIN_INDEX) + 1
        return Contents(self._state, self._snapshot, [self._entries[first + n] for n in range(len(self._entries))])

    def commit(self, changes: Changes) -> None:
        self.before_commit()
        if self.full:
            raise StoreFullError("the disk is full")
        self._uncommitted = changes
        if self.power_cut == "before":
            raise PowerCut
        self._make_durable()
        if self.power_cut == "after":
            raise PowerCut

    def set_aside(self) -> None:
        self.wipe()

    def close(self) -> None:
        """Nothing is held open."""

    def _make_durable(self) -> None:
        changes, self._uncommitted = self._uncommitted, None
        self._state = changes.state
        if changes.snapshot is not None:
            self._snapshot = changes.snapshot
            self._entries = {index: entry for index, entry in self._entries.items() if index > changes.snapshot.index}
        while self._entries and next(reversed(self._entries)) >= changes.first_index:
            self._entries.popitem()
        self._entries.update(enumerate(changes.entries, changes.first_index))
