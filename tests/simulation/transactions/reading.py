"""Readers of committed records, and the checks on a cluster whose transactions have all ended."""

from __future__ import annotations

import asyncio
from functools import partial

from skidway.broker.node.node import Node
from skidway.broker.node.partitions import FetchDeadline, Fetched, Position
from skidway.broker.storage.isolation import without_transactions
from skidway.v1 import transaction_pb2 as pb
from skidway.wire.batch import CONTROL, TRANSACTIONAL, iter_batches, offset_after
from skidway.wire.errors import Code, Fault
from skidway.wire.markers import read_marker
from tests.simulation.clients import Client
from tests.simulation.cluster import RECOVERY_SECONDS, Cluster
from tests.simulation.gateway.peer import gateway_of
from tests.simulation.ledger import TRANSACTIONAL_PREFIX, Ledger
from tests.simulation.loop import Violation
from tests.simulation.machine import Machine
from tests.simulation.transactions.history import History, Written

GROUP = "copy"


async def read(
    history: History, ledger: Ledger, offset: int, node: Node, *, max_bytes=1 << 20, as_kafka=False, seconds=0.0
) -> tuple[list[bytes], int]:
    """One fetch, on a node. Returns the names of the records, and the offset to ask for next."""
    position = Position(ledger.topic.name, ledger.index, offset, max_bytes, ledger.topic.id, as_stored=as_kafka)
    (fetched,) = await gateway_of(node).partitions.fetch(
        [position], 1, max_bytes, FetchDeadline(node.env.now() + seconds), leader_only=as_kafka
    )
    if fetched.fault is not None:
        raise fetched.fault
    found = history.decode(ledger, _as_kafkas_clients_filter(fetched) if as_kafka else fetched.batches, offset)
    next_offset = offset_after(fetched.batches, offset)
    history.saw_read(ledger, found, range(offset, next_offset))
    return [record.name for record in found.values()], next_offset


def _as_kafkas_clients_filter(fetched: Fetched) -> bytes:
    """They drop a listed producer's batches from the listed offset until they meet its abort marker."""
    listed, dropping, kept = sorted(fetched.aborted, key=lambda each: each.first_offset), set(), []
    for position, header in iter_batches(fetched.batches):
        batch = fetched.batches[position : position + header.size]
        while listed and listed[0].first_offset < header.next_offset:
            dropping.add(listed.pop(0).producer_id)
        if header.attributes & CONTROL:
            if not read_marker(batch).committed:
                dropping.discard(header.producer_id)
        elif not (header.attributes & TRANSACTIONAL and header.producer_id in dropping):
            kept.append(batch)
    return b"".join(kept)


class CommittedReader(Client):
    """Follows the end of a partition, and now and then jumps back to any offset."""

    def __init__(self, cluster: Cluster, history: History, ledger: Ledger, host: int) -> None:
        super().__init__(cluster, host)
        self._history = history
        self._ledger = ledger

    async def run(self) -> None:
        rng, ledger, offset = self.rng, self._ledger, 0
        as_kafka = rng.random() < 0.4
        while True:
            node = await self.find_leader(ledger) if as_kafka else rng.choice(list(self.cluster.machines))
            options = {"max_bytes": rng.choice((1, 300, 1 << 20)), "as_kafka": as_kafka, "seconds": 1.5}
            answer = await self.call(node, partial(read, self._history, ledger, offset, **options))
            if not isinstance(answer, Exception):
                offset = rng.randint(0, answer[1]) if rng.random() < 0.05 else answer[1]
                continue
            self.expect(answer, Code.OFFSET_OUT_OF_RANGE, *([Code.LOG_DAMAGED] if ledger.exposure.has_damage else []))
            if isinstance(answer, Fault) and answer.code is Code.OFFSET_OUT_OF_RANGE:
                offset = rng.randint(0, ledger.watermark())
            await self.back_off()


def transactional_ledgers(cluster: Cluster) -> list[Ledger]:
    return [ledger for ledger in cluster.checker.live_ledgers() if ledger.topic.name.startswith(TRANSACTIONAL_PREFIX)]


async def check_at_rest(cluster: Cluster, history: History) -> None:
    """For a cluster that has recovered, and whose producers have stopped."""
    deadline = cluster.now + RECOVERY_SECONDS
    while obstacle := _unfinished(cluster):
        if cluster.now > deadline:
            raise Violation("hanging", f"{RECOVERY_SECONDS:.0f} s after the cluster recovered, {obstacle}")
        if not history.is_promised:
            await cluster.client.call(cluster.client.rng.choice(list(cluster.machines)), _abort_all_that_hang, 5)
        await asyncio.sleep(0.25)
    held = {ledger: await _compare_replicas(cluster, history, ledger) for ledger in transactional_ledgers(cluster)}
    for ledger, (shown, _, start_offset) in held.items():
        history.saw_read(ledger, shown, range(start_offset, start_offset))
    for ledger, contents in held.items():
        history.check_whole(ledger, *contents)
    if any(attempt.inputs for attempt in history.attempts):
        commits = await cluster.client.ask_anyone(lambda node: node.groups.commits(GROUP, node.env.now() + 2))
        history.check_copied({commit.partition: commit.offset for commit in commits})


def _unfinished(cluster: Cluster) -> str | None:
    for machine in cluster.machines.values():
        if unfinished := machine.node.transactions.participants.unfinished():
            return f"{machine} waits for {unfinished}"
    for ledger in transactional_ledgers(cluster):
        logs = [cluster.machines[node].logs[ledger.key] for node in cluster.checker.replicas(ledger)]
        if len(ends := {end for log in logs for end in (log.end_offset, log.high_watermark)}) > 1:
            return f"the replicas of {ledger} have the ends and watermarks {sorted(ends)}"
    return None


async def _abort_all_that_hang(node: Node) -> None:
    requests, deadline = gateway_of(node).transactions, node.env.now() + 5
    for each in (await requests.list_open(pb.ListOpenTransactionsRequest(), deadline)).transactions:
        if each.hanging:
            hanging = pb.HangingTransaction(participant=each.participant, producer_id=each.producer_id)
            await requests.force_abort(pb.ForceAbortRequest(hanging=hanging), deadline)


async def _compare_replicas(
    cluster: Cluster, history: History, ledger: Ledger
) -> tuple[dict[int, Written], set[Written], int]:
    """Returns what the leader shows, all that it stores, and where it starts."""
    machines = [cluster.machines[node] for node in cluster.checker.replicas(ledger)]
    copies = {m.node_id: await cluster.client.call(m.node_id, partial(_contents, history, ledger, m)) for m in machines}
    if errors := [copy for copy in copies.values() if isinstance(copy, Exception)]:
        raise Violation("damage", f"{ledger} cannot be read at rest: {errors}")
    shared_from = max(start_offset for _, _, start_offset in copies.values())
    views = []
    for machine in machines:
        shown = sorted(item for item in copies[machine.node_id][0].items() if item[0] >= shared_from)
        is_compacted = ledger.topic.config.compacts  # Replicas compact at their own pace.
        records = {record.key if is_compacted else offset: record.name for offset, record in shown}
        views.append((list(machine.logs[ledger.key].state.transactions.open), records))
    if any(view != views[0] for view in views):
        raise Violation("replicas differ", f"{ledger} on {machines} has these open, and shows these: {views}")
    return copies[ledger.topic.partitions[ledger.index].leader]


async def _contents(history: History, ledger: Ledger, machine: Machine, node: Node):
    log, shown, stored = machine.logs[ledger.key], {}, set()
    while True:  # Compaction and retention may run during the wait.
        before = log.state.rewrites, log.start_offset, log.stable_offset
        aborted = await log.aborted_from_disk(log.start_offset, log.stable_offset)
        if before == (log.state.rewrites, log.start_offset, log.stable_offset):
            break
    offset = log.start_offset
    while offset < log.stable_offset and (batches := machine.read_log(ledger.key, offset, log.stable_offset)):
        shown |= history.decode(ledger, without_transactions(batches, aborted)[0], offset)
        stored.update(history.decode(ledger, without_transactions(batches, [])[0], offset).values())
        offset = offset_after(batches, offset)
    return shown, stored, log.start_offset
