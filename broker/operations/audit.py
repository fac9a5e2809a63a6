"""The audit log: who changed what, and who was refused what. Its lines are part of the broker's log.

What a caller wrote is only ever the value of a field, cut to a bounded length. Every change is logged. Anyone can
cause a refusal, so those are logged only a few at a time, and the rest are counted.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import structlog

from skidway.broker.security.caller import Caller
from skidway.wire.errors import Fault

LINES_PER_SECOND = 5
REPEATED_COMMIT_SECONDS = 60.0

_MAX_CHARACTERS = 500
_MAX_ITEMS = 1000
"""As many permissions as one request may grant, so that none of them goes unrecorded."""
_REMEMBERED_COMMITTERS = 10_000

log = structlog.get_logger()


class LogLimiter:
    """For warnings that clients can cause. In each second it lets a few through, and then says how many it dropped."""

    def __init__(self, now: Callable[[], float], summary: str) -> None:
        self._now = now
        self._summary = summary
        self._second_ends = float("-inf")
        self._logged: list[Hashable] = []
        self._dropped = 0

    def allows(self, key: Hashable) -> bool:
        """A key passes once a second, so that a client that retries in a loop leaves room for the lines of others."""
        now = self._now()
        if now >= self._second_ends:
            self._second_ends, self._logged = now + 1, []
        if len(self._logged) < LINES_PER_SECOND and key not in self._logged:
            self._logged.append(key)
            return True
        if not self._dropped:
            asyncio.get_running_loop().call_later(1, self._summarise)
        self._dropped += 1
        return False

    def _summarise(self) -> None:
        log.warning(self._summary, count=self._dropped)
        self._dropped = 0


class _Committed(Protocol):
    @property
    def topic(self) -> str: ...
    @property
    def partition(self) -> int: ...
    @property
    def offset(self) -> int: ...


def offset_text(topic: str, partition: int, offset: int) -> str:
    return f"{topic}:{partition}={offset}"


@dataclass(slots=True)
class Change:
    details: dict[str, object]
    is_real: bool
    """False for a dry run, and for an operation that found nothing to do."""


class AuditLog:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._refusals = LogLimiter(now, "refused more callers")
        self._committers: dict[tuple[str, str, str], float] = {}

    def refused(self, caller: Caller, fault: Fault) -> None:
        if self._refusals.allows((caller.name, caller.origin.host, fault.message)):
            log.warning("refused a caller", **_who(caller), code=fault.code.name, reason=_bounded(fault.message))

    @contextmanager
    def change(self, caller: Caller, operation: str, *, dry_run: bool = False, **details: object) -> Iterator[Change]:
        """Logs when the block ends, unless it ends with a fault which says that nothing was done."""
        change, outcome = Change(details, not dry_run), "unknown"
        try:
            yield change
            outcome = "done"
        except Fault as fault:
            change.is_real &= fault.outcome_unknown
            raise
        finally:
            if change.is_real:
                fields = {name: _bounded(value) for name, value in change.details.items() if value is not None}
                log.info("changed by a caller", operation=operation, outcome=outcome, **_who(caller), **fields)

    @contextmanager
    def outside_commit(self, caller: Caller, group: str, commits: Iterable[_Committed]) -> Iterator[Change]:
        """A commit by one who is not a member. Consumers that choose their own partitions make these all the time."""
        key, now = (caller.name, caller.origin.host, group[:_MAX_CHARACTERS]), self._now()
        offsets = (offset_text(each.topic, each.partition, each.offset) for each in commits)
        is_repeat = now < self._committers.get(key, now)
        with self.change(caller, "commit from outside", dry_run=is_repeat, group=group, offsets=offsets) as change:
            if not is_repeat:  # Noted before the outcome is known, or commits that keep timing out would all be logged.
                self._note_committer(key, now)
            try:
                yield change
            except Fault as fault:
                change.is_real &= fault.outcome_unknown
                raise
            finally:
                if not is_repeat and not change.is_real:  # No line is written, so the next commit must get one.
                    self._committers.pop(key, None)

    def _note_committer(self, key: tuple[str, str, str], now: float) -> None:
        self._committers.pop(key, None)
        self._committers[key] = now + REPEATED_COMMIT_SECONDS
        if len(self._committers) > _REMEMBERED_COMMITTERS:
            del self._committers[next(iter(self._committers))]


def _who(caller: Caller) -> dict[str, object]:
    return {
        "user": _bounded(caller.name) or None,
        "login": caller.method.name.lower(),
        "api": caller.origin.api,
        "client": caller.origin.host,
    }


def _bounded(value: object) -> object:
    if isinstance(value, str):
        return value if len(value) <= _MAX_CHARACTERS else value[:_MAX_CHARACTERS] + "..."
    if isinstance(value, Mapping):
        return {_bounded(key): _bounded(value[key]) for key in sorted(value)[:_MAX_ITEMS]}
    if isinstance(value, Iterable):
        items = [_bounded(item) for item in islice(value, _MAX_ITEMS + 1)]
        return items if len(items) <= _MAX_ITEMS else [*items[:_MAX_ITEMS], "..."]
    return value
