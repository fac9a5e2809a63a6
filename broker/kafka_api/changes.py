"""What the requests that change topics and settings share. Any broker serves them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import TypeVar

from skidway.broker.kafka_api.errors import Error, Refusal, error_of, message_of
from skidway.broker.kafka_api.session import DEFAULT_TIMEOUT, Session
from skidway.broker.operations import attempt_each, paced
from skidway.wire.errors import Code, Fault

_Item = TypeVar("_Item")


async def change_each(
    items: Sequence[_Item], name_of: Callable[[_Item], Hashable], change: Callable[[_Item], Awaitable[object]]
) -> list[tuple[_Item, Error, str | None]]:
    """Each distinct item with its error and that error's message. One that is named twice is left alone."""
    times = Counter(map(name_of, items))
    distinct = list({name_of(item): item for item in items}.values())

    async def change_once(item: _Item) -> None:
        if times[name_of(item)] > 1:
            raise Refusal(Error.INVALID_REQUEST, "the request names it twice: name it once")
        await change(item)

    results = zip(distinct, await attempt_each(distinct, change_once), strict=True)
    return [(item, admin_error(fault), message_of(fault)) async for item, fault in paced(results)]


def admin_error(fault: Fault | None) -> Error:
    return Error.REQUEST_TIMED_OUT if fault is not None and fault.code is Code.UNAVAILABLE else error_of(fault)


def admin_deadline(session: Session, timeout_ms: int) -> float:
    """Some clients send 0 for "do not wait". Waiting anyway tells them the outcome."""
    return session.deadline(timeout_ms / 1000 if timeout_ms > 0 else DEFAULT_TIMEOUT)
