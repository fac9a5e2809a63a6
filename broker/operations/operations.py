"""The operations of one node, by subject."""

from __future__ import annotations

from skidway.broker.gateway import Gateway
from skidway.broker.node.node import Node
from skidway.broker.operations.audit import AuditLog
from skidway.broker.operations.authorizer import Authorizer
from skidway.broker.operations.classic_groups import ClassicGroupOperations
from skidway.broker.operations.cluster import ClusterOperations
from skidway.broker.operations.consumer_groups import ConsumerGroupOperations
from skidway.broker.operations.groups import GroupOperations
from skidway.broker.operations.kafka_transactions import KafkaTransactionOperations
from skidway.broker.operations.logins import Logins
from skidway.broker.operations.lookups import Lookups
from skidway.broker.operations.mirrors import MirrorOperations
from skidway.broker.operations.monitoring import MonitoringOperations
from skidway.broker.operations.nodes import NodeOperations
from skidway.broker.operations.placement import PlacementOperations
from skidway.broker.operations.queues import QueueOperations
from skidway.broker.operations.records import RecordOperations
from skidway.broker.operations.share_groups import ShareGroupOperations
from skidway.broker.operations.this_broker import ThisBroker
from skidway.broker.operations.topics import TopicOperations
from skidway.broker.operations.transactions import TransactionOperations
from skidway.broker.operations.users import UserOperations
from skidway.broker.security.guard import Guard


class Operations:
    def __init__(self, node: Node, gateway: Gateway, guard: Guard) -> None:
        audit = AuditLog(node.env.now)
        authorizer = Authorizer(guard, audit)
        self.this_broker = ThisBroker(node, guard.tls)
        self.logins = Logins(guard, audit, authorizer)
        self.lookups = Lookups(node, authorizer)
        self.topics = TopicOperations(node, gateway, authorizer, audit)
        self.records = RecordOperations(node, gateway, authorizer, audit, self.topics)
        self.groups = GroupOperations(gateway, authorizer, audit, self.topics)
        self.classic_groups = ClassicGroupOperations(node, authorizer, audit, self.groups)
        self.consumer_groups = ConsumerGroupOperations(node, authorizer, self.classic_groups, self.this_broker.compute)
        self.transactions = TransactionOperations(gateway, authorizer, audit)
        self.kafka_transactions = KafkaTransactionOperations(node, authorizer, audit, self.classic_groups)
        self.queues = QueueOperations(node, gateway, authorizer, audit)
        self.share_groups = ShareGroupOperations(node, authorizer, self.queues)
        self.mirrors = MirrorOperations(node, gateway, authorizer, audit)
        self.cluster = ClusterOperations(node, gateway, authorizer, audit)
        self.placement = PlacementOperations(node, authorizer, audit)
        self.users = UserOperations(node, authorizer, audit, has_tls=guard.tls is not None)
        self.monitoring = MonitoringOperations(node, gateway, authorizer)
        self.nodes = NodeOperations(node, authorizer)
