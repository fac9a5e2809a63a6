"""Requests with many parts, of which each succeeds or fails alone, and whose reply has a result for each, in order."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, MutableSequence, Sequence
from typing import TypeVar

from skidway.broker.node.pacing import paced_map
from skidway.coordinator.controller.topics import MAX_PARTITIONS
from skidway.wire.errors import Code, Fault

_AT_ONCE = 16
_Part = TypeVar("_Part")
_Result = TypeVar("_Result")


def check_count(count: int, what: str) -> None:
    if count > MAX_PARTITIONS:
        raise Fault(Code.LIMIT_EXCEEDED, f"the request covers {count} {what}: ask for at most {MAX_PARTITIONS} at once")


def without(parts: Sequence[_Part], refusals: Mapping[int, Fault]) -> Sequence[_Part]:
    return [part for index, part in enumerate(parts) if index not in refusals] if refusals else parts


async def with_refusals(
    results: list[_Result], refusals: Mapping[int, Fault], failed: Callable[[Fault], _Result]
) -> list[_Result]:
    """Undoes `without`: the results of the parts that were carried out, with the refusals back in their places."""
    if not refusals:
        return results
    rest = iter(results)
    indexes = range(len(results) + len(refusals))
    return await paced_map(lambda index: failed(refusals[index]) if index in refusals else next(rest), indexes)


def keep_only(items: MutableSequence[_Part], is_wanted: Callable[[_Part], bool]) -> None:
    """In place, for a repeated field of a message."""
    kept = [item for item in items if is_wanted(item)]
    if len(kept) < len(items):
        del items[:]
        items.extend(kept)


async def attempt_each(parts: Sequence[_Part], work: Callable[[_Part], Awaitable[_Result]]) -> list[_Result | Fault]:
    """The result or the fault of each part, with a few in progress at a time."""

    async def attempt(part: _Part) -> _Result | Fault:
        try:
            return await work(part)
        except Fault as fault:
            return fault.with_traceback(None)  # Thousands may be kept, and a traceback keeps its frames.

    results: list[_Result | Fault] = []
    for first in range(0, len(parts), _AT_ONCE):
        results += await asyncio.gather(*map(attempt, parts[first : first + _AT_ONCE]))
    return results
