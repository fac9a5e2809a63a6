"""Collects what an event asks to be stored, in an order of which every prefix is a safe state to recover."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from skidway.coordinator.groups.model import Commit, Member, Partition
from skidway.coordinator.groups.records import commit_record, member_record
from skidway.coordinator.state_machine import Notice, StateRecord


class Removal(NamedTuple):
    group: str
    member_id: str
    reason: str


class Ready(NamedTuple):
    """What to do after an event. No reply may go out before these records, and all earlier ones, are replicated."""

    records: list[StateRecord]
    changed: list[tuple[str, str]]  # The group and id of each member whose waiting heartbeat should look again.
    expelled: list[Removal]  # For the log: members removed against their will.
    expired: list[str]  # For the log: groups whose commits have expired.

    def notices(self) -> Iterator[Notice]:
        for group, member, reason in self.expelled:
            yield Notice("group member removed", {"group": group, "member": member, "reason": reason})
        for group in self.expired:
            yield Notice(
                "commits expired", {"group": group, "reason": "the group was idle for all of --commit-retention"}
            )


class Journal:
    def __init__(self) -> None:
        self.ready = Ready([], [], [], [])
        self.epoch = 0

    def next_epoch(self) -> int:
        """Every epoch drawn is stored in a record of its own, so epochs never outrun the offsets of the log.

        A coordinator that starts counting at the log's end therefore repeats none, even of members long gone.
        """
        self.epoch += 1
        return self.epoch

    def member(self, group: str, member_id: str, member: Member | None) -> None:
        self.ready.records.append(member_record(group, member_id, member))
        self.ready.changed.append((group, member_id))

    def commit(self, group: str, partition: Partition, commit: Commit | None) -> None:
        self.ready.records.append(commit_record(group, partition, commit))

    def take(self) -> Ready:
        ready, self.ready = self.ready, Ready([], [], [], [])
        return ready
