"""Requests and their replies on `ProduceStream` or `FetchStream`, with one stream for each way to a leader."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Generic, TypeVar

from skidway.client._connection.cluster import Cluster, Route
from skidway.client._connection.link import Lost
from skidway.client._connection.record_stream import RecordStream
from skidway.v1 import broker_pb2 as pb
from skidway.wire.batch import Bytes
from skidway.wire.errors import Fault

Request = TypeVar("Request", pb.ProduceStreamRequest, pb.FetchStreamRequest)
Reply = TypeVar("Reply", pb.ProduceStreamResponse, pb.FetchStreamResponse)

Answer = tuple[Reply, Sequence[Bytes] | None] | Fault
"""The reply, with its batches if they came beside it; or why none came."""


class LeaderStreams(Generic[Request, Reply]):
    def __init__(self, cluster: Cluster, request: type[Request], reply: type[Reply]) -> None:
        self._cluster = cluster
        self._request: type[Request] = request
        self._reply: type[Reply] = reply
        self._streams: dict[tuple[int, Route], RecordStream[Reply]] = {}
        self._waiting: dict[tuple[int, Route], dict[int, asyncio.Future[Answer[Reply]]]] = {}
        self._ids = itertools.count(1)

    def ask(
        self, leader: int, route: Route, request: Request, seconds: float, batches: Sequence[Sequence[Bytes]] = ()
    ) -> asyncio.Future[Answer[Reply]]:
        """Sends at once, so requests keep their order. A stream that stays silent for `seconds` is given up."""
        key, loop = (leader, route), asyncio.get_running_loop()
        if key not in self._streams:
            self._drop_retired()
            on_reply, on_end = partial(self._on_reply, key), partial(self._on_end, key)
            self._streams[key] = RecordStream(route.link, self._request, self._reply, on_reply, on_end)
            self._waiting[key] = {}
        request.request_id, request.leader_only = next(self._ids), route.direct
        answer = self._waiting[key][request.request_id] = loop.create_future()
        timer = loop.call_later(seconds, self._on_end, key, Lost(route.link.address, "no answer", silent=True))
        answer.add_done_callback(lambda _: timer.cancel())
        self._streams[key].send(request, batches)
        return answer

    def unanswered(self, leader: int, route: Route) -> int:
        return len(self._waiting.get((leader, route), ()))

    def close(self) -> None:
        for key in list(self._streams):
            for answer in self._drop(key):
                answer.cancel()

    def _on_reply(self, key: tuple[int, Route], reply: Reply, beside: Sequence[Bytes] | None) -> None:
        answer = self._waiting.get(key, {}).pop(reply.request_id, None)
        if answer is not None and not answer.done():
            answer.set_result((reply, beside))

    def _on_end(self, key: tuple[int, Route], fault: Fault) -> None:
        if key in self._streams:
            self._cluster.report(key[1].link, fault)
            for answer in self._drop(key):
                answer.set_result(fault)

    def _drop_retired(self) -> None:
        for key in [key for key, waiting in self._waiting.items() if key[1].link.retired and not waiting]:
            self._drop(key)

    def _drop(self, key: tuple[int, Route]) -> list[asyncio.Future[Answer[Reply]]]:
        self._streams.pop(key).close()
        return [answer for answer in self._waiting.pop(key).values() if not answer.done()]
