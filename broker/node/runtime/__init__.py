"""Runs a state machine that is kept in a compacted topic: one shard for each partition, on that partition's leader.

`coordinator.state_machine` is the contract. From the outside in:

- `CoordinatorRuntime` follows the metadata, and finds the shard of a key.
- `ShardLoader` loads the shard of one partition for one leader epoch, and loads it again after a failure.
- `ActiveShard` feeds it events, stores what it decides, and holds replies until that is replicated.
- `StateLog` reads and writes the partition.
"""

from skidway.broker.node.runtime.active_shard import ActiveShard
from skidway.broker.node.runtime.coordinator_runtime import CoordinatorRuntime
from skidway.broker.node.runtime.definition import MachineDefinition

__all__ = ["ActiveShard", "CoordinatorRuntime", "MachineDefinition"]
