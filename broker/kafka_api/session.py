"""What a handler is given and what it may return."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from skidway.broker.kafka_api.advertised import Advertised
from skidway.broker.kafka_api.codec import Struct
from skidway.broker.node.node import Node
from skidway.broker.node.partitions import Patience
from skidway.broker.node.writes import Write
from skidway.wire.errors import Fault

DEFAULT_TIMEOUT = 10.0
"""For a request that names none. Less than any client waits, so that it hears why."""
MAX_TIMEOUT = 300.0

_AT_ONCE = 16
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(slots=True)
class Session:
    """All that is known of one connection's client."""

    node: Node
    advertised: Advertised
    host: str
    software: str = ""
    """The client library's name, if it gave one."""
    gone: bool = False
    """It will send no more, so no fetch should wait for it."""
    patience: Patience | None = None
    """That of the fetch that is waiting."""

    @property
    def is_librdkafka(self) -> bool:
        """It retries in silence what other clients report, so it is refused in other ways."""
        return self.software.startswith(("librdkafka", "confluent-kafka"))

    def deadline(self, seconds: float = DEFAULT_TIMEOUT) -> float:
        return self.node.env.now() + min(seconds, MAX_TIMEOUT)

    def leave(self) -> None:
        self.gone = True
        if self.patience is not None:
            self.patience.give_up()


class Later(NamedTuple):
    """A reply that can be made once these writes are settled. Further produce requests are appended meanwhile."""

    writes: Sequence[Write]
    deadline: float
    reply: Callable[[], Struct]


async def attempt_each(items: Sequence[_Item], work: Callable[[_Item], Awaitable[_Result]]) -> list[_Result | Fault]:
    """The result or the fault of each item, in order, with a few in progress at a time."""

    async def attempt(item: _Item) -> _Result | Fault:
        try:
            return await work(item)
        except Fault as fault:
            return fault

    results: list[_Result | Fault] = []
    for first in range(0, len(items), _AT_ONCE):
        results += await asyncio.gather(*map(attempt, items[first : first + _AT_ONCE]))
    return results
