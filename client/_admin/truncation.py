"""Deleting a topic's oldest records.

The place is turned into offsets once, before anything is deleted, so a retry never deletes what was written since.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from datetime import datetime

from skidway.client import _checks as check
from skidway.client._connection.backoff import RETRY_PAUSE
from skidway.client._connection.cluster import Cluster
from skidway.client._connection.native import monotonic
from skidway.client._errors import InvalidArgumentError, OffsetOutOfRangeError, SkidwayError, from_fault
from skidway.client._types import Truncation
from skidway.v1 import admin_pb2 as pb
from skidway.v1 import broker_pb2
from skidway.wire.errors import Code, Fault


def checked_partitions(partitions: Iterable[int] | None) -> list[int] | None:
    if partitions is None:
        return None
    if not (numbers := sorted({check.integer("A partition", partition) for partition in partitions})):
        raise InvalidArgumentError("partitions is empty. Name some, or leave it out to truncate them all.")
    return numbers


async def truncate(
    cluster: Cluster, name: str, before: check.Place, numbers: list[int] | None, dry_run: bool, timeout: float
) -> list[Truncation]:
    """Runs on the I/O thread."""
    deadline = monotonic() + timeout
    topic = (await cluster.call(pb.DescribeTopicRequest(name=name), pb.DescribeTopicResponse, timeout)).topic
    plan = await _plan(cluster, name, before, numbers or [each.partition for each in topic.partitions], deadline)
    if dry_run:
        return plan
    waiting = {each.partition: each.new_start for each in plan}
    starts: dict[int, int] = {}
    in_doubt = False
    while waiting:
        request = pb.DeleteRecordsRequest(topic=name, topic_id=topic.topic_id)
        request.partitions.extend(pb.DeleteBefore(partition=number, offset=at) for number, at in waiting.items())
        try:
            reply = await cluster.call(request, pb.DeleteRecordsResponse, _left(deadline), writes=True)
        except SkidwayError as error:
            error.outcome_unknown |= in_doubt or bool(starts)
            raise
        faults = {r.partition: Fault.from_proto(r.error) for r in reply.results if r.HasField("error")}
        starts |= {r.partition: r.log_start_offset for r in reply.results if r.partition not in faults}
        in_doubt |= any(fault.code.outcome_unknown for fault in faults.values())
        if waiting := {number: waiting[number] for number in faults}:
            fault = min(faults.values(), key=_may_pass)
            done = f" {len(starts)} of the {len(plan)} partitions were truncated." if starts else ""
            failure = from_fault(fault, f"{fault}.{done}", outcome_unknown=in_doubt or bool(starts))
            await _pause_or_raise(fault, failure, deadline)
    return [Truncation(each.partition, each.old_start, starts[each.partition]) for each in plan]


async def _plan(
    cluster: Cluster, name: str, before: check.Place, numbers: list[int], deadline: float
) -> list[Truncation]:
    moment = check.timestamp_ms(before) if isinstance(before, datetime) else None
    queries = [broker_pb2.OffsetQuery(topic=name, partition=number, timestamp_ms=moment) for number in numbers]
    while True:
        request = broker_pb2.ListOffsetsRequest(queries=queries)
        results = (await cluster.call(request, broker_pb2.ListOffsetsResponse, _left(deadline))).results
        if not (faults := [Fault.from_proto(result.error) for result in results if result.HasField("error")]):
            break
        fault = min(faults, key=_may_pass)
        await _pause_or_raise(fault, from_fault(fault, f"{fault}. Nothing was deleted."), deadline)
    plan = []
    for number, found in zip(numbers, results, strict=True):
        start, end = found.log_start_offset, found.high_watermark
        if isinstance(before, int):
            offset = before
        elif before == "earliest":
            offset = start
        else:
            offset = found.offset if found.HasField("offset") else end
        if offset > end:
            raise OffsetOutOfRangeError(
                f"Partition {number} of topic {name!r} ends at offset {end}, so nothing was deleted. Use at most that, "
                f"or name only the partitions that reach offset {offset}.",
                code=Code.OFFSET_OUT_OF_RANGE.name,
            )
        plan.append(Truncation(number, start, max(start, offset)))
    return plan


def _may_pass(fault: Fault) -> bool:
    return fault.code.retriable or fault.code is Code.OUTCOME_UNKNOWN


def _left(deadline: float) -> float:
    return max(deadline - monotonic(), RETRY_PAUSE)


async def _pause_or_raise(fault: Fault, error: SkidwayError, deadline: float) -> None:
    if not _may_pass(fault) or monotonic() + 8 * RETRY_PAUSE >= deadline:
        raise error
    await asyncio.sleep(4 * RETRY_PAUSE)
