"""Everything that a client or another node can ask of this one, written once for all front ends.

An operation takes a `Caller` first, checks its permission before it touches the node, and leaves a line in the audit
log if it changes something or is refused. A front end decodes a request, calls an operation and encodes the result. It
is given `Operations` and never the node, so it has no way round a check.

The values that operations take and return are exported here too, since a front end imports nothing from lower layers.
"""

from skidway.broker.gateway.forwarding.partitions import Batch
from skidway.broker.gateway.limits import MAX_WAIT, check_not_negative
from skidway.broker.gateway.messages import (
    acks_from,
    add_fetched,
    claim_from,
    encode_fetched,
    error_message,
    is_committed,
    position_from,
)
from skidway.broker.node.memory import SMALL_BYTES, MemoryBudget, Reservation
from skidway.broker.node.pacing import Pacer, paced, paced_map
from skidway.broker.node.partitions import MAX_FETCH_BYTES, FetchDeadline, Fetched, Position
from skidway.broker.node.transactions.claim import TransactionClaim
from skidway.broker.node.transactions.peers import FIND_OWNERS, STAGE_OFFSETS, VERIFY, WRITE_MARKERS
from skidway.broker.node.waiting import StreamTasks
from skidway.broker.node.writes import Acks, Write, settle
from skidway.broker.operations.audit import LogLimiter
from skidway.broker.operations.classic_groups import ClassicGroupOperations, InvalidGroupName
from skidway.broker.operations.cluster import TopicDefaults
from skidway.broker.operations.consumer_groups import ConsumerGroupOperations
from skidway.broker.operations.kafka_transactions import KafkaTransactionOperations
from skidway.broker.operations.logins import SASL_MECHANISMS, Logins, SaslLogin
from skidway.broker.operations.messages import broker_messages, describe_topic_in
from skidway.broker.operations.operations import Operations
from skidway.broker.operations.parts import attempt_each, check_count
from skidway.broker.operations.placement import LogDirectory, NothingToDo, TopicPartition
from skidway.broker.operations.records import EARLIEST, LATEST, MAX_TIMESTAMP, WrongLeaderEpoch
from skidway.broker.operations.this_broker import ThisBroker
from skidway.broker.peers.channels import MAX_MESSAGE_BYTES
from skidway.broker.replication.replicate_reply import ReplicateReply
from skidway.broker.security.caller import Caller, Origin
from skidway.broker.security.guard import Denied
from skidway.broker.storage.disk import Offload
from skidway.coordinator.controller.topics import MAX_PARTITIONS
from skidway.coordinator.groups import Offset
from skidway.coordinator.groups import Partition as GroupPartition
from skidway.coordinator.groups.classic_model import (
    CONSUMER_STATES,
    ClassicView,
    Join,
    MemberIdentity,
    Rejected,
    RejectionReason,
)
from skidway.coordinator.groups.kafka_members import KafkaHeartbeat, KafkaMemberView
from skidway.coordinator.metadata.access import Action, Permission, Resource, User, check_user_name, checked_permission
from skidway.coordinator.metadata.image import Broker, BrokerState, Partition, Topic
from skidway.coordinator.metadata.levels import FIRST_LEVEL, LATEST_LEVEL
from skidway.coordinator.metadata.scram import SaltedSecret
from skidway.coordinator.metadata.topic_config import is_internal
from skidway.coordinator.metadata.topic_settings import KAFKA_DEFAULTS, SETTINGS, check_setting_name, list_items
from skidway.coordinator.queues.limits import MAX_QUEUE_PARTITIONS, MAX_SETTLED, MAX_VERDICT_OFFSETS
from skidway.coordinator.transactions import OldConnection, Producer, Protocol, Transaction, TransactionState

__all__ = [
    "CONSUMER_STATES",
    "EARLIEST",
    "FIND_OWNERS",
    "FIRST_LEVEL",
    "KAFKA_DEFAULTS",
    "LATEST",
    "LATEST_LEVEL",
    "MAX_FETCH_BYTES",
    "MAX_MESSAGE_BYTES",
    "MAX_PARTITIONS",
    "MAX_QUEUE_PARTITIONS",
    "MAX_SETTLED",
    "MAX_TIMESTAMP",
    "MAX_VERDICT_OFFSETS",
    "MAX_WAIT",
    "SASL_MECHANISMS",
    "SETTINGS",
    "SMALL_BYTES",
    "STAGE_OFFSETS",
    "VERIFY",
    "WRITE_MARKERS",
    "Acks",
    "Action",
    "Batch",
    "Broker",
    "BrokerState",
    "Caller",
    "ClassicGroupOperations",
    "ClassicView",
    "ConsumerGroupOperations",
    "Denied",
    "FetchDeadline",
    "Fetched",
    "GroupPartition",
    "InvalidGroupName",
    "Join",
    "KafkaHeartbeat",
    "KafkaMemberView",
    "KafkaTransactionOperations",
    "LogDirectory",
    "LogLimiter",
    "Logins",
    "MemberIdentity",
    "MemoryBudget",
    "NothingToDo",
    "Offload",
    "Offset",
    "OldConnection",
    "Operations",
    "Origin",
    "Pacer",
    "Partition",
    "Permission",
    "Position",
    "Producer",
    "Protocol",
    "Rejected",
    "RejectionReason",
    "ReplicateReply",
    "Reservation",
    "Resource",
    "SaltedSecret",
    "SaslLogin",
    "StreamTasks",
    "ThisBroker",
    "Topic",
    "TopicDefaults",
    "TopicPartition",
    "Transaction",
    "TransactionClaim",
    "TransactionState",
    "User",
    "Write",
    "WrongLeaderEpoch",
    "acks_from",
    "add_fetched",
    "attempt_each",
    "broker_messages",
    "check_count",
    "check_not_negative",
    "check_setting_name",
    "check_user_name",
    "checked_permission",
    "claim_from",
    "describe_topic_in",
    "encode_fetched",
    "error_message",
    "is_committed",
    "is_internal",
    "list_items",
    "paced",
    "paced_map",
    "position_from",
    "settle",
]
