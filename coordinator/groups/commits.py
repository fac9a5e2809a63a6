"""The commits of a shard's groups. They know nothing of members, so that any membership protocol can share them."""

from __future__ import annotations

from collections.abc import Container, KeysView, Mapping

from skidway.coordinator.groups.journal import Journal
from skidway.coordinator.groups.model import Commit, Partition


class Commits:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._by_group: dict[str, dict[Partition, Commit]] = {}

    @property
    def groups(self) -> KeysView[str]:
        """Those with at least one commit."""
        return self._by_group.keys()

    def of(self, group: str) -> Mapping[Partition, Commit]:
        return self._by_group.get(group, {})

    def offset(self, group: str, partition: Partition) -> int | None:
        commit = self.of(group).get(partition)
        return None if commit is None else commit.offset

    def replay(self, group: str, partition: Partition, commit: Commit | None) -> None:
        if commit is not None:
            self._by_group.setdefault(group, {})[partition] = commit
        elif group in self._by_group:
            self._by_group[group].pop(partition, None)
            if not self._by_group[group]:
                del self._by_group[group]

    def put(self, group: str, partition: Partition, commit: Commit | None) -> None:
        self.replay(group, partition, commit)
        self._journal.commit(group, partition, commit)

    def delete_group(self, group: str) -> None:
        for partition in list(self.of(group)):
            self.put(group, partition, None)

    def keep_only(self, topic_ids: Container[str]) -> None:
        for group, commits in list(self._by_group.items()):
            for partition in [key for key in commits if key.topic_id not in topic_ids]:
                self.put(group, partition, None)
