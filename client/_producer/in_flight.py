"""A producer's streams, one for each link, and the requests on them that have not been answered.

Every batch handed in is handed back exactly once, with the broker's result or with a fault.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from skidway.client._connection.cluster import Cluster, Route
from skidway.client._connection.link import Link, Lost
from skidway.client._connection.native import monotonic
from skidway.client._connection.record_stream import RecordStream
from skidway.client._producer.batch import Batch
from skidway.v1 import broker_pb2 as pb
from skidway.wire.batch import Bytes
from skidway.wire.errors import Code, Fault

# After this long without a reply, ask the other brokers whether the leader is still the leader.
_OVERDUE = 0.4
# Time for a broker's own "timed out" to arrive.
_GRACE = 2.0


@dataclass(slots=True)
class Request:
    id: int
    route: Route
    leader: int
    sealed: list[tuple[bytes, bytes]] = field(default_factory=list)  # The encoded batches, until they are sent.
    batches: list[Batch] = field(default_factory=list)
    size: int = 0
    sent_at: float = 0.0
    timeout: float = 0.0

    def add(self, batch: Batch, sealed: tuple[bytes, bytes]) -> None:
        self.sealed.append(sealed)
        self.batches.append(batch)
        self.size += sum(map(len, sealed))


class InFlightRequests:
    def __init__(
        self, cluster: Cluster, idempotent: bool, on_result: Callable[[Batch, int, int | Fault], None]
    ) -> None:
        self.unanswered: dict[int, Request] = {}
        self._cluster = cluster
        self._idempotent = idempotent
        self._on_result = on_result
        self._streams: dict[Link, RecordStream[pb.ProduceStreamResponse]] = {}

    def send(self, request: Request, acks: pb.Acks.ValueType, timeout: float, transactional_id: str | None) -> None:
        link = request.route.link
        if (stream := self._streams.get(link)) is None:
            on_end = functools.partial(self._drop_stream, link)
            stream = RecordStream(
                link,
                pb.ProduceStreamRequest,
                pb.ProduceStreamResponse,
                self._on_reply,
                on_end,
                repeatable=self._idempotent,
            )
            self._streams[link] = stream
        message = pb.ProduceStreamRequest(
            request_id=request.id, acks=acks, leader_only=request.route.direct, timeout_ms=max(1, round(timeout * 1000))
        )
        if transactional_id is not None:
            message.transactional_id = transactional_id
        for batch in request.batches:
            message.batches.add(topic=batch.topic, partition=batch.partition)
        sealed, request.sealed = request.sealed, []
        request.sent_at, request.timeout = monotonic(), timeout
        self.unanswered[request.id] = request
        stream.send(message, sealed, functools.partial(_sent_is_done, request) if acks == pb.ACKS_NONE else None)

    def watch(self, now: float) -> None:
        """Gives up on requests that will not be answered, or not as soon as they would be elsewhere."""
        for request in list(self.unanswered.values()):
            age, link = now - request.sent_at, request.route.link
            if age < _OVERDUE:
                break
            if request.id not in self.unanswered:
                continue
            silence = Lost(link.address, "no answer", silent=True)
            if age > request.timeout + _GRACE:
                self._drop_stream(link, silence)
                continue
            self._cluster.refresh_soon()
            self._cluster.check(link)
            route = self._cluster.route(request.leader) if self._idempotent else None
            rerouted = route is not None and route.link is not link
            for batch in request.batches:
                if rerouted or self._cluster.leader(batch.topic, batch.partition)[0] not in (None, request.leader):
                    self._on_result(batch, request.id, silence)
        busy = {request.route.link for request in self.unanswered.values()}
        for link in [link for link in self._streams if link.retired and link not in busy]:
            self._streams.pop(link).close()

    def close(self) -> None:
        while self._streams:
            self._streams.popitem()[1].close()
        self.unanswered.clear()

    def _on_reply(self, reply: pb.ProduceStreamResponse, _: Sequence[Bytes] | None) -> None:
        request = self.unanswered.get(reply.request_id)
        if request is None:
            return
        link = request.route.link
        if len(reply.results) != len(request.batches):
            self._drop_stream(link, Lost(link.address, "its reply does not match the request"))
            return
        del self.unanswered[request.id]
        for batch, result in zip(request.batches, reply.results, strict=True):
            if result.HasField("error"):
                self._cluster.refresh_soon()
                self._cluster.check(link)
                self._on_result(batch, request.id, _fault(link, result))
            else:
                if result.HasField("append_time_ms") and not batch.done:
                    batch.append_time_ms = result.append_time_ms
                self._on_result(batch, request.id, result.base_offset)

    def _drop_stream(self, link: Link, fault: Fault) -> None:
        if (stream := self._streams.pop(link, None)) is not None:
            stream.close()
        # Whatever ended the stream says nothing of the requests that were already on it.
        lost = fault if isinstance(fault, Lost) else Lost(link.address, fault.message)
        self._cluster.report(link, lost)
        for request in [request for request in self.unanswered.values() if request.route.link is link]:
            del self.unanswered[request.id]
            for batch in request.batches:
                self._on_result(batch, request.id, lost)


def _fault(link: Link, result: pb.BatchResult) -> Fault:
    fault = Fault.from_proto(result.error)
    if result.error.outcome_unknown and not fault.code.outcome_unknown:
        fault = Fault(Code.OUTCOME_UNKNOWN, fault.message)
    return Fault(fault.code, f"{link.address}: {fault}") if fault.code.retriable else fault


def _sent_is_done(request: Request) -> None:
    for batch in request.batches:
        batch.resolve(None, None)
