"""How far one group has come: what its clients have finished with, and what its coordinators were asked to store.

It sees every commit as it reaches a coordinator, whichever way it came. The checks of `Subscribe`, lag and seek all
compare with this and with the partitions' ledgers. None judges a partition that was struck beyond the guarantee.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from skidway.broker.node.node import Node
from skidway.coordinator.metadata.image import PartitionKey
from skidway.coordinator.state_machine import PROBE_INTERVAL
from skidway.wire.errors import Fault
from tests.simulation.cluster import Cluster
from tests.simulation.ledger import Ledger, Stored
from tests.simulation.loop import Violation


@dataclass(eq=False)
class _Commit:
    offset: int
    is_seek: bool
    confirmed_at: float = math.inf


class GroupProgress:
    def __init__(self, cluster: Cluster, group: str) -> None:
        self.group = group
        self.starts_at_end = False
        self._finished: dict[PartitionKey, int] = {}
        self._cluster = cluster
        self._commits: dict[PartitionKey, list[_Commit]] = defaultdict(list)
        self._compacted_away: list[tuple[Ledger, Stored]] = []
        cluster.checker.watch_nodes(self._spy_on_commits)

    @property
    def commits_are_promised(self) -> bool:
        return not self._cluster.checker.commits.ledger_of(self.group).exposure.was_breached

    def finish(self, key: PartitionKey, offset: int) -> None:
        """A client has acknowledged all before the offset, or has been told that it starts there."""
        self._finished[key] = max(self._finished.get(key, 0), offset)

    def owed_from(self, key: PartitionKey) -> int:
        return max([self._finished.get(key, 0), *(commit.offset for commit in self._commits[key] if commit.is_seek)])

    def may_choose_start(self, key: PartitionKey) -> bool:
        return self.starts_at_end and (key not in self._finished or not self.commits_are_promised)

    def check_stored(self, key: PartitionKey, offset: int | None, asked_at: float, how: str) -> None:
        """An answer must show the last commit confirmed before the question, or one that came after it.

        A coordinator that was replaced may answer for up to PROBE_INTERVAL, unless it is asked for the commits alone.
        """
        possible: list[int | None] = [None]
        for commit in self._commits[key]:
            possible = (
                [commit.offset] if commit.confirmed_at < asked_at - PROBE_INTERVAL else [*possible, commit.offset]
            )
        if offset not in possible and self.commits_are_promised and key[0] in self._cluster.checker.image.topics_by_id:
            ledger = self._cluster.checker.ledgers[key]
            raise Violation("lost commit", f"{how} shows {offset} for {self.group} in {ledger}, not one of {possible}")

    def confirmed_since(self, key: PartitionKey, since: float) -> list[int]:
        return [commit.offset for commit in self._commits[key] if since <= commit.confirmed_at < math.inf]

    def check_gone(self, ledger: Ledger, start: int, end: int, how: str) -> None:
        """The group passes over these offsets, which only retention, a deletion or compaction can excuse."""
        if ledger.exposure.was_breached:
            return
        for offset in range(start, end):
            stored, _ = ledger.promised.get(offset, (None, None))
            if ledger.topic.config.compacts:
                self._compacted_away += [(ledger, stored)] if stored else []
            elif not (ledger.may_be_gone(offset, stored.record) if stored else ledger.expires):
                raise Violation("skipped record", f"{self.group} passes over offset {offset} of {ledger}: {how}")

    def check_compacted(self) -> None:
        """For the end of the run, when the ledgers know every record that can have replaced one."""
        for ledger, (offset, record, _) in self._compacted_away:
            replaced = any(s.offset > offset and s.record.key == record.key for s, _ in ledger.promised.values())
            excused = record.is_tombstone or ledger.may_be_deleted_unseen(record) or ledger.exposure.was_breached
            if not (replaced or excused) and ledger.topic.id in self._cluster.checker.image.topics_by_id:
                raise Violation(
                    "skipped record", f"{self.group} passed over offset {offset} of {ledger}, its key's last"
                )

    def _spy_on_commits(self, node: Node) -> None:
        store = node.groups.commit

        async def commit(group, member_id, epoch, offsets, deadline, **options):
            if group != self.group:
                return await store(group, member_id, epoch, offsets, deadline, **options)
            commits = {(o.topic_id, o.partition): _Commit(o.offset, is_seek=not member_id) for o in offsets}
            early = [key for key, commit in commits.items() if self._is_early(key, commit)]
            for key, commit in commits.items():
                self._commits[key].append(commit)
            try:
                results = await store(group, member_id, epoch, offsets, deadline, **options)
            except Fault as fault:
                for key in () if fault.code.outcome_unknown else commits:
                    self._commits[key].remove(commits[key])
                raise
            for (key, commit), fault in zip(commits.items(), results, strict=True):
                if fault is not None:
                    self._commits[key].remove(commit)
                elif key in early:
                    ledger = self._cluster.checker.ledgers[key]
                    detail = f"{group} commits {commit.offset} in {ledger}, which its clients have not reached"
                    self._cluster.scheduler.fail(Violation("unacknowledged commit", detail))
                else:
                    commit.confirmed_at = self._cluster.now
            return results

        node.groups.commit = commit

    def _is_early(self, key: PartitionKey, commit: _Commit) -> bool:
        """A seek's target is checked when it is answered."""
        excused = (
            commit.is_seek or self.may_choose_start(key) or self._cluster.checker.ledgers[key].exposure.was_breached
        )
        return not excused and commit.offset > self.owed_from(key)
