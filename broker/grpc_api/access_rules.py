"""What each gRPC call needs, and what its reply may show. A call that has no rule here is for members only.

A call is checked where the client made it. That node forwards it as a member, on its own authority, so no field or
metadata that a client can set (`leader_only` included) stands in for a check.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, MutableSequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from skidway.broker.node.node import Node
from skidway.broker.security.guard import Caller, Guard
from skidway.coordinator.controller.topics import MAX_PARTITIONS
from skidway.coordinator.metadata.access import Action, Resource
from skidway.v1 import admin_pb2, broker_pb2, group_pb2
from skidway.wire.errors import Code, Fault

_READ, _WRITE, _ADMIN, _DESCRIBE = Action.READ, Action.WRITE, Action.ADMIN, Action.DESCRIBE
_TOPIC, _GROUP, _CLUSTER = Resource.TOPIC, Resource.GROUP, Resource.CLUSTER
_T = TypeVar("_T")


class Call(NamedTuple):
    node: Node
    guard: Guard
    caller: Caller
    deadline: Callable[[], float]


class Rule:
    """Made anew for each call. Raising a `Fault` ends the call."""

    def __init__(self, call: Call) -> None:
        self._call = call

    async def admit(self, request: Any) -> None:
        """Before each request is handled. May blank out the parts that are denied."""
        raise NotImplementedError

    def screen(self, response: Any) -> None:
        """Before each reply is sent."""

    def review(self) -> None:
        """When permissions change while a stream is open."""

    def _may(self, action: Action, resource: Resource, name: str | None = "") -> bool:
        return self._call.guard.allows(self._call.caller, action, resource, name)

    def _need(self, action: Action, resource: Resource, name: str | None = "") -> None:
        self._call.guard.check(self._call.caller, action, resource, name)

    def _sees(self, topic: str) -> bool:
        return self._may(_DESCRIBE, _TOPIC, topic)

    def _denials(self, action: Action, topics: Iterable[str]) -> dict[int, Fault]:
        """By index. Each name is judged once, however many partitions repeat it."""
        guard, caller = self._call.guard, self._call.caller
        names = list(islice(topics, MAX_PARTITIONS + 1))
        if len(names) > MAX_PARTITIONS:  # The handler would refuse it too, but only after all this work.
            raise Fault(
                Code.LIMIT_EXCEEDED, f"the request has too many parts: ask for at most {MAX_PARTITIONS} at once"
            )
        denied = {n: guard.denial(caller, action, _TOPIC, n) for n in set(names) if not self._may(action, _TOPIC, n)}
        return {index: denied[name] for index, name in enumerate(names) if name in denied} if denied else {}

    def _blank(self, action: Action, parts: MutableSequence[Any]) -> dict[int, Fault]:
        """A blank part names no topic, so the handler fails it alone, and the reply keeps its shape."""
        denials = self._denials(action, (part.topic for part in parts))
        for index in denials:
            parts[index].Clear()
        return denials

    def _guard_creation(self, topics: Iterable[str]) -> None:
        """For a handler that creates a missing topic."""
        node = self._call.node
        if node.config.auto_create_topics:
            for topic in topics:
                if topic not in node.image.topics:
                    self._need(_ADMIN, _TOPIC, topic)


def _needs(action: Action, resource: Resource, field: str | None = None) -> type[Rule]:
    """The rule for a call that concerns the cluster, or the one topic or group that `field` names."""

    class Needs(Rule):
        async def admit(self, request: Any) -> None:
            self._need(action, resource, getattr(request, field) if field else "")

    return Needs


def _deny(results: MutableSequence[Any], denials: dict[int, Fault]) -> None:
    for index, fault in denials.items():
        results[index].Clear()
        results[index].error.CopyFrom(fault.to_proto())


def _keep(items: MutableSequence[_T], wanted: Callable[[_T], bool]) -> None:
    kept = [item for item in items if wanted(item)]
    if len(kept) < len(items):
        del items[:]
        items.extend(kept)


class _Produce(Rule):
    async def admit(self, request: broker_pb2.ProduceRequest) -> None:
        self._need(_WRITE, _TOPIC, request.topic)
        self._guard_creation([request.topic])


class _Fetch(Rule):
    async def admit(self, request: broker_pb2.FetchRequest) -> None:
        self._topic = request.topic
        self._need(_READ, _TOPIC, self._topic)

    def screen(self, response: broker_pb2.FetchResponse) -> None:
        self._need(_READ, _TOPIC, self._topic)  # It may have waited a minute for these records.


class _ProduceStream(Rule):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._count = 0
        self._unanswered: dict[int, tuple[int, dict[int, Fault]]] = {}

    async def admit(self, request: broker_pb2.ProduceStreamRequest) -> None:
        # Replies come in any order, and the client's own ids may repeat.
        self._count += 1
        self._unanswered[self._count] = (request.request_id, self._blank(_WRITE, request.batches))
        request.request_id = self._count

    def screen(self, response: broker_pb2.ProduceStreamResponse) -> None:
        response.request_id, denials = self._unanswered.pop(response.request_id)
        _deny(response.results, denials)
        for index in denials:
            response.results[index].base_offset = -1


class _FetchStream(Rule):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._unanswered: deque[tuple[list[str], dict[int, Fault]]] = deque()

    async def admit(self, request: broker_pb2.FetchStreamRequest) -> None:
        topics = [position.topic for position in islice(request.positions, MAX_PARTITIONS)]
        self._unanswered.append((topics, self._blank(_READ, request.positions)))

    def screen(self, response: broker_pb2.FetchStreamResponse) -> None:
        topics, denials = self._unanswered.popleft()
        _deny(response.results, self._denials(_READ, topics) | denials)


class _Metadata(Rule):
    async def admit(self, request: broker_pb2.MetadataRequest) -> None:
        self._denied = self._denials(_DESCRIBE, request.topics)
        node, self._topics = self._call.node, list(request.topics)
        if request.auto_create and node.config.auto_create_topics:
            for index, name in enumerate(self._topics):
                if index not in self._denied and name not in node.image.topics and not self._may(_ADMIN, _TOPIC, name):
                    self._denied[index] = self._call.guard.denial(self._call.caller, _ADMIN, _TOPIC, name)
            await self._create([n for n in self._topics if n not in node.image.topics and self._may(_ADMIN, _TOPIC, n)])
        request.auto_create = False
        for index in self._denied:
            request.topics[index] = ""

    def screen(self, response: broker_pb2.MetadataResponse) -> None:
        _deny(response.topics, self._denied)
        for index in self._denied:
            response.topics[index].name = self._topics[index]

    async def _create(self, names: list[str]) -> None:
        """Here, because the handler would create all or none."""
        deadline, faults = self._call.deadline(), {}
        for name in names:
            try:
                await self._call.node.admin.find_topic(name, deadline, auto_create=True)
            except Fault as fault:
                faults[name] = fault
        self._denied |= {index: faults[name] for index, name in enumerate(self._topics) if name in faults}


class _ListOffsets(Rule):
    async def admit(self, request: broker_pb2.ListOffsetsRequest) -> None:
        self._denied = self._blank(_DESCRIBE, request.queries)

    def screen(self, response: broker_pb2.ListOffsetsResponse) -> None:
        _deny(response.results, self._denied)


class _CreateProducer(Rule):
    async def admit(self, request: broker_pb2.CreateProducerRequest) -> None:
        self._need(_WRITE, _TOPIC, None)


class _Heartbeat(Rule):
    async def admit(self, request: group_pb2.HeartbeatRequest) -> None:
        self._need(_READ, _GROUP, request.group)
        for topic in () if request.leave else request.topics:
            self._need(_READ, _TOPIC, topic)

    def screen(self, response: group_pb2.HeartbeatResponse) -> None:
        _keep(response.assignment, lambda assigned: self._sees(assigned.topic))


class _Commit(Rule):
    async def admit(self, request: group_pb2.CommitRequest) -> None:
        self._need(_READ, _GROUP, request.group)
        for offset in request.offsets:
            self._need(_READ, _TOPIC, offset.topic)


class _ListCommits(Rule):
    async def admit(self, request: group_pb2.ListCommitsRequest) -> None:
        self._need(_DESCRIBE, _GROUP, request.group)
        # Leaving out a topic that was asked for would say that it has no commits.
        for topic in request.topics:
            self._need(_DESCRIBE, _TOPIC, topic)

    def screen(self, response: group_pb2.ListCommitsResponse) -> None:
        _keep(response.offsets, lambda offset: self._sees(offset.topic))


class _Subscribe(Rule):
    _asked: group_pb2.Subscription | None = None

    async def admit(self, request: group_pb2.SubscribeRequest) -> None:
        if self._asked is None and request.HasField("subscription"):
            self._asked = request.subscription
            self.review()
            self._guard_creation(request.subscription.topics)

    def screen(self, response: group_pb2.SubscribeResponse) -> None:
        if response.HasField("delivery"):
            self._need(_READ, _TOPIC, response.delivery.topic)

    def review(self) -> None:
        if self._asked is not None:
            self._need(_READ, _GROUP, self._asked.group)
            for topic in self._asked.topics:
                self._need(_READ, _TOPIC, topic)


class _ListTopics(Rule):
    async def admit(self, request: admin_pb2.ListTopicsRequest) -> None:
        """Anyone may ask."""

    def screen(self, response: admin_pb2.ListTopicsResponse) -> None:
        _keep(response.topics, lambda topic: self._sees(topic.name))


class _ListGroups(Rule):
    async def admit(self, request: admin_pb2.ListGroupsRequest) -> None:
        """Anyone may ask."""

    def screen(self, response: admin_pb2.ListGroupsResponse) -> None:
        _keep(response.groups, lambda group: self._may(_DESCRIBE, _GROUP, group.name))
        for group in response.groups:
            _keep(group.topics, self._sees)


class _DescribeGroup(Rule):
    async def admit(self, request: admin_pb2.DescribeGroupRequest) -> None:
        self._need(_DESCRIBE, _GROUP, request.name)

    def screen(self, response: admin_pb2.DescribeGroupResponse) -> None:
        _keep(response.partitions, lambda partition: self._sees(partition.topic))
        for topics in (response.group.topics, *(member.topics for member in response.members)):
            _keep(topics, self._sees)


class _SeekGroup(Rule):
    async def admit(self, request: admin_pb2.SeekGroupRequest) -> None:
        self._need(_ADMIN, _GROUP, request.name)
        self._need(_DESCRIBE, _TOPIC, request.topic)


_CLUSTER_READ, _CLUSTER_ADMIN = _needs(_READ, _CLUSTER), _needs(_ADMIN, _CLUSTER)
_BY_SERVICE: dict[str, dict[str, type[Rule]]] = {
    "BrokerService": {
        "Produce": _Produce,
        "Fetch": _Fetch,
        "ProduceStream": _ProduceStream,
        "FetchStream": _FetchStream,
        "Metadata": _Metadata,
        "ListOffsets": _ListOffsets,
        "CreateProducer": _CreateProducer,
    },
    "GroupService": {"Heartbeat": _Heartbeat, "Commit": _Commit, "ListCommits": _ListCommits, "Subscribe": _Subscribe},
    "AdminService": {
        "CreateTopic": _needs(_ADMIN, _TOPIC, "name"),
        "AlterTopic": _needs(_ADMIN, _TOPIC, "name"),
        "DeleteTopic": _needs(_ADMIN, _TOPIC, "name"),
        "ListTopics": _ListTopics,
        "DescribeTopic": _needs(_DESCRIBE, _TOPIC, "name"),
        "DescribeCluster": _CLUSTER_READ,
        "ForceElection": _CLUSTER_ADMIN,
        "Rebalance": _CLUSTER_ADMIN,
        "Drain": _CLUSTER_ADMIN,
        "ListMoves": _CLUSTER_READ,
        "CancelMoves": _CLUSTER_ADMIN,
        "ListGroups": _ListGroups,
        "DescribeGroup": _DescribeGroup,
        "SeekGroup": _SeekGroup,
        "DeleteGroup": _needs(_ADMIN, _GROUP, "name"),
    },
    "AccessService": dict.fromkeys(
        ("CreateUser", "AlterUser", "DeleteUser", "ListUsers", "Grant", "Revoke"), _CLUSTER_ADMIN
    ),
}
RULES = {
    f"/skidway.v1.{service}/{name}": rule for service, rules in _BY_SERVICE.items() for name, rule in rules.items()
}

OPEN_SERVICES = ("grpc.health.v1.Health", "grpc.reflection.v1alpha.ServerReflection")
"""Anyone may call these. Reflection gives out only the proto definitions, which are no secret."""


def members_only(path: str) -> Fault:
    return Fault(Code.PERMISSION_DENIED, f"only the cluster's own nodes may call {path[:200]}")
