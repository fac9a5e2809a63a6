"""All that the runtime knows of one kind of state machine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from skidway.coordinator.state_machine import StateMachine, StateRecord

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
