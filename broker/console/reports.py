"""The console's routes that are not one RPC: they are cheaper to ask for every few seconds, or simpler for a page."""

from __future__ import annotations

import base64
import json
import zlib
from datetime import UTC, datetime, timedelta, timezone
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message

from skidway.broker.console.http import Request
from skidway.broker.operations import Caller, Operations, Topic, is_internal, paced
from skidway.client.cli.errors import UsageError
from skidway.client.cli.units import parse_time
from skidway.v1 import broker_pb2, search_pb2
from skidway.wire.errors import Code, Fault

Report = dict[str, Any]

_CURSOR_BYTES = 4 * 1024 * 1024
_FAILURES_NAMED = 5
_DECODED_EXPANSION = 8  # A message of small records takes about this many times its encoded size.


def parse_request(request: Request, into: Message) -> Any:
    try:
        return json_format.Parse(request.query.get("request", "{}"), into)
    except (json_format.ParseError, TypeError) as error:
        raise Fault(Code.INVALID_ARGUMENT, f"the request is not a {into.DESCRIPTOR.name} as JSON: {error}") from None


def as_fields(reply: Message) -> Report:
    return json_format.MessageToDict(reply, always_print_fields_with_no_presence=True)


def as_json(fields: Report) -> bytes:
    """Not with `json.dumps`, whose encoder in C keeps the interpreter's lock until it has done the whole reply."""
    return "".join(json.JSONEncoder().iterencode(fields)).encode()


def decoded_bytes(reply: Message) -> int:
    return _DECODED_EXPANSION * reply.ByteSize()


def time_in(request: Request) -> Report:
    """As the command line reads it, in the zone that is `minutes` east of UTC."""
    try:
        zone = timezone(timedelta(minutes=int(request.query.get("minutes", "0"))))
        moment = parse_time(request.query.get("text", ""), datetime.now(UTC), zone)
    except (UsageError, ValueError, OverflowError) as error:
        raise Fault(Code.INVALID_ARGUMENT, str(error)) from None
    return {"ms": round(moment.timestamp() * 1000)}


class Reports:
    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._broker = operations.this_broker

    async def traffic(self, caller: Caller, request: Request, deadline: float) -> Report:
        return {"rates": self._operations.monitoring.throughput(caller)}

    async def topics(self, caller: Caller, request: Request, deadline: float) -> Report:
        """Only `version` if the metadata is still that of the request's. Permissions are part of it."""
        metadata = await self._operations.topics.metadata(caller, (), deadline)
        if request.query.get("version") == (version := f"{metadata.cluster_id}/{metadata.version}"):
            return {"version": version}
        topics = (await self._operations.topics.metadata(caller, None, deadline)).topics.values()
        return {"version": version, "topics": [_row(t) async for t in paced(topics) if isinstance(t, Topic)]}

    async def mirrors(self, caller: Caller, request: Request, deadline: float) -> Report:
        topics = (await self._operations.topics.metadata(caller, None, deadline)).topics.values()
        mirrored = [topic for topic in topics if isinstance(topic, Topic) and topic.is_mirrored]
        asked = broker_pb2.ListOffsetsRequest()
        async for topic in paced(mirrored):
            asked.queries.extend(broker_pb2.OffsetQuery(topic=topic.name, partition=p.index) for p in topic.partitions)
        results = iter(
            (await self._operations.records.list_offsets(caller, asked, deadline)).results if mirrored else ()
        )
        return {"mirrors": [_mirror(t, [next(results) for _ in t.partitions]) async for t in paced(mirrored)]}

    async def search(self, caller: Caller, request: Request, deadline: float) -> Report:
        """One step. The body is the last step's `cursor`. With `newer`, it searches what has come since."""
        asked: search_pb2.SearchRequest = parse_request(request, search_pb2.SearchRequest())
        asked.skip_failed = True
        if request.body:
            last = _from_cursor(request.body)
            asked.topic_id = last.topic_id
            async for state in paced(last.ranges):
                if "newer" not in request.query:
                    asked.ranges.append(state)
                elif state.HasField("first_offset") or state.HasField("start_offset"):
                    start = state.first_offset if state.HasField("first_offset") else state.start_offset
                    asked.ranges.add(partition=state.partition, start_offset=start)
        reply = await self._operations.records.search(caller, asked, deadline)
        failed = [f"Partition {state.partition}: {state.error.message}" for state in reply.ranges if state.error.code]
        place = search_pb2.SearchRequest(topic_id=reply.topic_id, ranges=reply.ranges)
        reply.ClearField("ranges")
        with self._broker.memory.replies.reserve(decoded_bytes(reply)):
            fields: Report = await self._broker.compute(lambda: as_fields(reply) | {"cursor": _cursor(place)})
        return fields | {"failedPartitions": len(failed), "failures": failed[:_FAILURES_NAMED]}


def _row(topic: Topic) -> Report:
    partitions = topic.partitions
    return {
        "name": topic.name,
        "internal": is_internal(topic.name),
        "partitions": len(partitions),
        "replicas": len(partitions[0].replicas),
        "leaderless": sum(partition.leader is None for partition in partitions),
        "behind": sum(partition.is_under_replicated for partition in partitions),
        "mirrored": topic.is_mirrored,
    }


def _mirror(topic: Topic, offsets: list[broker_pb2.PartitionOffsets]) -> Report:
    """The lag and the silence are None unless every partition's is known."""
    known = all(each.mirror.HasField("source_end_offset") and not each.HasField("error") for each in offsets)
    heard = all(each.mirror.HasField("silent_ms") for each in offsets)
    return {
        "name": topic.name,
        "source": topic.mirror and topic.mirror.source,
        "lag": sum(max(0, each.mirror.source_end_offset - each.high_watermark) for each in offsets) if known else None,
        "silentSeconds": max(each.mirror.silent_ms for each in offsets) / 1000 if heard else None,
    }


def _cursor(place: search_pb2.SearchRequest) -> str:
    return base64.urlsafe_b64encode(zlib.compress(place.SerializeToString())).decode()


def _from_cursor(cursor: bytes) -> search_pb2.SearchRequest:
    try:
        unpacking = zlib.decompressobj()
        data = unpacking.decompress(base64.urlsafe_b64decode(cursor), _CURSOR_BYTES)
        if unpacking.eof:
            return search_pb2.SearchRequest.FromString(data)
    except (ValueError, zlib.error, DecodeError):
        pass
    raise Fault(Code.INVALID_ARGUMENT, "the place in this link is damaged or cut short: search again")
