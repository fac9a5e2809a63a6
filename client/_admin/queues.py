"""The methods of Admin that concern work queues."""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from datetime import datetime
from typing import Literal

from skidway.client import _checks as check
from skidway.client._admin import queue_types as types
from skidway.client._admin.calls import Calls
from skidway.client._errors import InvalidArgumentError, UnknownQueueError
from skidway.v1 import group_pb2
from skidway.v1 import queue_pb2 as pb

_DAY = 86_400.0
_EDGES = {"earliest": group_pb2.EDGE_EARLIEST, "latest": group_pb2.EDGE_LATEST}


class QueueCalls(Calls):
    async def create_queue(
        self,
        name: str,
        topics: str | Iterable[str],
        *,
        key_order: bool = False,
        attempts: int = 5,
        lease: float = 30.0,
        backoff: float = 1.0,
        max_backoff: float | None = None,
        max_lease: float | None = None,
        dead_letters: str | None = None,
        start: Literal["earliest", "latest"] | datetime = "earliest",
        if_missing: bool = False,
    ) -> bool:
        """Creates a work queue over topics that exist. Times are in seconds.

        If the queue exists this raises QueueExistsError or, with `if_missing`, returns False.

        Args:
            name: The queue.
            topics: The topics whose records become its tasks.
            key_order: Hand out a record only when the earlier ones of its key are finished.
            attempts: How often a record is tried before it becomes a dead letter.
            lease: How long a worker has for a task, unless it extends the lease.
            backoff: The wait after the first attempt. It doubles with each further one.
            max_backoff: The longest such wait. By default 5 minutes, or `backoff` if that is more.
            max_lease: How long extensions can keep one lease alive. By default 12 hours, or `lease` if that is more.
            dead_letters: The topic for records that failed for good, made if need be. By default NAME.dead.
            start: Where to begin in each partition.
            if_missing: See above.
        """
        request = create_queue_request(
            *(
                name,
                topics,
                key_order,
                attempts,
                lease,
                backoff,
                max_backoff,
                max_lease,
                dead_letters,
                start,
                if_missing,
            )
        )
        return (await self._call(request, pb.CreateQueueResponse, writes=True)).created

    async def list_queues(self) -> list[types.QueueSummary]:
        """The queues, by name, with their counts."""
        reply = await self._call(pb.ListQueuesRequest(), pb.ListQueuesResponse)
        return [types.summary(queue) for queue in reply.queues]

    async def describe_queue(self, name: str) -> types.QueueDescription:
        """A queue's counts, where it stands in each partition, and what holds it up."""
        return types.description(await self._call(pb.DescribeQueueRequest(name=_name(name)), pb.DescribeQueueResponse))

    async def alter_queue(
        self,
        name: str,
        *,
        attempts: int | None = None,
        lease: float | None = None,
        backoff: float | None = None,
        max_backoff: float | None = None,
        max_lease: float | None = None,
        add_topics: str | Iterable[str] = (),
        remove_topics: str | Iterable[str] = (),
    ) -> None:
        """Changes settings for the leases and waits that begin from now on. An added topic is read from its start."""
        request = pb.AlterQueueRequest(
            name=_name(name),
            settings=_settings(attempts, lease, backoff, max_backoff, max_lease),
            add_topics=check.texts("A topic's name", add_topics),
            remove_topics=check.texts("A topic's name", remove_topics),
        )
        await self._call(request, pb.AlterQueueResponse, writes=True)

    async def pause_queue(self, name: str) -> None:
        """Stops handing out tasks. Those that are running can still be finished."""
        await self._call(pb.AlterQueueRequest(name=_name(name), paused=True), pb.AlterQueueResponse, writes=True)

    async def resume_queue(self, name: str) -> None:
        """Undoes `pause_queue`."""
        await self._call(pb.AlterQueueRequest(name=_name(name), paused=False), pb.AlterQueueResponse, writes=True)

    async def redrive_queue(self, name: str) -> int:
        """Gives the dead letters to this queue's workers again, and returns how many. No other reader sees them."""
        request = pb.RedriveQueueRequest(name=_name(name))
        return (await self._call(request, pb.RedriveQueueResponse, writes=True)).records

    async def delete_queue(self, name: str) -> None:
        """Deletes a queue and its progress. Its topics and its dead letters stay."""
        try:
            await self._call(pb.DeleteQueueRequest(name=_name(name)), pb.DeleteQueueResponse, writes=True)
        except UnknownQueueError as error:
            if not error.outcome_unknown:  # Otherwise an earlier try, whose reply was lost, deleted it.
                raise


def create_queue_request(
    name: str,
    topics: str | Iterable[str],
    key_order: bool | None,
    attempts: int | None,
    lease: float | None,
    backoff: float | None,
    max_backoff: float | None,
    max_lease: float | None,
    dead_letters: str | None,
    start: str | datetime,
    if_missing: bool,
) -> pb.CreateQueueRequest:
    """What is None is left to the broker's default."""
    settings = _settings(attempts, lease, backoff, max_backoff, max_lease)
    settings.topics.extend(check.texts("A topic's name", topics))
    if not settings.topics:
        raise InvalidArgumentError("A queue needs at least one topic.")
    if key_order is not None:
        settings.key_order = bool(key_order)
    if dead_letters is not None:
        settings.dead_letters = check.text("dead_letters", dead_letters)
    request = pb.CreateQueueRequest(
        name=_name(name), settings=settings, if_missing=bool(if_missing), request_id=uuid.uuid4().hex
    )
    if isinstance(start, datetime):
        request.start_timestamp_ms = check.timestamp_ms(start)
    elif isinstance(start, str) and start in _EDGES:
        request.start = _EDGES[start]
    else:
        raise InvalidArgumentError(f'start must be "earliest", "latest" or a datetime, not {start!r:.60}.')
    return request


def _name(name: str) -> str:
    return check.text("A queue's name", name)


def _settings(
    attempts: int | None, lease: float | None, backoff: float | None, max_backoff: float | None, max_lease: float | None
) -> pb.QueueSettings:
    def milliseconds(name: str, value: float | None, low: float, high: float) -> int | None:
        return None if value is None else round(check.seconds(name, value, low, high) * 1000)

    return pb.QueueSettings(
        attempts=None if attempts is None else check.integer("attempts", attempts, 1, 1000),
        lease_ms=milliseconds("lease", lease, 0.1, _DAY),
        backoff_ms=milliseconds("backoff", backoff, 0, _DAY),
        max_backoff_ms=milliseconds("max_backoff", max_backoff, 0, _DAY),
        max_lease_ms=milliseconds("max_lease", max_lease, 0.1, 7 * _DAY),
    )
