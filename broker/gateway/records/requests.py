"""The unary `Produce` and `Fetch`. Each waits out an election, and repeats only what certainly was not done.

A `Produce` with a producer id or a transaction may be the repeat of one that was stored, and a broker that refuses it
cannot tell. So no failure of such a request says that its records are not in the log.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from skidway.broker.gateway import messages
from skidway.broker.gateway.forwarding.partitions import Batch, PartitionRouter
from skidway.broker.gateway.limits import MAX_WAIT, check_not_negative
from skidway.broker.gateway.records.batching import MAX_TRANSACTION_SEQUENCE, BuiltBatch, build_batches, is_repeatable
from skidway.broker.gateway.records.decoding import MAX_REPLY_BYTES, decode_batches
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import Pacer
from skidway.broker.node.partitions import FetchDeadline, Position
from skidway.broker.node.transactions.claim import TransactionClaim
from skidway.broker.node.writes import Acks, settle
from skidway.coordinator.metadata.image import Topic
from skidway.coordinator.transactions import check_transaction
from skidway.v1 import broker_pb2 as pb
from skidway.wire.errors import Code, Fault

MAX_RECORDS = 100_000

_RETRY_CODES = (Code.NOT_LEADER, Code.NO_LEADER, Code.UNAVAILABLE, Code.TRANSACTION_BUSY)
"""These mean that nothing was done, and pass as soon as a leader is elected."""
_RETRY_SECONDS = 0.05
_LEADER_SECONDS = 5.0
_BUILD_INLINE_STEPS = 4000  # Records and headers.
_BYTES_PER_STEP = 2048
_RESULTS_PER_TURN = 4000
_DEFAULT_FETCH_BYTES = 1024 * 1024

FindTopic = Callable[[str, float], Awaitable[Topic]]
"""Takes a name and a deadline. Whether a missing topic may be created depends on the caller, so it is decided above."""


class RecordRequests:
    def __init__(self, node: Node, router: PartitionRouter) -> None:
        self._node = node
        self._router = router
        self._turn = 0

    async def produce(
        self, request: pb.ProduceRequest, deadline: float, find_topic: FindTopic | None = None
    ) -> pb.ProduceResponse:
        """`find_topic` is asked once the request has proved valid, so that a bad one creates no topic."""
        acks = messages.acks_from(request.acks)
        _check_produce(request, acks)
        with in_doubt_if_repeatable(request):
            topic = await (find_topic or self._node.admin.find_topic)(request.topic, deadline)
            return await self._write(topic, request, acks, deadline)

    async def _write(self, topic: Topic, request: pb.ProduceRequest, acks: Acks, deadline: float) -> pb.ProduceResponse:
        count, env = len(request.records), self._node.env
        # A repeat must choose the same partitions, on whichever broker it arrives.
        turn = request.sequence if is_repeatable(request) else self._turn
        self._turn += count
        claim = None
        if request.HasField("transaction"):
            claim = TransactionClaim(request.transaction.transactional_id, sequence_gaps=True)

        def build() -> dict[int, deque[BuiltBatch]]:
            return build_batches(topic, request, turn, env.wall_ms())

        queues = build() if _is_quick_to_build(request) else await self._node.compute(build)
        response, pacer = pb.ProduceResponse(), Pacer(_RESULTS_PER_TURN)
        for _ in range(count):
            response.results.add()
            if pacer.spend():
                await pacer.give_way()
        faults: list[Fault | None] = []

        async def record(batch: BuiltBatch, base_offset: int, append_time_ms: int | None, fault: Fault | None) -> None:
            faults.append(fault)
            error = messages.error_message(fault and _for_any_try(request, fault))
            for offset, index in enumerate(batch.indexes, base_offset):
                if pacer.spend():
                    await pacer.give_way()
                result = response.results[index]
                result.partition = batch.partition
                if error is not None:
                    result.error.CopyFrom(error)
                elif acks is not Acks.NONE:
                    result.offset = offset
                    if append_time_ms is not None:
                        result.append_time_ms = append_time_ms

        # One batch of each partition at a time, so that a failure never leaves a hole before later records.
        while batches := [queue[0] for queue in queues.values() if queue]:
            writes = await self._router.produce(
                [Batch(topic.name, p.partition, p.data) for p in batches], acks, deadline, claim=claim
            )
            await settle(writes, deadline)
            retrying = False
            for batch, write in zip(batches, writes, strict=True):
                queue, fault = queues[batch.partition], write.fault
                if fault is not None and fault.code in _RETRY_CODES and env.now() + 2 * _RETRY_SECONDS < deadline:
                    retrying = True
                    continue
                await record(queue.popleft(), write.base_offset, write.append_time_ms, fault)
                while fault is not None and queue:
                    await record(queue.popleft(), -1, None, _skipped(fault))
            if retrying:
                await asyncio.sleep(_RETRY_SECONDS)
        first = faults[0]
        if first is not None and all(fault is not None and fault.code is first.code for fault in faults):
            raise first
        return response

    async def fetch(self, request: pb.FetchRequest, deadline: float) -> pb.FetchResponse:
        check_not_negative(request, "max_wait_ms", "max_bytes", "max_records")
        node = self._node
        wait_until = min(deadline, node.env.now() + min(request.max_wait_ms / 1000, MAX_WAIT))
        retry_until = min(deadline, max(wait_until, node.env.now() + _LEADER_SECONDS))
        topic = await node.admin.find_topic(request.topic, deadline)
        max_bytes = min(request.max_bytes or _DEFAULT_FETCH_BYTES, MAX_REPLY_BYTES)
        topic_id = request.topic_id or topic.id
        last_epoch = request.last_epoch if request.HasField("last_epoch") else None
        committed = messages.is_committed(request.isolation)
        position = Position(topic.name, request.partition, request.offset, max_bytes, topic_id, last_epoch, committed)
        while True:
            (fetched,) = await self._router.fetch([position], 1, max_bytes, FetchDeadline(wait_until))
            if fetched.fault is None:
                break
            if fetched.fault.code not in _RETRY_CODES or node.env.now() + _RETRY_SECONDS >= retry_until:
                raise fetched.fault
            await asyncio.sleep(_RETRY_SECONDS)
        with node.memory.replies.reserve(len(fetched.batches)):
            decoded = await decode_batches(
                node.compute, fetched.batches, request.offset, max_bytes, request.max_records
            )
        rest = pb.FetchResponse(
            next_offset=decoded.next_offset,
            high_watermark=fetched.high_watermark,
            log_start_offset=fetched.log_start_offset,
            topic_id=topic.id,
            last_epoch=next((e for e in (decoded.last_epoch, fetched.last_epoch, last_epoch) if e is not None), None),
        )
        decoded.response.MergeFrom(rest)
        return decoded.response


def _is_quick_to_build(request: pb.ProduceRequest) -> bool:
    left = _BUILD_INLINE_STEPS - len(request.records)
    for record in request.records:
        if left < 0:
            break
        left -= len(record.headers) + (len(record.key) + len(record.value)) // _BYTES_PER_STEP
    return left >= 0


@contextmanager
def in_doubt_if_repeatable(request: pb.ProduceRequest) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise _for_any_try(request, fault) from None


def _for_any_try(request: pb.ProduceRequest, fault: Fault) -> Fault:
    """The failure of one try, as it holds for the request, however often that has been sent."""
    if not is_repeatable(request) or fault.outcome_unknown or fault.code is Code.TRANSACTION_ABORTED:
        return fault
    code, cause = fault.code, fault.message
    if code is Code.OUT_OF_ORDER_SEQUENCE:
        cause = f"sequence {request.sequence} has been used for other records: give each new request a higher one"
    elif code is Code.STALE_PRODUCER_EPOCH:
        cause = f"sequence {request.sequence} is lower than one already stored: give each new request a higher one"
    elif code.retriable:  # Clients take gRPC's UNAVAILABLE for "not stored". Other codes stay, or they would retry.
        code = Code.OUTCOME_UNKNOWN
    return Fault(code, f"{cause}. If this request was sent before, it may be stored", outcome_unknown=True)


def _skipped(cause: Fault) -> Fault:
    if not cause.code.outcome_unknown:
        return cause
    return Fault(Code.UNAVAILABLE, f"this try was given up, as an earlier record for the partition failed: {cause}")


def _check_produce(request: pb.ProduceRequest, acks: Acks) -> None:
    if not request.records:
        raise Fault(Code.INVALID_ARGUMENT, "the request has no records: send at least one in `records`")
    if len(request.records) > MAX_RECORDS:
        raise Fault(Code.LIMIT_EXCEEDED, f"the request has {len(request.records)} records: send at most {MAX_RECORDS}")
    if request.sequence < 0 or (request.sequence and not is_repeatable(request)):
        raise Fault(Code.INVALID_ARGUMENT, "sequence must be 0 or more, and goes with a producer_id or a transaction")
    if request.HasField("transaction"):
        check_transaction(request.transaction)
        if request.producer_id or acks is not Acks.ALL or not 1 <= request.sequence <= MAX_TRANSACTION_SEQUENCE:
            raise Fault(
                Code.INVALID_ARGUMENT,
                f"a write in a transaction needs a sequence from 1 to {MAX_TRANSACTION_SEQUENCE:,} that rises with "
                "each request, ACKS_ALL, and no producer_id",
            )
    if request.producer_id and acks is not Acks.ALL:
        raise Fault(Code.INVALID_ARGUMENT, "producer_id makes retries safe only with ACKS_ALL: drop one or the other")
