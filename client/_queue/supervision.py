"""A running Worker's half on the I/O thread: it makes the queues, watches the feeds, and closes them."""

from __future__ import annotations

import asyncio
import time

from skidway.client._connection import io_thread
from skidway.client._connection.latch import Latch
from skidway.client._errors import InvalidArgumentError, UnknownQueueError, fresh
from skidway.client._queue.feed import Feed
from skidway.v1 import queue_pb2 as pb

# With `until_idle`, a record that is due within this many seconds is waited for.
_IDLE_HORIZON = 30.0


async def open_feed(feed: Feed, wanted: pb.CreateQueueRequest) -> None:
    """Looking first spares a worker the permissions that making a queue takes."""
    try:
        settings = (await feed.describe(settings_only=True)).queue.settings
    except UnknownQueueError:
        await feed.cluster.describe(wanted.settings.topics, feed.settings.timeout)
        settings = (await feed.cluster.call(wanted, pb.CreateQueueResponse, feed.settings.timeout)).settings
    _compare(wanted.name, wanted.settings, settings)


def _compare(name: str, wanted: pb.QueueSettings, actual: pb.QueueSettings) -> None:
    """The queue's own settings stand, since an operator may have changed them."""
    if missing := sorted(set(wanted.topics) - set(actual.topics)):
        raise InvalidArgumentError(
            f"Queue {name!r} exists, and does not read topic {missing[0]!r}. Add it with `skidway queue alter`, or "
            "name another queue."
        )
    if wanted.key_order and not actual.key_order:
        raise InvalidArgumentError(f"Queue {name!r} exists without key order, which cannot be changed. Name another.")
    for field, value in wanted.ListFields():
        if field.name != "topics" and value != (in_force := getattr(actual, field.name)):
            io_thread.warn(
                "the queue keeps its own setting; `skidway queue alter` changes that",
                queue=name,
                setting=field.name,
                in_force=in_force,
                in_the_handler=value,
            )


async def is_over(feeds: list[Feed], stopped: Latch, until_idle: bool) -> bool:
    """Takes a moment at most, so that the caller's thread can run signal handlers. Raises if a feed has failed."""
    await stopped.wait_async(0.05 if until_idle else 0.2)
    for feed in feeds:
        if feed.refusal is not None:
            raise fresh(feed.refusal)
    return stopped.is_set or (until_idle and await _are_idle(feeds))


async def _are_idle(feeds: list[Feed]) -> bool:
    """One handler may send to another's queue, so none may have had a task while the queues were being asked."""
    received = [feed.received for feed in feeds]
    for feed in feeds:
        if any(each.held for each in feeds) or not _is_idle((await feed.describe()).queue):
            return False
    return received == [feed.received for feed in feeds]


def _is_idle(queue: pb.QueueSummary) -> bool:
    counts = queue.counts
    if counts.leased or (counts.dying and not queue.dead_letter_trouble) or queue.HasField("error"):
        return False
    due_soon = queue.HasField("next_due_ms") and queue.next_due_ms < (time.time() + _IDLE_HORIZON) * 1000
    return queue.paused or (counts.ready <= counts.blocked and not due_soon)


async def all_set(latches: list[Latch]) -> bool:
    """Takes a moment at most, as `is_over` does."""
    if waiting := next((latch for latch in latches if not latch.is_set), None):
        await waiting.wait_async(0.2)
    return waiting is None


async def close_feeds(feeds: list[Feed], timeout: float) -> None:
    for outcome in await asyncio.gather(*(feed.close(timeout) for feed in feeds), return_exceptions=True):
        if outcome is not None:
            raise outcome
