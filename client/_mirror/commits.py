"""Copies groups' commits. The brokers keep each from passing the records, so it is sent again until they are there."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping

from skidway.client._connection.native import monotonic
from skidway.client._errors import GroupInUseError, InvalidArgumentError, UnavailableError
from skidway.client._mirror.copier import Copy
from skidway.client._mirror.source import Source, SourceCommit
from skidway.client._mirror.writer import Commit, MirrorWriter
from skidway.wire.errors import Code, Fault

_AT_ONCE = 16
_RESEND_SECONDS = 300.0
"""A group has no members here, so a commit that stands still at the source would in time expire."""
_END_OF_MIRRORING = (Code.NOT_MIRRORED, Code.MIRROR_FENCED, Code.UNKNOWN_TOPIC)
"""The writes of records meet these too, and decide what follows."""


class _Followed:
    """One group's commit in one partition."""

    def __init__(self, commit: SourceCommit) -> None:
        self.commit = commit
        self.was_rewound = False
        self.stored: int | None = None
        """Where the group was here after `commit` had been sent."""
        self.stored_at = 0.0

    def update(self, commit: SourceCommit) -> None:
        if commit != self.commit:
            self.was_rewound |= commit.offset < self.commit.offset
            self.commit, self.stored = commit, None

    def is_due(self, copy: Copy) -> bool:
        if self.stored is None or monotonic() - self.stored_at > _RESEND_SECONDS:
            return True
        return self.stored < min(self.commit.offset, copy.writer.acknowledged)


class CommitCopier:
    def __init__(
        self,
        source: Source,
        writer: MirrorWriter,
        copies: Mapping[tuple[str, int], Copy],
        is_wanted: Callable[[str], bool],
        note: Callable[[str], None],
    ) -> None:
        self.left_out: set[str] = set()
        """The groups whose latest commits could not be stored."""
        self._source = source
        self._writer = writer
        self._copies = copies
        self._is_wanted = is_wanted
        self._note = note
        self._groups: dict[str, dict[tuple[str, int], _Followed]] = {}
        self._ahead: set[str] = set()

    @property
    def groups(self) -> list[str]:
        return sorted(self._groups.keys() - self.left_out)

    async def copy(self, *, settled: bool = False) -> None:
        """One round. Raises UnavailableError if it is not complete."""
        found = await self._source.commits(self._is_wanted, settled=settled)
        before, self._groups = self._groups, {}
        for group, commits in found.items():
            for commit in commits:
                key = (commit.topic, commit.partition)
                # Until the source has vouched for the copy, its commits may be those of other records.
                if key in self._copies and self._copies[key].source_end is not None:
                    followed = before.get(group, {}).get(key) or _Followed(commit)
                    followed.update(commit)
                    self._groups.setdefault(group, {})[key] = followed
        self.left_out.intersection_update(self._groups)
        names = list(self._groups)
        for first in range(0, len(names), _AT_ONCE):
            some = [self._store(name, settled) for name in names[first : first + _AT_ONCE]]
            for outcome in await asyncio.gather(*some, return_exceptions=True):
                if outcome is not None:
                    raise outcome

    async def _store(self, group: str, is_last_round: bool) -> None:
        copies = self._copies
        due = [(f, copies[key]) for key, f in self._groups[group].items() if key in copies and f.is_due(copies[key])]
        if not due:
            return
        commits = [Commit(copy.writer.topic, *f.commit[1:], rewind=f.was_rewound) for f, copy in due]
        try:
            results = await self._writer.commit(group, commits)
        except GroupInUseError:
            return self._leave_out(group, "it has members here")
        except InvalidArgumentError as error:
            return self._leave_out(group, str(error))
        faults = [r for r in results if isinstance(r, Fault) and (is_last_round or r.code not in _END_OF_MIRRORING)]
        for (followed, _), result in zip(due, results, strict=True):
            if isinstance(result, int):
                followed.stored, followed.stored_at, followed.was_rewound = result, monotonic(), False
                if result > followed.commit.offset and group not in self._ahead:
                    self._ahead.add(group)
                    self._note(f"Group {group} is further here than at the source, and is left there.")
        if not faults:
            self.left_out.discard(group)
        elif faults[0].code.retriable:
            raise UnavailableError(f"cannot store the commits of group {group!r}: {faults[0]}")
        else:
            self._leave_out(group, faults[0].message)

    def _leave_out(self, group: str, reason: str) -> None:
        if group not in self.left_out:
            self.left_out.add(group)
            self._note(f"The commits of group {group} are not copied: {reason}.")
