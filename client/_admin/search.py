"""A search of a topic, taken one step at a time. The broker keeps nothing between steps, so any broker may take one."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, Concatenate

from google.protobuf.message import Message

from skidway.client import _checks as check
from skidway.client._connection.facade import Core, Facade, P, finish
from skidway.client._connection.link import Reply
from skidway.client._errors import InvalidArgumentError
from skidway.v1 import search_pb2 as pb
from skidway.wire.records import Record

Text = str | bytes

_RECORDS_PER_STEP = 10_000


class SearchCore:
    """The method of Admin that searches."""

    async def _call(self, request: Message, reply: type[Reply], *, writes: bool = False) -> Reply:
        raise NotImplementedError

    def search(
        self,
        topic: str,
        *,
        key: Text | None = None,
        contains: Text | None = None,
        ignore_case: bool = False,
        headers: Mapping[str, Text | None] | Iterable[tuple[str, Text | None]] = (),
        partitions: Iterable[int] | None = None,
        start: check.Place = "earliest",
        until: check.Place = "latest",
        last: int | None = None,
    ) -> RecordSearch:
        """Iterates over the committed records that meet every condition, one partition after another.

        The brokers do the searching, and only while the iteration goes on. It ends with the records that exist now.

        Args:
            topic: The topic.
            key: The record's key is exactly this.
            contains: Its value contains this.
            ignore_case: Compare `contains` without regard to case.
            headers: It has these headers. A value of None stands for any value.
            partitions: Search only these.
            start: Where to start in each partition: "earliest", an offset or a time.
            until: Where to stop in each partition, which is left out: "latest", an offset or a time.
            last: Give only the last so many matches of each partition.
        """
        request = pb.SearchRequest(
            topic=check.text("A topic's name", topic),
            key=_bytes("key", key),
            contains=_bytes("contains", contains) or b"",
            ignore_case=bool(ignore_case),
            start=_bound(check.place("start", start)),
            until=_bound(check.place("until", until)),
            max_records=_RECORDS_PER_STEP,
        )
        for pair in headers.items() if isinstance(headers, Mapping) else headers:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise InvalidArgumentError(f'headers must be a mapping such as {{"source": "web"}}, not {headers!r}.')
            request.headers.add(name=check.text("A header's name", pair[0]), value=_bytes("A header's value", pair[1]))
        if partitions is not None:
            request.partitions.extend(check.integer("A partition", partition) for partition in partitions)
            if not request.partitions:
                raise InvalidArgumentError("partitions is empty. Name some, or leave it out to search them all.")
        return RecordSearch(lambda request: self._call(request, pb.SearchResponse), request, last)


def iterating(
    method: Callable[Concatenate[Core, P], RecordSearch],
) -> Callable[Concatenate[Facade[Core], P], Iterator[Record]]:
    @functools.wraps(method)
    def call(self: Facade[Core], /, *args: P.args, **kwargs: P.kwargs) -> Iterator[Record]:
        return iter(method(self._core, *args, **kwargs))

    return call


def iterating_async(
    method: Callable[Concatenate[Core, P], RecordSearch],
) -> Callable[Concatenate[Facade[Core], P], AsyncIterator[Record]]:
    @functools.wraps(method)
    def call(self: Facade[Core], /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[Record]:
        return aiter(method(self._core, *args, **kwargs))

    return call


class RecordSearch:
    """With `last`, it first goes backward to find where each partition's last matches begin, and then forward."""

    def __init__(
        self,
        call: Callable[[pb.SearchRequest], Coroutine[Any, Any, pb.SearchResponse]],
        request: pb.SearchRequest,
        last: int | None,
    ) -> None:
        self.done = False
        self.searched_offsets = self.remaining_offsets = self.deleted_offsets = 0
        self._call = call
        self._request = request
        self._tail_starts: dict[int, int] = {}
        if last is not None and check.integer("last", last, 0, check.INT64_MAX):
            request.backward, request.max_per_partition, request.preview_bytes = True, last, 1
        elif last is not None:
            request.start.offset = check.INT64_MAX

    def __iter__(self) -> Iterator[Record]:
        while not self.done:
            yield from finish(self.step())

    async def __aiter__(self) -> AsyncIterator[Record]:
        while not self.done:
            for record in await self.step():
                yield record

    async def step(self) -> list[Record]:
        """The next records, in order within each partition. There may be none although the search is not done."""
        request = self._request
        reply = await self._call(request)
        self.searched_offsets += reply.searched_offsets
        self.remaining_offsets = reply.remaining_offsets
        request.topic_id = reply.topic_id
        del request.ranges[:]
        request.ranges.extend(reply.ranges)
        if request.start.offset == check.INT64_MAX:  # The end as it was, and not as it will be at each later step.
            request.ClearField("start")
        if request.backward:
            self._tail_starts.update((found.partition, found.record.offset) for found in reply.records)
            if reply.done:
                self._turn_round()
            return []
        self.done = reply.done
        self.deleted_offsets += reply.deleted_offsets
        return [_record(request.topic, found) for found in reply.records]

    def extend(self) -> None:
        """Makes a search that is done go on with the records that have been written since."""
        self.done = False
        for state in self._request.ranges:
            state.ClearField("end_offset")

    def _turn_round(self) -> None:
        request = self._request
        request.backward, request.max_per_partition, request.preview_bytes = False, 0, 0
        for state in request.ranges:
            state.end_offset = state.first_offset
            state.start_offset = self._tail_starts.get(state.partition, state.end_offset)


def _bound(place: check.Place) -> pb.SearchBound:
    if isinstance(place, datetime):
        return pb.SearchBound(timestamp_ms=check.timestamp_ms(place))
    return pb.SearchBound(offset=place if isinstance(place, int) else 0 if place == "earliest" else check.INT64_MAX)


def _bytes(name: str, value: object) -> bytes | None:
    if value is None or isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        raise InvalidArgumentError(f"{name} must be bytes or a string, not {type(value).__name__}.")
    return check.text(name, value).encode() if value else b""


def _record(topic: str, found: pb.FoundRecord) -> Record:
    record = found.record
    headers = tuple([(h.name, h.value if h.HasField("value") else None) for h in record.headers])
    key, value = record.key if record.HasField("key") else None, record.value if record.HasField("value") else None
    return Record(topic, found.partition, record.offset, record.timestamp_ms, key, value, headers)
