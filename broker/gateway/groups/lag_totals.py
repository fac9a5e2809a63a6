"""The lag of many groups at once, by topic. Groups that stand at one offset of a partition are measured once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from skidway.broker.gateway.forwarding.partitions import PartitionRouter
from skidway.broker.gateway.groups.lag import measure_lag
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import Pacer, paced
from skidway.coordinator.groups import GroupView

_SUMS_PER_TURN = 4096


@dataclass(slots=True)
class LagTotal:
    """Of the partitions whose lag is known."""

    records: int = 0
    seconds: float = 0.0
    has_all_records: bool = True
    has_all_seconds: bool = True


async def lag_totals(
    node: Node, router: PartitionRouter, groups: Sequence[GroupView], deadline: float
) -> dict[tuple[str, str], LagTotal]:
    """By group and topic."""
    places, pacer = {}, Pacer(_SUMS_PER_TURN)
    async for p in paced((p for group in groups for p in group.partitions), pacer):
        places[p.topic_id, p.partition, p.committed_offset] = p
    measured = await measure_lag(node, router, list(places.values()), deadline)
    lags, totals = {}, dict[tuple[str, str], LagTotal]()
    async for place, lag in paced(zip(places, measured, strict=True), pacer):
        lags[place] = lag.lag, lag.lag_seconds, lag.HasField("lag"), lag.HasField("lag_seconds")
    async for name, p in paced(((group.summary.name, p) for group in groups for p in group.partitions), pacer):
        records, seconds, has_records, has_seconds = lags[p.topic_id, p.partition, p.committed_offset]
        total = totals.get((name, p.topic)) or totals.setdefault((name, p.topic), LagTotal())
        total.records, total.seconds = total.records + records, max(total.seconds, seconds)
        total.has_all_records &= has_records
        total.has_all_seconds &= has_seconds
    return totals
