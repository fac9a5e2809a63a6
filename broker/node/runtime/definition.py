"""All that the runtime knows of one kind of state machine."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from skidway.coordinator.state_machine import StateMachine, StateRecord

if TYPE_CHECKING:
    from skidway.broker.node.runtime.active_shard import ActiveShard

Machine = TypeVar("Machine", bound=StateMachine)


@dataclass(frozen=True)
class MachineDefinition(Generic[Machine]):
    topic: str
    noun: str
    """What a key names, for messages."""
    probe: StateRecord
    """A record that holds no state. Once it is replicated, this node is known to have been the leader."""
    create: Callable[[], Machine]
    start: Callable[[Machine, int], None]
    """Called once the log is replayed, with the log's end offset."""
    background: Callable[[ActiveShard[Machine]], Coroutine[Any, Any, None]] | None = None
    """Work that runs beside each shard in service. It must return once the shard has failed."""
