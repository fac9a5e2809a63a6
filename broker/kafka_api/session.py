"""What a handler is given and what it may return."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from skidway.broker.kafka_api.advertised import Advertised
from skidway.broker.kafka_api.codec import Struct
from skidway.broker.kafka_api.errors import Error, Refusal
from skidway.broker.node.node import Node
from skidway.broker.node.partitions import Patience
from skidway.broker.node.writes import Write
from skidway.broker.security.guard import ANONYMOUS, Caller, Guard
from skidway.broker.security.sasl import Exchange
from skidway.coordinator.metadata.access import Action, Resource
from skidway.wire.errors import Fault

DEFAULT_TIMEOUT = 10.0
"""For a request that names none. Less than any client waits, so that it hears why."""
MAX_TIMEOUT = 300.0

_AT_ONCE = 16
_DENIED = {
    Resource.TOPIC: Error.TOPIC_AUTHORIZATION_FAILED,
    Resource.GROUP: Error.GROUP_AUTHORIZATION_FAILED,
    Resource.CLUSTER: Error.CLUSTER_AUTHORIZATION_FAILED,
}
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(slots=True)
class Session:
    """All that is known of one connection's client."""

    node: Node
    advertised: Advertised
    host: str
    guard: Guard
    certificate_name: str | None = None
    """The common name of the certificate that the client showed, if any."""
    exchange: Exchange | None = None
    caller: Caller = ANONYMOUS
    farewell: str = ""
    """Why the connection ends once the reply in hand is sent."""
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

    @property
    def is_stranger(self) -> bool:
        """It must log in, and has shown nothing yet."""
        return self.guard.required and self.caller is ANONYMOUS and self.certificate_name is None

    def may(self, action: Action, resource: Resource, name: str | None = "") -> bool:
        return self.guard.allows(self.caller, action, resource, name)

    def denial(self, action: Action, resource: Resource, name: str | None = "") -> Refusal | None:
        if self.guard.allows(self.caller, action, resource, name):
            return None
        return Refusal(_DENIED[resource], self.guard.denial(self.caller, action, resource, name).message)

    def require(self, action: Action, resource: Resource, name: str | None = "") -> None:
        if (denial := self.denial(action, resource, name)) is not None:
            raise denial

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
