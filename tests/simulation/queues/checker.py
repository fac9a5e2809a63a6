"""What one queue has promised. It sees each lease as a broker sends it, each verdict as a worker gives it, and each
dead letter as it reaches its partition's leader.

Lease ids rise in the order of the state log, so they say which of two leases came first. Nothing is judged once the
state or the dead letters were struck beyond the guarantee, and no record of a partition that was.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from skidway.broker.node.node import Node
from skidway.broker.node.writes import Write
from skidway.coordinator.metadata.internal_topics import QUEUES_TOPIC
from skidway.coordinator.queues import Budgets, Usage
from skidway.internal.v1.queue_state_pb2 import QueueKey
from skidway.v1 import queue_pb2 as pb
from skidway.wire.batch import offset_after
from skidway.wire.records import Record, decode_records
from tests.simulation.cluster import Cluster
from tests.simulation.gateway.peer import gateway_of
from tests.simulation.ledger import TRANSACTIONAL_PREFIX, Ledger, Sent
from tests.simulation.loop import Violation
from tests.simulation.machine import MAX_CLOCK_SKEW_MS
from tests.simulation.transactions.history import History, Written

QUEUE, DEAD_LETTERS = "q", "q.dead"

_CLOCK_SLACK = 2 * MAX_CLOCK_SKEW_MS / 1000 + 0.002


@dataclass(eq=False)
class _Attempt:
    """One record under one lease."""

    lease_id: int
    number: int
    granted_at: float
    safe_until: float
    outcome: int = 0
    given_at: float = math.inf
    wait: float = 0.0
    was_stale: bool = False
    was_lost: bool = False
    took_effect: bool = False

    def is_live(self, at: float) -> bool:
        return at < min(self.safe_until, self.given_at)


class _Letter(NamedTuple):
    write: Write
    index: int
    """In its batch."""
    is_notice: bool

    @property
    def is_written(self) -> bool:
        return self.write.done and self.write.fault is None


_Task = tuple[Ledger, int]


class QueueChecker:
    def __init__(self, cluster: Cluster, budgets: Budgets) -> None:
        self.settings = pb.QueueSettings()
        """Set once the queue exists."""
        self.due_at: dict[bytes, float] = {}
        """By the name of a delayed record."""
        self.transactions: History | None = None
        """Set if the queue reads topics that are written in transactions."""
        self.totals: Counter[str] = Counter()
        self._cluster = cluster
        self._budgets = budgets
        self._attempts: dict[_Task, list[_Attempt]] = defaultdict(list)
        self._leases: dict[int, dict[int, tuple[_Task, _Attempt]]] = defaultdict(dict)
        self._letters: dict[_Task, list[_Letter]] = defaultdict(list)
        self._seen: set[tuple] = set()
        self._redriven: list[int] = []
        self._transactional: dict[Written, _Task] = {}
        cluster.checker.watch_nodes(self._spy_on)

    @property
    def is_void(self) -> bool:
        ledgers = self._cluster.checker.ledgers.values()
        return any(each.exposure.was_breached for each in ledgers if each.topic.name in (QUEUES_TOPIC, DEAD_LETTERS))

    def sources(self) -> list[Ledger]:
        return [ledger for ledger in self._cluster.checker.live_ledgers() if ledger.topic.name in self.settings.topics]

    # What workers and operators tell it.

    def verdict(self, lease: pb.Lease, offsets: Iterable[int], outcome: int, delay_ms: int | None = None) -> pb.Verdict:
        """To be sent from now on. A worker gives at most one for each record of a lease."""
        offsets, settings = list(offsets), self.settings
        backoff_ms = min(settings.max_backoff_ms, settings.backoff_ms << lease.attempt - 1)
        for offset in offsets:
            _, attempt = self._leases[lease.id][offset]
            attempt.outcome, attempt.given_at = outcome, self._cluster.now
            attempt.wait = (backoff_ms if delay_ms is None else delay_ms) / 1000
        place = {"topic": lease.topic, "partition": lease.partition, "lease_id": lease.id}
        return pb.Verdict(**place, offsets=offsets, outcome=outcome, delay_ms=delay_ms)

    def confirmed(self, verdicts: Iterable[pb.Verdict], stale: Iterable[pb.StaleVerdict]) -> None:
        for each in stale:
            for offset in (*each.finished, *each.lost):
                _, attempt = self._leases[each.lease_id][offset]
                attempt.was_stale, attempt.was_lost = True, offset in each.lost
        for verdict in verdicts:
            for offset in verdict.offsets:
                task, attempt = self._leases[verdict.lease_id][offset]
                attempt.took_effect = not attempt.was_stale
                self.totals["queue verdicts confirmed"] += attempt.took_effect
                self._check_history(task)

    def extended(self, lease_ids: Iterable[int], asked_at: float) -> None:
        for lease_id in lease_ids:
            for task, attempt in self._leases[lease_id].values():
                attempt.safe_until = max(attempt.safe_until, asked_at + self.settings.lease_ms / 1000)
                self._check_history(task)

    def written_letters(self) -> list[int]:
        """The offsets of those that a redrive would give."""
        letters = itertools.chain.from_iterable(self._letters.values())
        return [each.write.base_offset + each.index for each in letters if each.is_written and not each.is_notice]

    def redriven(self, offsets: list[int]) -> None:
        self._redriven += offsets
        self.totals["queue redrives"] += 1

    # For a queue at rest.

    def check_finished(self, ledger: Ledger, cursor: int) -> None:
        for offset, (stored, _) in sorted(ledger.promised.items()):
            task, record = (ledger, offset), stored.record
            is_due = self.due_at.get(record.name, 0) <= self._cluster.now
            if offset >= cursor or not is_due or not self._judges(ledger) or self._may_be_finished(task):
                continue
            if _may_be_compacted(ledger, offset, record):
                continue
            if any(each.outcome == pb.OUTCOME_REJECT and each.took_effect for each in self._attempts[task]):
                raise Violation("bad dead letter", f"{_name(task)} was rejected, and has none")
            raise Violation("lost task", f"{_name(task)} was never acknowledged, written off or reported as removed")

    def check_transactions(self) -> None:
        """By now it is known how those ended that were undecided when their records were leased."""
        for written in self._transactional:
            self._check_committed(written)
        for attempt in self.transactions.attempts if self.transactions and not self.is_void else ():
            for written in attempt.records if attempt.took_effect else ():
                is_owed = written.offset is not None and not written.ledger.topic.config.compacts
                if is_owed and not self._may_be_finished((written.ledger, written.offset)):
                    self.transactions.violation(
                        "lost task", attempt, f"took effect, and {written.name} is not finished"
                    )

    def check_redriven(self) -> None:
        given = {offset for (ledger, offset), found in self._attempts.items() if found and _is_dead(ledger)}
        buried_again = any(len(letters) > 1 for letters in self._letters.values())  # Its attempts may all be unseen.
        if (missing := set(self._redriven) - given) and not (self.is_void or buried_again):
            raise Violation("lost task", f"the dead letters at {sorted(missing)} were redriven, and never handed out")

    def check_pages(self, unfinished: int) -> None:
        ledger = next(each for each in self._cluster.checker.live_ledgers() if each.topic.name == QUEUES_TOPIC)
        machine = self._cluster.machines[ledger.topic.partitions[0].leader]
        log, latest = machine.logs[ledger.key], {}
        offset = log.start_offset
        while offset < log.end_offset and (batches := machine.read_log(ledger.key, offset, log.end_offset)):
            latest.update((record.key, record.value) for record in decode_records(batches, from_offset=offset))
            offset = offset_after(batches, offset)
        pages = sum(QueueKey.FromString(key[1:]).HasField("page") for key, value in latest.items() if value is not None)
        if pages > unfinished and not self.is_void:
            raise Violation("unbounded", f"the state log has {pages} pages for {unfinished} unfinished records")

    # What brokers do.

    def _spy_on(self, node: Node) -> None:
        queues, guard = gateway_of(node).queues, self._guard
        queues.dispatchers.usage = Usage(self._budgets)
        take, work, produce = queues.take, queues.work, node.partitions.produce

        async def spy_on_take(request, deadline):
            response = await take(request, deadline)
            guard(self._saw_leases, node, request.worker, response.leases)
            return response

        async def spy_on_work(first, requests, write, deadline):
            async def check_and_write(reply) -> None:
                guard(self._saw_leases, node, first.worker, reply.leases)
                await write(reply)

            await work(first, requests, check_and_write, deadline)

        async def spy_on_produce(topic, partition, batch, *arguments, **options):
            write = await produce(topic, partition, batch, *arguments, **options)
            for index, letter in enumerate(decode_records(batch) if topic == DEAD_LETTERS else ()):
                guard(self._saw_letter, letter, write, index)
            return write

        queues.take, queues.work, node.partitions.produce = spy_on_take, spy_on_work, spy_on_produce

    def _guard(self, check, *arguments) -> None:
        try:
            check(*arguments)
        except Exception as error:
            self._cluster.scheduler.fail(error)

    def _saw_leases(self, node: Node, worker: pb.Worker, leases: Iterable[pb.Lease]) -> None:
        now = self._cluster.now
        for lease in leases:
            if (identity := (worker.id, lease.id, lease.attempt, *lease.offsets)) in self._seen:
                continue  # A broker is passing it on.
            self._seen.add(identity)
            self._cluster.note(f"{worker.id} is sent {lease.topic}/{lease.partition} {identity[1:]}")
            ledger, records = self._cluster.checker.ledgers[lease.topic_id, lease.partition], _records_of(lease)
            if [record.offset for record in records] != list(lease.offsets):
                raise Violation("foreign record", f"a lease on {lease.offsets} of {ledger} holds {records}")
            for record in records:
                task = (ledger, record.offset)
                attempt = _Attempt(lease.id, lease.attempt, now, now + lease.duration_ms / 1000 - 1e-6)
                self._attempts[task].append(attempt)
                self._leases[lease.id][record.offset] = (task, attempt)
                self.totals["queue records leased"] += 1
                self._check_history(task)
                if ledger.topic.name.startswith(TRANSACTIONAL_PREFIX):
                    self._saw_transactional(task, record)
                elif self._judges(ledger) and not lease.redriven:
                    self._check_grant(task, self._check_content(task, record, "foreign record"))
            self._check_budgets(node)

    def _saw_letter(self, letter: Record, write: Write, index: int) -> None:
        said = {name.rpartition(".")[2].removeprefix("skidway-dead-"): text for name, text in letter.headers}
        ledger = self._cluster.checker.ledgers[said["topic-id"].decode(), int(said["partition"])]
        task, is_notice = (ledger, int(said["offset"])), "removed" in said
        if is_notice:
            for offset in range(task[1], int(said["last-offset"]) + 1):
                self._letters[ledger, offset].append(_Letter(write, index, True))
            if self._judges(ledger) and not (ledger.expires or ledger.topic.config.compacts):
                raise Violation("bad dead letter", f"{_name(task)} is reported as removed, and nothing deletes there")
            return
        is_first = not self._letters[task]
        self._letters[task].append(_Letter(write, index, False))
        self.totals["queue dead letters"] += is_first
        if not ledger.is_plain:
            self._saw_transactional(task, letter)
        elif self._judges(ledger):
            sent, attempts = self._check_content(task, letter, "bad dead letter"), int(said["count"])
            was_rejected = any(each.outcome == pb.OUTCOME_REJECT for each in self._attempts[task])
            is_spent = attempts == self.settings.attempts or (not attempts and sent.name in self.due_at)
            if is_first and not (was_rejected or is_spent):
                raise Violation("bad dead letter", f"{_name(task)} is dead after {attempts} attempts")
            self._check_history(task)

    def _saw_transactional(self, task: _Task, record: Record) -> None:
        written = (each for attempt in self.transactions.attempts for each in attempt.records)
        if (found := next((each for each in written if each.name == record.value), None)) is None:
            raise Violation("foreign record", f"{_name(task)} is given as {record}")
        self._transactional[found] = task
        self.totals["queue records from transactions"] += 1
        self._check_committed(found)

    # The rules.

    def _judges(self, ledger: Ledger) -> bool:
        return not (self.is_void or ledger.exposure.was_breached)

    def _clock_slack(self) -> float:
        return math.inf if any(m.has_had_a_wrong_clock for m in self._cluster.machines.values()) else _CLOCK_SLACK

    def _may_be_finished(self, task: _Task) -> bool:
        acknowledged = any(a.outcome == pb.OUTCOME_ACKNOWLEDGE and not a.was_lost for a in self._attempts[task])
        return acknowledged or any(letter.is_written for letter in self._letters[task])

    def _check_content(self, task: _Task, record: Record, rule: str) -> Sent:
        ledger, offset = task
        sent = ledger.sent.get(record.value or record.headers[0][1])
        known, _ = ledger.promised.get(offset, (None, None))
        if sent is None or sent.refused or sent.key != record.key or (known is not None and known.record is not sent):
            raise Violation(rule, f"{_name(task)} is given as {record}")
        return sent

    def _check_grant(self, task: _Task, sent: Sent) -> None:
        (ledger, offset), now = task, self._cluster.now
        if now < self.due_at.get(sent.name, 0) - self._clock_slack():
            raise Violation("early", f"{_name(task)} is leased {self.due_at[sent.name] - now:.3f} s before it is due")
        if not self.settings.key_order or sent.key is None:
            return
        for earlier, (stored, _) in sorted(ledger.promised.items()):
            if earlier >= offset or stored.record.key != sent.key:
                continue
            if any(attempt.is_live(now) for attempt in self._attempts[ledger, earlier]):
                raise Violation("two holders", f"{_name(task)} is leased while offset {earlier} of its key is")
            may_be_gone = ledger.topic.config.compacts or ledger.may_be_gone(earlier, stored.record)
            if not (may_be_gone or self._may_be_finished((ledger, earlier))):
                raise Violation(
                    "out of order", f"{_name(task)} is leased before offset {earlier} of its key is finished"
                )

    def _check_committed(self, written: Written) -> None:
        if not written.attempt.may_commit or written.attempt.committed is False:
            detail = f"is not committed, and the queue hands out {_name(self._transactional[written])}"
            self.transactions.violation("aborted task", written.attempt, detail)

    def _check_history(self, task: _Task) -> None:
        if not self._judges(task[0]):
            return
        attempts = sorted(self._attempts[task], key=lambda attempt: attempt.lease_id)
        for attempt in attempts:
            if attempt.number > self.settings.attempts:
                raise Violation("miscounted", f"{_name(task)} gets attempt {attempt.number}")
            is_done = attempt.outcome == pb.OUTCOME_ACKNOWLEDGE and attempt.took_effect
            if is_done and any(not letter.is_notice for letter in self._letters[task]):
                raise Violation("bad dead letter", f"{_name(task)} has one, and was acknowledged")
        for before, after in itertools.pairwise(attempts):
            both = f"{_name(task)} has {after} after {before}"
            if before.took_effect and before.outcome in (pb.OUTCOME_ACKNOWLEDGE, pb.OUTCOME_REJECT):
                raise Violation("resurrected", both)
            is_last = before.number == self.settings.attempts  # If its lease ran out in company, it is made again.
            if after.number < before.number + (
                before.outcome != pb.OUTCOME_RELEASE and (before.took_effect or not is_last)
            ):
                raise Violation("miscounted", both)
            if before.is_live(after.granted_at):
                raise Violation("two holders", both)
            is_waiting = before.took_effect and before.outcome == pb.OUTCOME_RETRY
            if is_waiting and after.granted_at < before.given_at + before.wait - self._clock_slack():
                raise Violation("early", both)

    def _check_budgets(self, node: Node) -> None:
        """The records of one batch are taken in together, so budgets that count records can run over a little."""
        usage, budgets = gateway_of(node).queues.dispatchers.usage, self._budgets
        for name, slack in (("pages", 0), ("tried", budgets.page_offsets), ("keys", budgets.page_offsets)):
            if not 0 <= (used := getattr(usage, name).used) <= getattr(budgets, name) + slack:
                raise Violation(
                    "unbounded", f"the budget for {name} is {getattr(budgets, name)}, and {used} are in use"
                )


def _records_of(lease: pb.Lease) -> list[Record]:
    return decode_records(lease.batches) or [
        Record(
            *(lease.topic, lease.partition, record.offset, record.timestamp_ms),
            *(getattr(record, field) if record.HasField(field) else None for field in ("key", "value")),
            tuple((header.name, header.value) for header in record.headers),
        )
        for record in lease.records
    ]


def _may_be_compacted(ledger: Ledger, offset: int, record: Sent) -> bool:
    if not ledger.topic.config.compacts:
        return False
    replaced = any(s.offset > offset and s.record.key == record.key for s, _ in ledger.promised.values())
    return replaced or record.is_tombstone or ledger.may_be_deleted_unseen(record)


def _is_dead(ledger: Ledger) -> bool:
    return ledger.topic.name == DEAD_LETTERS


def _name(task: _Task) -> str:
    return f"offset {task[1]} of {task[0]}"
