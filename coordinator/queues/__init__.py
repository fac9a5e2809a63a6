"""Decisions on work queues. Pure: it takes events, stored batches and the time, and says what to read, store and send.

From the outside in:

- `shard` holds the queues of one partition of the state topic, and `records` says how they are stored.
- `queue` is one queue. `grants` leases its records, `verdicts` ends leases, and `dead_letters` writes off the dead.
- `partition` is a queue's cursor and `pages` in one partition. `reads` feeds it, and `key_order` blocks records in it.
- `backlog` is what a queue's partitions share, and `cache` keeps their records' bytes, as `chunks`.
- `views` describes a queue, and `progress` exports and restores one. `limits` and `budgets` bound it.
"""

from skidway.coordinator.queues.backlog import Moment, TopicInfo
from skidway.coordinator.queues.budgets import Budgets, Usage
from skidway.coordinator.queues.chunks import Chunk, split_batches
from skidway.coordinator.queues.dead_letters import Letters
from skidway.coordinator.queues.grants import Allowance, Demand, Grant
from skidway.coordinator.queues.queue import Orders, Place, Queue
from skidway.coordinator.queues.reads import MAX_READ_BYTES, Read, ReadEnd
from skidway.coordinator.queues.records import PROBE
from skidway.coordinator.queues.shard import QueueShard, unknown_queue

__all__ = [
    "MAX_READ_BYTES",
    "PROBE",
    "Allowance",
    "Budgets",
    "Chunk",
    "Demand",
    "Grant",
    "Letters",
    "Moment",
    "Orders",
    "Place",
    "Queue",
    "QueueShard",
    "Read",
    "ReadEnd",
    "TopicInfo",
    "Usage",
    "split_batches",
    "unknown_queue",
]
