"""`/metrics`. Each broker reports its own work and the groups that it coordinates, so sums over brokers are whole."""

from __future__ import annotations

import asyncio
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from skidway.broker.gateway import Gateway
from skidway.broker.gateway.groups.lag_totals import lag_totals
from skidway.broker.node.health import Ailment
from skidway.broker.node.meters import BUCKET_SECONDS, Timings
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import Pacer, paced
from skidway.broker.operations.activity import Activity
from skidway.broker.version import VERSION
from skidway.coordinator.groups import GroupView
from skidway.coordinator.metadata.image import BrokerState
from skidway.coordinator.queues.views import QueueView
from skidway.wire.errors import Fault

_GROUPS_SECONDS = 5.0
_DIRECT_STREAMS = ("ProduceStream", "FetchStream", "Replicate")

_Samples = Mapping[tuple[str, ...], float]


class _Fixed(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = list(metrics)

    def collect(self) -> Iterable[Metric]:
        return self._metrics


async def render_metrics(node: Node, activity: Activity, gateway: Gateway) -> bytes:
    lags = await _group_lag(node, gateway)
    queues = await _queues(node, gateway)
    process = ProcessCollector(namespace="skidway", registry=None).collect()
    families = itertools.chain(
        _traffic(node),
        _timings(node, activity),
        _replication(node, activity),
        _raft(node),
        _memory(node),
        _transactions(node),
        _mirrors(node),
        lags,
        queues,
        process,
    )
    # One family can have a sample for each of thousands of topics.
    collected = _Fixed([family async for family in paced(families, Pacer(1))])
    return await node.env.offload(lambda: generate_latest(collected))


def _gauge(name: str, text: str, samples: float | _Samples, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"skidway_{name}", text, labels=labels), samples)


def _counter(name: str, text: str, samples: float | _Samples, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"skidway_{name}", text, labels=labels), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: float | _Samples) -> Metric:
    for values, value in (samples if isinstance(samples, Mapping) else {(): samples}).items():
        family.add_metric(values, value)
    return family


def _histogram(name: str, text: str, samples: Mapping[tuple[str, ...], Timings], *labels: str) -> Metric:
    family = HistogramMetricFamily(f"skidway_{name}", text, labels=labels)
    bounds = [*map(str, BUCKET_SECONDS), "+Inf"]
    for values, timings in samples.items():
        family.add_metric(values, list(zip(bounds, itertools.accumulate(timings.counts), strict=True)), timings.seconds)
    return family


def _traffic(node: Node) -> Iterator[Metric]:
    for field, text in [
        ("records_in", "Records written by clients to partitions led here."),
        ("bytes_in", "Bytes written by clients, as stored."),
        ("records_out", "Records in the batches that clients read from partitions led here."),
        ("bytes_out", "Bytes read by clients, as stored."),
    ]:
        samples: _Samples = {(name,): getattr(traffic, field) for name, traffic in node.meters.topics.items()}
        yield _counter(field, text, samples, "topic")
    streams: _Samples = {(name,): node.meters.direct_streams[name] for name in _DIRECT_STREAMS}
    yield _gauge("direct_streams", "Streams that are open on the direct port.", streams, "call")
    stored: Counter[tuple[str, ...]] = Counter()
    for log in node.logs():
        stored[log.topic,] += log.size_bytes
    yield _gauge("log_bytes", "Size of the replicas held here.", stored, "topic")
    space = node.disk.space
    yield _gauge("disk_free_bytes", "Free space where the data directory is.", space.free_bytes)
    yield _gauge("disk_total_bytes", "Size of that file system.", space.total_bytes)


def _timings(node: Node, activity: Activity) -> Iterator[Metric]:
    requests = node.meters.requests
    text = "Time to answer: a batch until acknowledged (produce), a read with its wait (fetch), or a unary gRPC call."
    yield _histogram("request_seconds", text, {(name,): timings for name, timings in requests.items()}, "call")
    errors: _Samples = {
        (name, code.name): n for name, timings in requests.items() for code, n in timings.errors.items()
    }
    yield _counter("request_errors", "Those that failed, by error code.", errors, "call", "code")
    yield _histogram("event_loop_delay_seconds", "How late the event loop runs a timer.", {(): activity.loop_delay})


def _memory(node: Node) -> Iterator[Metric]:
    for make, field, text in [
        (_gauge, "limit_bytes", "Each pool's share of --memory-budget."),
        (_gauge, "used_bytes", "What it holds for clients."),
        (_counter, "waits", "Times that a request waited because the pool was full."),
        (_counter, "refusals", "Times that one was refused."),
        (_counter, "reclaims", "Times that memory was taken back from a client that had stalled."),
    ]:
        yield make(f"memory_{field}", text, {(pool.name,): getattr(pool, field) for pool in node.memory.pools}, "pool")


def _transactions(node: Node) -> Iterator[Metric]:
    coordinator, unfinished = node.transactions.coordinator, node.transactions.participants.unfinished()
    yield _gauge("transactional_ids", "Transactional ids coordinated here.", coordinator.count_ids())
    ended: _Samples = {(how,): coordinator.decisions[how] for how in ("committed", "aborted", "aborted_by_broker")}
    yield _counter("transactions", "Transactions that were decided here.", ended, "outcome")
    text = "Transactions that partitions led here and groups coordinated here wait for, counted once in each."
    yield _gauge("open_transactions", text, len(unfinished))
    now_ms = node.env.wall_ms()
    oldest_ms = max([0, *(now_ms - each.opened_ms for each in unfinished)])
    yield _gauge("oldest_transaction_seconds", "How long the oldest of them has been open.", oldest_ms / 1000)


def _mirrors(node: Node) -> Iterator[Metric]:
    lags: Counter[tuple[str, ...]] = Counter()
    silences: dict[tuple[str, ...], float] = {}
    for leader in node.replicas.leaders.values():
        if leader.topic.is_mirrored:
            key, progress = (leader.topic.name,), node.mirrors.progress(leader)
            lags[key] += max(0, (progress.source_end or 0) - leader.log.high_watermark)
            silences[key] = max(silences.get(key, 0), node.env.now() - progress.heard_at)
    text = "Offsets of the source that mirrored partitions led here lack, as their mirror last reported."
    yield _gauge("mirror_lag_records", text, lags, "topic")
    yield _gauge("mirror_silent_seconds", "The longest that one of them has not heard from it.", silences, "topic")


def _replication(node: Node, activity: Activity) -> Iterator[Metric]:
    led = [leader.leadership for leader in node.replicas.leaders.values()]
    image = node.image
    yield _gauge("ready", "1 while this broker is live.", node.is_ready)
    ailments: _Samples = {(ailment.value,): ailment in node.health.ailments for ailment in Ailment}
    yield _gauge("unhealthy", "1 for each reason why this broker is not well.", ailments, "reason")
    yield _gauge("replicas", "Replicas held here.", len(node.logs()))
    yield _gauge("led_partitions", "Partitions led here.", len(led))
    under = sum(leadership.partition.is_under_replicated for leadership in led)
    yield _gauge("under_replicated_partitions", "Those with a replica out of sync.", under)
    below = sum(not leadership.has_min_isr for leadership in led)
    yield _gauge("under_min_isr_partitions", "Those that refuse acks=all for want of replicas in sync.", below)
    yield _gauge("moving_partitions", "Those that are moving.", sum(bool(each.partition.target) for each in led))
    damaged = sum(log.damage is not None or log.failed for log in node.logs())
    yield _gauge("damaged_replicas", "Replicas here with damage that is not repaired, or a failed sync.", damaged)
    leaderless = sum(partition.leader is None for _, partition in image.partitions())
    yield _gauge("leaderless_partitions", "Partitions of the whole cluster without a leader.", leaderless)
    states: _Samples = {(s.name.lower(),): sum(b.state is s for b in image.brokers.values()) for s in BrokerState}
    yield _gauge("brokers", "Brokers of the whole cluster, by state.", states, "state")
    yield _counter("leader_elections", "Times that this broker became a partition's leader.", activity.elections)
    changes: _Samples = {("shrink",): activity.isr_shrinks, ("expand",): activity.isr_expansions}
    yield _counter("isr_changes", "Changes to the in-sync sets of partitions led here.", changes, "change")


def _raft(node: Node) -> Iterator[Metric]:
    yield _gauge("metadata_version", "The version of the metadata in force here.", node.image.version)
    yield _gauge("feature_level", "The cluster's feature level, in that metadata.", node.image.feature_level)
    yield _gauge("build_info", "Always 1. The label is the version that this broker runs.", {(VERSION,): 1}, "version")
    yield _gauge("has_controller", "1 while this node knows of a controller.", node.membership.controller is not None)
    if node.membership.voter is not None:
        status = node.membership.voter.status
        yield _gauge("raft_term", "The Raft term, which rises with each election of a controller.", status.term)
        yield _gauge("raft_leader", "1 on the controller.", status.leading)
        yield _gauge("raft_voting", "1 unless this voter waits to found the cluster or is catching up.", status.voting)


async def _group_lag(node: Node, gateway: Gateway) -> Sequence[Metric]:
    records: dict[tuple[str, ...], float] = {}
    seconds: dict[tuple[str, ...], float] = {}
    members: dict[tuple[str, ...], float] = {}
    complete, deadline = node.is_ready, node.env.now() + _GROUPS_SECONDS

    async def measure(groups: list[GroupView]) -> None:
        nonlocal complete
        members.update({(group.summary.name,): len(group.members) for group in groups})
        async for key, total in paced((await lag_totals(node, gateway.partitions, groups, deadline)).items()):
            records[key], seconds[key] = total.records, total.seconds
            complete &= total.has_all_records and total.has_all_seconds

    if complete:
        try:
            async with asyncio.timeout(_GROUPS_SECONDS):
                async for groups in node.groups.views(deadline):
                    await measure(groups)
        except (Fault, TimeoutError):
            complete = False
    return [
        _gauge("group_members", "Members of each group coordinated here.", members, "group"),
        _gauge("group_lag_records", "Records after the group's commits.", records, "group", "topic"),
        _gauge("group_lag_seconds", "Age of the oldest of them.", seconds, "group", "topic"),
        _gauge("group_lag_complete", "0 if some lag could not be found, so that the figures may be too low.", complete),
    ]


async def _queues(node: Node, gateway: Gateway) -> Sequence[Metric]:
    views: list[QueueView] = []
    complete = node.is_ready
    if complete:
        try:
            async with asyncio.timeout(_GROUPS_SECONDS):
                views = await gateway.queues.own_views(node.env.now() + _GROUPS_SECONDS)
        except (Fault, TimeoutError):
            complete = False
    queues = [view.summary for view in views]
    complete &= all(queue.HasField("oldest_age_seconds") and not queue.HasField("error") for queue in queues)
    states = ("ready", "leased", "waiting", "dying")
    records: _Samples = {(queue.name, state): getattr(queue.counts, state) for queue in queues for state in states}
    events: _Samples = {(view.summary.name, event): n for view in views for event, n in view.events.items()}
    blocked: _Samples = {(queue.name,): bool(queue.dead_letter_trouble) for queue in queues}
    return [
        _gauge("queue_records", "Unfinished records of each queue dispatched here.", records, "queue", "state"),
        _counter("queue_events", "Records, by what happened to them under this dispatcher.", events, "queue", "event"),
        *(
            _gauge(f"queue_{name}", text, {(queue.name,): getattr(queue, field) for queue in queues}, "queue")
            for name, field, text in [
                (
                    "oldest_age_seconds",
                    "oldest_age_seconds",
                    "Age of the oldest unfinished record that is not delayed.",
                ),
                ("dead_records", "dead", "Records that died since the last redrive."),
                ("removed_records", "removed", "Records that were deleted from their topic before they were finished."),
                ("workers", "workers", "Workers that hold a lease or have asked for records."),
                ("paused", "paused", "1 while the queue is paused."),
                ("stopped_partitions", "stopped_partitions", "Partitions that are at a limit or cannot be read."),
            ]
        ),
        _gauge("queue_dead_letters_blocked", "1 while dead letters cannot be written.", blocked, "queue"),
        _gauge("queue_metrics_complete", "0 if some figure could not be found, so that it may be too low.", complete),
    ]
