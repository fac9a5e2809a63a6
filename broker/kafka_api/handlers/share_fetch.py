"""ShareFetch: a queue's `Take`, from the partitions of the session. They need not be led here."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

from skidway.broker.kafka_api.errors import Error, Refusal, error_of, message_of, unknown_topic_id
from skidway.broker.kafka_api.session import DEFAULT_TIMEOUT, Session
from skidway.broker.kafka_api.share_requests import ShareRequest, partition_error
from skidway.broker.kafka_api.share_sessions import CLOSE, OPEN, Place, refuse_preview
from skidway.broker.operations import MAX_QUEUE_PARTITIONS, MAX_WAIT, paced
from skidway.v1 import queue_pb2 as pb
from skidway.wire.batch import assemble, read_header
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.share_fetch import (
    AcquiredRecords,
    LeaderIdAndEpoch,
    PartitionData,
    ShareFetchableTopicResponse,
    ShareFetchRequest,
    ShareFetchResponse,
)
from skidway.wire.records import decode_records, encode_record

_PAUSE_AFTER_FAILURE = 0.1
"""Share consumers ask again at once."""


async def handle(session: Session, request: Request[ShareFetchRequest]) -> ShareFetchResponse:
    body, share = request.body, session.share_session
    parts = [((t.topic_id, p.partition_index), p.acknowledgement_batches) for t in body.topics for p in t.partitions]
    try:
        refuse_preview(request.version)
        asked = ShareRequest(session, body.group_id, body.member_id)
        await asked.read(parts)
        _update_session(session, asked, body, [place for place, _ in parts])
    except Fault as fault:
        session.log_refusal("refused a Kafka share consumer", fault.message)
        await asyncio.sleep(_PAUSE_AFTER_FAILURE)
        return ShareFetchResponse(error_code=error_of(fault), error_message=message_of(fault))

    leases: dict[Place, list[pb.Lease]] = {}
    faults: dict[Place, Fault] = {}
    if body.share_session_epoch == CLOSE:
        await asked.settle(release=share.partitions)
    elif body.is_renew_ack:
        await asked.settle()
    else:
        leases, faults = await _take(session, asked, body)

    topics: dict[bytes, list[PartitionData]] = {}
    async for place in paced({**dict(parts), **faults, **leases}):
        failure, unacknowledged = faults.get(place), asked.faults.get(place)
        result = PartitionData(
            partition_index=place[1],
            error_code=partition_error(failure),
            error_message=message_of(failure),
            acknowledge_error_code=partition_error(unacknowledged),
            acknowledge_error_message=message_of(unacknowledged),
            current_leader=LeaderIdAndEpoch(-1, -1),
            records=b"",
        )
        if place in leases:
            result.records, result.acquired_records = await _in_order(session, leases[place])
        topics.setdefault(place[0], []).append(result)
    responses = [ShareFetchableTopicResponse(*topic) for topic in topics.items()]
    return ShareFetchResponse(acquisition_lock_timeout_ms=share.lease_ms, responses=responses)


def _update_session(session: Session, asked: ShareRequest, body: ShareFetchRequest, named: list[Place]) -> None:
    share = session.share_session
    if body.share_session_epoch != OPEN:
        share.advance(asked.identity, body.share_session_epoch)
    elif asked.faults:
        raise Refusal(Error.INVALID_REQUEST, "the request that opens a share session cannot acknowledge")
    else:
        share.open(asked.identity)
    share.partitions.update(dict.fromkeys(named))
    for topic in body.forgotten_topics_data:
        for index in topic.partitions:
            share.partitions.pop((topic.topic_id, index), None)
    if len(share.partitions) > MAX_QUEUE_PARTITIONS:
        share.identity, share.partitions = None, {}
        raise Refusal(Error.INVALID_REQUEST, f"a share session may have {MAX_QUEUE_PARTITIONS} partitions: read fewer")


async def _take(
    session: Session, asked: ShareRequest, body: ShareFetchRequest
) -> tuple[dict[Place, list[pb.Lease]], dict[Place, Fault]]:
    share, queues = session.share_session, session.operations.queues
    sources = asked.sources(share.partitions)
    faults: dict[Place, Fault] = {
        place: unknown_topic_id(place[0]) for place in share.partitions if place not in sources
    }
    if not sources or body.max_records <= 0 or session.gone:
        await asked.settle()
        await asyncio.sleep(_PAUSE_AFTER_FAILURE if faults else 0)
        return {}, faults
    wait = min(max(body.max_wait_ms, 0) / 1000, MAX_WAIT)
    request = pb.TakeRequest(
        worker=pb.Worker(queue=asked.group, id=asked.worker_id, batches=True, only=sources.values()),
        max_records=body.max_records,
        max_bytes=max(body.max_bytes, 1),
        max_wait_ms=int(wait * 1000),
        verdicts=asked.verdicts,
    )
    try:
        taken = await queues.take(session.caller, request, session.deadline(wait + DEFAULT_TIMEOUT))
    except Fault as fault:
        asked.note_failure(fault)
        if not fault.code.retriable:
            session.log_refusal("refused a Kafka share consumer", fault.message, group=asked.group)
        await asyncio.sleep(_PAUSE_AFTER_FAILURE)
        return {}, faults | dict.fromkeys(sources, fault)
    asked.note_stale(taken.stale)

    leases: dict[Place, list[pb.Lease]] = {}
    asked.verdicts = []
    for lease in taken.leases:
        place, share.lease_ms = (bytes.fromhex(lease.topic_id), lease.partition), lease.duration_ms
        if place in sources and not session.gone:
            leases.setdefault(place, []).append(lease)
        else:  # The client has left, or the topic was made again while it waited.
            verdict = pb.Verdict(topic=lease.topic, partition=lease.partition, lease_id=lease.id, offsets=lease.offsets)
            verdict.outcome = pb.OUTCOME_RELEASE
            asked.verdicts.append(verdict)
    await asked.settle()
    return leases, faults


async def _in_order(session: Session, leases: list[pb.Lease]) -> tuple[bytes, list[AcquiredRecords]]:
    """Clients walk a partition's records and its acquired ranges side by side, so both must rise."""
    stretches: list[list[pb.Lease]] = []
    last = -1
    for lease in sorted(leases, key=lambda lease: lease.offsets[0]):
        if lease.offsets[0] > last:
            stretches.append([])
        stretches[-1].append(lease)
        last = max(last, lease.offsets[-1])
    compute = session.operations.this_broker.compute
    batches = [some[0].batches if len(some) == 1 else await compute(partial(_merged, some)) for some in stretches]
    ranges = [acquired for lease in leases for acquired in _ranges(lease)]
    return b"".join(batches), sorted(ranges, key=lambda acquired: acquired.first_offset)


def _ranges(lease: pb.Lease) -> Iterator[AcquiredRecords]:
    offsets = lease.offsets
    if offsets[-1] - offsets[0] < len(offsets):
        yield AcquiredRecords(offsets[0], offsets[-1], lease.attempt)
        return
    for _, run in groupby(enumerate(offsets), lambda each: each[1] - each[0]):
        found = list(run)
        yield AcquiredRecords(found[0][1], found[-1][1], lease.attempt)


def _merged(leases: Sequence[pb.Lease]) -> bytes:
    """One batch, of leases whose offsets lie between one another's. Each record has its own timestamp in it."""
    records = sorted((record for lease in leases for record in decode_records(lease.batches)), key=lambda r: r.offset)
    base, times = records[0].offset, [record.timestamp_ms for record in records]
    header = read_header(leases[0].batches)._replace(
        base_offset=base,
        attributes=0,
        last_offset_delta=records[-1].offset - base,
        base_timestamp=times[0],
        max_timestamp=max(times),
        producer_id=-1,
        producer_epoch=-1,
        base_sequence=-1,
        count=len(records),
    )
    body = (encode_record(r.offset - base, r.timestamp_ms - times[0], r.key, r.value, r.headers) for r in records)
    return assemble(header, b"".join(body))
