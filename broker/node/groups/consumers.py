"""The operations of Kafka's consumer protocol (KIP-848). Its commits go the way of the classic protocol's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from skidway.broker.node.runtime import CoordinatorRuntime
from skidway.coordinator.groups import Shard
from skidway.coordinator.groups.classic_model import MemberIdentity, Rejected, RejectionReason
from skidway.coordinator.groups.kafka_members import JOIN, KafkaAssignment, KafkaGroupView, KafkaHeartbeat
from skidway.wire.errors import Fault

if TYPE_CHECKING:
    from skidway.broker.node.node import Node


class ConsumerCalls:
    def __init__(self, node: Node, runtime: CoordinatorRuntime[Shard]) -> None:
        self._node = node
        self._runtime = runtime

    async def subscription(self, beat: KafkaHeartbeat, deadline: float) -> tuple[tuple[str, ...], str]:
        """The member's topic names and regular expression, which a heartbeat leaves out if they are as before."""
        return await self._runtime.shard_of(beat.group).decide(lambda shard: shard.subscription(beat), deadline)

    async def heartbeat(self, beat: KafkaHeartbeat, matched: Sequence[str], deadline: float) -> KafkaAssignment:
        if beat.epoch == JOIN:
            try:
                self._node.admin.require_level(2, "group.protocol=consumer")
            except Fault as fault:
                if fault.code.retriable:
                    raise
                raise Rejected(RejectionReason.NOT_UPGRADED, fault.message) from None
        return await self._runtime.shard_of(beat.group).ask(
            lambda shard: shard.heartbeat_kafka(beat, matched, self._node.env.now()), deadline
        )

    async def check_member(self, member: MemberIdentity, deadline: float) -> None:
        await self._runtime.shard_of(member.group).decide(lambda shard: shard.check_kafka_member(member), deadline)

    async def describe(self, group: str, deadline: float) -> KafkaGroupView:
        return await self._runtime.shard_of(group).ask(lambda shard: shard.describe_kafka(group), deadline)
