"""Changes to the metadata, as calls that return once the whole cluster has them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from skidway.broker.config import NodeConfig
from skidway.broker.node.environment import Environment
from skidway.broker.node.membership import Membership
from skidway.coordinator.controller import assignments as chosen
from skidway.coordinator.controller import plans, upgrades
from skidway.coordinator.metadata import internal_topics
from skidway.coordinator.metadata.image import Image, Partition, Topic
from skidway.coordinator.metadata.levels import FIRST_LEVEL, FIRST_SETTINGS, later_settings
from skidway.coordinator.metadata.topic_config import check_settings, check_topic_name, is_default
from skidway.coordinator.metadata.topic_settings import NEVER, check_setting_name
from skidway.internal.v1 import peer_pb2 as pb
from skidway.internal.v1.users_pb2 import ChangeUser
from skidway.v1.admin_pb2 import Election
from skidway.wire.errors import Code, Fault

_PRODUCER_ID_BLOCK = 1000
_JOIN_SECONDS = 3.0


class Admin:
    def __init__(self, config: NodeConfig, env: Environment, membership: Membership) -> None:
        self._config = config
        self._env = env
        self._membership = membership
        self._producer_ids: Iterator[int] = iter(())

    async def joined(self, deadline: float) -> None:
        """Give a node that has just started a moment to learn the metadata."""
        membership = self._membership
        if not await membership.changed.until(lambda: membership.epoch, min(deadline, self._env.now() + _JOIN_SECONDS)):
            reason = membership.obstacle()
            raise Fault(Code.UNAVAILABLE, f"node {self._config.node_id} has not joined its cluster: {reason}")

    def require_level(self, level: int, feature: str) -> None:
        """Refuse `feature` unless the cluster has the feature level, and name the brokers that it waits for."""
        membership = self._membership
        if membership.image.feature_level < level and not membership.is_current:
            raise Fault(Code.UNAVAILABLE, f"node {self._config.node_id} is not in touch with its cluster")
        upgrades.require_level(membership.image, membership.peers.sessions, level, feature, self._env.now())

    async def current_image(self, deadline: float) -> Image:
        """For an answer that would mislead if it came from old metadata."""
        await self.joined(deadline)
        if not self._membership.is_current:
            raise Fault(Code.UNAVAILABLE, f"node {self._config.node_id} is not in touch with its cluster")
        return self._membership.image

    async def find_topic(self, name: str, deadline: float) -> Topic:
        await self.joined(deadline)
        if name not in self._membership.image.topics:
            check_topic_name(name)
        return self._membership.topic(name)

    async def ensure_internal_topic(self, name: str, deadline: float) -> Topic:
        """Creates one of `INTERNAL_TOPICS` on first use, if the cluster's feature level allows it."""
        await self.joined(deadline)
        if name not in self._membership.image.topics:
            feature, level = internal_topics.INTERNAL_TOPICS[name]
            self.require_level(level, feature)
            create = pb.CreateTopic(
                name=name, partitions=internal_topics.PARTITIONS, settings=internal_topics.SETTINGS, if_missing=True
            )
            await self._ask(pb.Request(create_topic=create), f"creating the topic {name}", deadline)
        return self._membership.image.topic(name)

    async def create_topic(
        self,
        name: str,
        partitions: int,
        replicas: int | None,
        settings: Mapping[str, str],
        deadline: float,
        *,
        assignments: Sequence[Sequence[int]] = (),
        if_missing: bool = False,
        dry_run: bool = False,
        request_id: str = "",
    ) -> bool:
        """Returns whether the topic is new."""
        check_topic_name(name)
        create = pb.CreateTopic(
            name=name,
            partitions=partitions,
            replicas=replicas,
            settings=await self._storable(settings, deadline),
            assignments=await self._assignments(name, assignments, deadline),
            if_missing=if_missing,
            dry_run=dry_run,
        )
        created = await self._ask(pb.Request(id=request_id, create_topic=create), f"creating topic {name!r}", deadline)
        if created and not dry_run:
            await self._started(name, 0, deadline)
        await self._spread(deadline)
        return bool(created)

    async def alter_topic(
        self,
        name: str,
        settings: Mapping[str, str],
        reset: Sequence[str],
        partitions: int | None,
        deadline: float,
        *,
        replicas: int | None = None,
        assignments: Sequence[Sequence[int]] = (),
        dry_run: bool = False,
        request_id: str = "",
    ) -> None:
        if name not in internal_topics.INTERNAL_TOPICS:
            check_topic_name(name)
        elif partitions or replicas or assignments or not {*settings, *reset} <= internal_topics.ALTERABLE:
            allowed = " and ".join(sorted(internal_topics.ALTERABLE))
            raise Fault(
                Code.INVALID_TOPIC, f"{name!r} is reserved for Skidway's own use: only {allowed} can be changed"
            )
        for setting in reset:
            check_setting_name(setting)
        settings = await self._storable(settings, deadline)
        if self._membership.image.feature_level == FIRST_LEVEL:
            reset = [setting for setting in reset if setting in FIRST_SETTINGS]  # No topic has any other yet.
        before = self._membership.image.topics.get(name)
        alter = pb.AlterTopic(
            name=name,
            settings=settings,
            reset=sorted(set(reset)),
            partitions=partitions,
            replicas=replicas,
            assignments=await self._assignments(name, assignments, deadline, len(before.partitions) if before else 0),
            dry_run=dry_run,
        )
        await self._ask(pb.Request(id=request_id, alter_topic=alter), f"altering topic {name!r}", deadline)
        await self._started(name, len(before.partitions) if before else 0, deadline)
        await self._spread(deadline)

    async def delete_topic(self, name: str, deadline: float, *, topic_id: str = "", request_id: str = "") -> None:
        check_topic_name(name)
        request = pb.Request(id=request_id, delete_topic=pb.DeleteTopic(name=name, topic_id=topic_id))
        await self._ask(request, f"deleting topic {name!r}", deadline)
        await self._spread(deadline)

    async def mirror_topic(self, mirror: pb.MirrorTopic, deadline: float, *, request_id: str = "") -> int:
        """Returns the epoch of the mirror that asked."""
        name = mirror.name
        check_topic_name(name)
        await self.joined(deadline)
        self.require_level(2, "mirroring")
        before = self._membership.image.topics.get(name)
        epoch = await self._ask(pb.Request(id=request_id, mirror_topic=mirror), f"mirroring topic {name!r}", deadline)
        await self._started(name, len(before.partitions) if before else 0, deadline)
        await self._spread(deadline)
        return epoch

    async def promote_topic(self, name: str, deadline: float, *, request_id: str = "") -> bool:
        """Returns False if it had been promoted before."""
        check_topic_name(name)
        await self.joined(deadline)
        self.require_level(2, "mirroring")
        request = pb.Request(id=request_id, promote_topic=pb.PromoteTopic(name=name))
        promoted = await self._ask(request, f"promoting topic {name!r}", deadline)
        await self._spread(deadline)
        return bool(promoted)

    async def force_election(self, topic: str, partition: int, deadline: float, *, request_id: str = "") -> int:
        await self.find_topic(topic, deadline)
        request = pb.Request(id=request_id, force_election=pb.ForceElection(topic=topic, partition=partition))
        leader = await self._ask(request, f"the election for partition {partition} of {topic!r}", deadline)
        await self._spread(deadline)
        return leader

    async def force_elections(
        self, topic: str | None, deadline: float, *, dry_run: bool = False, request_id: str = ""
    ) -> list[Election]:
        """For one topic or, without one, for all. Returns the partitions that had no leader in this node's metadata."""
        membership, image = self._membership, await self.current_image(deadline)
        topics = [image.topics[name] for name in sorted(image.topics)] if topic is None else [image.topic(topic)]
        leaderless = [(each, p) for each in topics for p in each.partitions if p.leader is None]
        elected: Mapping[str, Topic] = {}
        if leaderless and not dry_run:
            request = pb.Request(id=request_id, force_elections=pb.ForceElections(topic=topic))
            await self._ask(request, "forcing the elections", deadline)
            elected = membership.image.topics_by_id
            await self._spread(deadline)
        return [
            Election(
                topic=each.name,
                partition=p.index,
                waited_for=[node for node in p.awaited if node not in image.live_epochs],
                candidates=[node for node in p.replicas if node in image.live_epochs],
                leader=elected[each.id].partitions[p.index].leader if each.id in elected else None,
            )
            for each, p in leaderless
        ]

    async def move(
        self, drain: int | None, throttle: int | None, deadline: float, *, dry_run: bool = False, request_id: str = ""
    ) -> list[tuple[Topic, Partition]]:
        """Drain a broker or, without one, rebalance. Returns the moves as planned on this node's metadata."""
        await self.joined(deadline)
        move = pb.Move(rebalance=True, throttle=throttle) if drain is None else pb.Move(drain=drain, throttle=throttle)
        planned = plans.carry_out(self._membership.image, move)
        if not dry_run:
            await self._ask(pb.Request(id=request_id, move=move), "starting the moves", deadline)
            await self._spread(deadline)
        return planned.moving()

    async def reassign(
        self,
        targets: Mapping[tuple[str, int], Sequence[int]],
        throttle: int | None,
        deadline: float,
        *,
        dry_run: bool = False,
        request_id: str = "",
    ) -> list[tuple[Topic, Partition]]:
        """By topic and partition; no replicas cancel a move. Returns the moves as planned on this node's metadata."""
        await self.joined(deadline)
        self.require_level(2, "choosing replicas")
        image, reassign = self._membership.image, pb.Reassign(throttle=throttle)
        for (name, index), nodes in targets.items():
            reassign.partitions.add(topic_id=image.topic(name).id, partition=index, replicas=nodes)
        planned = chosen.reassign(image, reassign)
        if not dry_run:
            await self._ask(pb.Request(id=request_id, reassign=reassign), "changing the replicas", deadline)
            await self._spread(deadline)
        return [(topic, p) for topic, p in planned.moving() if (topic.name, p.index) in targets]

    async def elect_leaders(self, partitions: Iterable[tuple[str, int]], deadline: float, *, unclean: bool) -> None:
        self.require_level(2, "electing the leaders of chosen partitions")
        image, elect = self._membership.image, pb.ElectLeaders(unclean=unclean)
        for name, index in partitions:
            elect.partitions.add(topic_id=image.topic(name).id, partition=index)
        await self._ask(pb.Request(elect_leaders=elect), "electing the leaders", deadline)
        await self._spread(deadline)

    async def set_standing_throttle(self, rate: int, deadline: float) -> None:
        self.require_level(2, "a standing throttle")
        await self._ask(pb.Request(set_throttle=pb.SetThrottle(rate=rate)), "setting the throttle", deadline)
        await self._spread(deadline)

    async def cancel_moves(self, deadline: float, *, request_id: str = "") -> int:
        request = pb.Request(id=request_id, move=pb.Move(cancel=True))
        cancelled = await self._ask(request, "cancelling the moves", deadline)
        await self._spread(deadline)
        return cancelled

    async def change_user(self, change: ChangeUser, deadline: float, *, request_id: str = "") -> None:
        await self._ask(pb.Request(id=request_id, change_user=change), f"changing user {change.name!r}", deadline)
        await self._spread(deadline)

    async def new_producer_id(self, deadline: float) -> int:
        while (producer_id := next(self._producer_ids, None)) is None:
            request = pb.Request(allocate_producer_ids=pb.AllocateProducerIds(count=_PRODUCER_ID_BLOCK))
            first = await self._ask(request, "allocating a producer id", deadline)
            self._producer_ids = iter(range(first, first + _PRODUCER_ID_BLOCK))
        return producer_id

    async def _storable(self, settings: Mapping[str, str], deadline: float) -> dict[str, str]:
        """During an upgrade, the controller may not know a setting. One that asks for its default can be left out."""
        checked = check_settings(settings, NEVER)
        await self.joined(deadline)
        if self._membership.image.feature_level > FIRST_LEVEL:
            return checked
        kept = {name: value for name, value in checked.items() if name in FIRST_SETTINGS or not is_default(name, value)}
        for later in later_settings(kept):
            self.require_level(FIRST_LEVEL + 1, later)
        return kept

    async def _assignments(
        self, name: str, rows: Sequence[Sequence[int]], deadline: float, first_partition: int = 0
    ) -> list[pb.Assignment]:
        """Checked here too, so that what goes to the controller is of a bounded size."""
        if rows:
            await self.joined(deadline)
            self.require_level(2, "choosing replicas")
        for index, nodes in enumerate(rows, start=first_partition):
            chosen.check_brokers(self._membership.image, name, index, nodes)
        return [pb.Assignment(replicas=nodes) for nodes in rows]

    async def _ask(self, request: pb.Request, action: str, deadline: float) -> int:
        await self.joined(deadline)
        # Hashing the whole request keeps a caller's id short, and apart from another request that reuses it.
        request.id = request.id or self._env.random_id()
        request.id = hashlib.sha256(request.SerializeToString(deterministic=True)).hexdigest()[:32]
        outcome = await self._membership.request(request, deadline)
        if outcome is None:
            raise Fault(Code.TIMED_OUT, f"{action} timed out and may yet happen: {self._membership.obstacle()}")
        if outcome.code is not None:
            raise Fault(outcome.code, outcome.message)
        return outcome.number

    async def _started(self, name: str, first_partition: int, deadline: float) -> None:
        def started() -> bool:
            image = self._membership.image
            new = image.topics[name].partitions[first_partition:] if name in image.topics else ()
            return all(p.leader is not None for p in new)

        if not await self._membership.changed.until(started, deadline):
            raise Fault(
                Code.TIMED_OUT, f"topic {name!r} exists, but not all of its partitions have a leader: start all brokers"
            )

    async def _spread(self, deadline: float) -> None:
        version = self._membership.image.version
        if not await self._membership.changed.until(lambda: self._membership.is_spread(version), deadline):
            raise Fault(Code.TIMED_OUT, "the change was made, but a live broker has yet to confirm that it knows of it")
