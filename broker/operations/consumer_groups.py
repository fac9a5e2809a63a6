"""Groups as Kafka's consumer protocol (KIP-848) sees them. Commits and listings are those of `classic_groups.py`.

A member must be allowed to read the topics that it names. Its regular expression stands only for topics that it may
read, which is worked out at every heartbeat, so the assignment follows both the topics and the permissions.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from skidway.broker.node.node import Node
from skidway.broker.node.pacing import paced
from skidway.broker.operations.authorizer import Authorizer
from skidway.broker.operations.classic_groups import ClassicGroupOperations
from skidway.broker.operations.topic_patterns import TopicPatterns
from skidway.broker.security.caller import Caller
from skidway.broker.storage.disk import Offload
from skidway.coordinator.groups import kafka_members
from skidway.coordinator.groups.classic_model import MemberIdentity
from skidway.coordinator.groups.kafka_members import KafkaAssignment, KafkaGroupView, KafkaHeartbeat, KafkaMemberView
from skidway.coordinator.metadata.access import Action, Resource


class ConsumerGroupOperations:
    def __init__(self, node: Node, authorizer: Authorizer, classic: ClassicGroupOperations, compute: Offload) -> None:
        self._node = node
        self._authorizer = authorizer
        self._admit, self._when_loaded = classic.admit, classic.when_loaded
        self._patterns = TopicPatterns(compute)

    async def heartbeat(self, caller: Caller, beat: KafkaHeartbeat, deadline: float) -> KafkaAssignment:
        await self._admit(caller, Action.READ, beat.group, deadline)
        kafka_members.check(beat)
        calls, matched = self._node.groups.consumers, []
        if beat.epoch >= kafka_members.JOIN:
            await self._authorizer.check_topics(caller, Action.READ, beat.names or ())
            names, pattern = await self._when_loaded(partial(calls.subscription, beat, deadline))
            if beat.names is None:
                await self._authorizer.check_topics(caller, Action.READ, names)
            if pattern:
                may_read = partial(self._authorizer.allows, caller, Action.READ, Resource.TOPIC)
                found = await self._patterns.match(pattern, self._node.image.topics)
                matched = [topic async for topic in paced(found) if may_read(topic)]
        return await self._when_loaded(partial(calls.heartbeat, beat, matched, deadline))

    async def check_member(self, caller: Caller, member: MemberIdentity, deadline: float) -> None:
        """For one that names itself when it asks for commits."""
        await self._admit(caller, Action.DESCRIBE, member.group, deadline)
        await self._when_loaded(partial(self._node.groups.consumers.check_member, member, deadline))

    async def describe(self, caller: Caller, group: str, deadline: float) -> KafkaGroupView:
        await self._admit(caller, Action.DESCRIBE, group, deadline)
        view = await self._when_loaded(partial(self._node.groups.consumers.describe, group, deadline))
        if self._authorizer.allows(caller, Action.DESCRIBE, Resource.CLUSTER):
            return view
        return view._replace(members=tuple([await self._only_visible(caller, m) async for m in paced(view.members)]))

    async def _only_visible(self, caller: Caller, member: KafkaMemberView) -> KafkaMemberView:
        """A regular expression that matches a hidden topic is left out too, as it may spell the name."""
        seen = {topic async for topic in paced(member.topics) if self._authorizer.sees_topic(caller, topic)}
        names = tuple(name for name in member.profile.names if name in seen)
        pattern = member.profile.pattern if len(seen) == len(member.topics) else ""
        return member._replace(
            profile=replace(member.profile, names=names, pattern=pattern),
            topics=tuple(sorted(seen)),
            assigned=[held for held in member.assigned if held[0] in seen],
            target=[held for held in member.target if held[0] in seen],
        )
