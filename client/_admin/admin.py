"""Admin and AsyncAdmin. Calls are repeated through failover until their timeout; a change happens at most once."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Literal, Self

from google.protobuf.message import Message

from skidway.client import _checks as check
from skidway.client._admin import descriptions as describe
from skidway.client._admin import truncation
from skidway.client._admin.access import AccessCore
from skidway.client._admin.queues import QueueCalls
from skidway.client._admin.search import SearchCore, iterating, iterating_async
from skidway.client._admin.transactions import TransactionCalls
from skidway.client._connection import forking, io_thread
from skidway.client._connection.cluster import Cluster
from skidway.client._connection.facade import RunOnIoThread, awaitable, blocking, by_awaiting, by_blocking
from skidway.client._connection.link import Reply
from skidway.client._credentials import Security, credentials_for
from skidway.client._errors import ClosedError, InvalidArgumentError, UnknownGroupError
from skidway.client._types import (
    ClusterDescription,
    Election,
    GroupDescription,
    GroupSummary,
    Move,
    SeekResult,
    TopicDescription,
    TopicSummary,
    Truncation,
)
from skidway.v1 import admin_pb2 as pb
from skidway.v1 import group_pb2, mirror_pb2


def _settings(config: Mapping[str, str | int] | None) -> dict[str, str]:
    if config is not None and not isinstance(config, Mapping):
        raise InvalidArgumentError(f'config must be a mapping such as {{"retention.ms": "86400000"}}, not {config!r}.')
    return {
        check.text("A setting's name", name): str(value) and check.text(f"The value of {name}", str(value))
        for name, value in (config or {}).items()
    }


def _count(name: str, value: int | None) -> int | None:
    return None if value is None else check.integer(name, value, 1)


def _node_ids(nodes: Iterable[int]) -> list[int]:
    if isinstance(nodes, str | bytes) or not isinstance(nodes, Iterable):
        raise InvalidArgumentError(f"A partition's replicas must be a list of node ids such as [1, 2], not {nodes!r}.")
    return [check.integer("A node id", node) for node in nodes]


def _assign(request: pb.CreateTopicRequest | pb.AlterTopicRequest, assignments: Iterable[Iterable[int]]) -> None:
    if not isinstance(assignments, Iterable):
        raise InvalidArgumentError(f"assignments must be a list such as [[1, 2], [2, 3]], not {assignments!r}.")
    request.assignments.extend([pb.Assignment(replicas=_node_ids(nodes)) for nodes in assignments])
    if request.assignments and request.HasField("replicas"):
        raise InvalidArgumentError("Give either replicas or assignments, which say how many there are.")
    if request.assignments:
        request.replicas = 0  # Skidway 0.1 refuses this, where it would ignore the assignments.


def _throttle(value: int | None) -> int | None:
    return None if value is None else check.integer("throttle", value, 0, 2**62)


class AdminCore(AccessCore, QueueCalls, TransactionCalls, SearchCore):
    def __init__(self, bootstrap: str | None, timeout: float, security: Security | None, run: RunOnIoThread) -> None:
        self._bootstrap = check.addresses(bootstrap)
        self._timeout = check.seconds("timeout", timeout, 0.001)
        self._credentials = credentials_for(security)
        self._run = run
        self._cluster = Cluster(self._bootstrap, self._credentials)
        self._used = False
        self._closed = False
        forking.register(self)
        io_thread.when_dropped(self, self._cluster.close)

    def _after_fork(self) -> None:
        forking.keep_inherited(self._cluster)
        self._cluster = Cluster(self._bootstrap, self._credentials)
        self._used = False
        io_thread.when_dropped(self, self._cluster.close)

    async def _call(self, request: Message, reply: type[Reply], *, writes: bool = False) -> Reply:
        self._begin_call()
        return await self._run(self._cluster.call(request, reply, self._timeout, writes=writes))

    def _begin_call(self) -> None:
        if self._closed:
            raise ClosedError("This admin client is closed. Make a new one.")
        self._used = True

    async def close(self) -> None:
        """Closes the connections."""
        self._closed = True
        if self._used and io_thread.started() and not io_thread.is_current():  # Otherwise dropping it does this.
            await self._run(self._cluster.close())

    async def create_topic(
        self,
        name: str,
        partitions: int | None = None,
        replicas: int | None = None,
        config: Mapping[str, str | int] | None = None,
        *,
        assignments: Iterable[Iterable[int]] = (),
        if_missing: bool = False,
    ) -> bool:
        """Creates a topic, and returns once every partition has a leader and every live broker knows it.

        The defaults are the broker's --default-partitions, and a replica on each broker up to three. `assignments`
        names the brokers of each partition instead, the preferred leader first. `config` takes Kafka's names and
        units. If the topic exists this raises TopicExistsError or, with `if_missing`, returns False.
        """
        request = pb.CreateTopicRequest(
            name=check.text("A topic's name", name),
            partitions=_count("partitions", partitions),
            replicas=_count("replicas", replicas),
            config=_settings(config),
            if_missing=bool(if_missing),
            request_id=uuid.uuid4().hex,
        )
        _assign(request, assignments)
        return (await self._call(request, pb.CreateTopicResponse, writes=True)).created

    async def alter_topic(
        self,
        name: str,
        *,
        config: Mapping[str, str | int] | None = None,
        reset_config: Iterable[str] = (),
        partitions: int | None = None,
        replicas: int | None = None,
        assignments: Iterable[Iterable[int]] = (),
    ) -> None:
        """Sets settings, returns others to their defaults, and grows the topic to `partitions`; all or nothing.

        Adding partitions sends most keys to other partitions than before. A new number of `replicas` starts moves,
        which `list_moves` shows until they are done. Each of `assignments` adds a partition on those brokers.
        """
        request = pb.AlterTopicRequest(
            name=check.text("A topic's name", name),
            config=_settings(config),
            reset_config=check.texts("A setting's name", reset_config),
            partitions=_count("partitions", partitions),
            replicas=_count("replicas", replicas),
            request_id=uuid.uuid4().hex,
        )
        _assign(request, assignments)
        await self._call(request, pb.AlterTopicResponse, writes=True)

    async def truncate_topic(
        self,
        name: str,
        before: Literal["earliest", "latest"] | int | datetime,
        *,
        partitions: Iterable[int] | None = None,
        dry_run: bool = False,
    ) -> list[Truncation]:
        """Deletes the records before an offset or a time, or with "latest" all of them. The others keep their offsets.

        An offset applies to each of `partitions`, by default to all. Nothing is deleted if one of them ends before it.
        """
        asked = check.text("A topic's name", name), check.place("before", before)
        numbers = truncation.checked_partitions(partitions)
        self._begin_call()
        return await self._run(truncation.truncate(self._cluster, *asked, numbers, bool(dry_run), self._timeout))

    async def delete_topic(self, name: str) -> None:
        """Deletes a topic with its records and the commits on it."""
        request = pb.DeleteTopicRequest(name=check.text("A topic's name", name), request_id=uuid.uuid4().hex)
        await self._call(request, pb.DeleteTopicResponse, writes=True)

    async def promote_topic(self, name: str) -> bool:
        """Ends the mirroring of a topic for good, so that it takes writes. Returns False if that was done before.

        What the mirror has not copied by now stays behind.
        """
        request = mirror_pb2.PromoteTopicRequest(name=check.text("A topic's name", name), request_id=uuid.uuid4().hex)
        return (await self._call(request, mirror_pb2.PromoteTopicResponse, writes=True)).promoted

    async def list_topics(self, *, include_internal: bool = False) -> list[TopicSummary]:
        """The topics, by name."""
        reply = await self._call(pb.ListTopicsRequest(include_internal=bool(include_internal)), pb.ListTopicsResponse)
        return [describe.topic_summary(topic) for topic in reply.topics]

    async def describe_topic(self, name: str) -> TopicDescription:
        """A topic's settings, and each partition's replicas and offsets."""
        request = pb.DescribeTopicRequest(name=check.text("A topic's name", name))
        return describe.topic(await self._call(request, pb.DescribeTopicResponse))

    async def describe_cluster(self) -> ClusterDescription:
        """The brokers, the controller, the feature level, and the number of partitions in trouble."""
        return describe.cluster(await self._call(pb.DescribeClusterRequest(), pb.DescribeClusterResponse))

    async def force_election(self, topic: str, partition: int) -> int:
        """Gives a leaderless partition the live replica with the most records, and returns its node id.

        Acknowledged records can be lost.
        """
        request = pb.ForceElectionRequest(
            topic=check.text("A topic's name", topic),
            partition=check.integer("partition", partition),
            request_id=uuid.uuid4().hex,
        )
        return (await self._call(request, pb.ForceElectionResponse, writes=True)).leader

    async def force_elections(
        self, topic: str | None = None, *, all_topics: bool = False, dry_run: bool = False
    ) -> list[Election]:
        """Does the same for each partition without a leader, in one topic or in `all_topics`, and returns those.

        One that has no live replica stays without a leader. With `dry_run`, nothing is changed.
        """
        if bool(all_topics) == (topic is not None):
            raise InvalidArgumentError("Name a topic, or pass all_topics=True, but not both.")
        request = pb.ForceElectionsRequest(all_topics=True, dry_run=bool(dry_run), request_id=uuid.uuid4().hex)
        if topic is not None:
            request.topic = check.text("A topic's name", topic)
        return describe.elections((await self._call(request, pb.ForceElectionsResponse, writes=not dry_run)).elections)

    async def rebalance(self, *, throttle: int | None = None, dry_run: bool = False) -> list[Move]:
        """Starts the moves that even out replicas and leaders, and returns them.

        `throttle` is the bytes a second that each leader may copy; 0 has no limit, and the default is 50 MiB.
        """
        request = pb.RebalanceRequest(throttle=_throttle(throttle), dry_run=bool(dry_run), request_id=uuid.uuid4().hex)
        return describe.moves((await self._call(request, pb.RebalanceResponse, writes=not dry_run)).moves)

    async def drain(self, node_id: int, *, throttle: int | None = None, dry_run: bool = False) -> list[Move]:
        """Starts the moves that empty a broker, and returns them. The broker gets no new replicas."""
        request = pb.DrainRequest(
            node_id=check.integer("node_id", node_id),
            throttle=_throttle(throttle),
            dry_run=bool(dry_run),
            request_id=uuid.uuid4().hex,
        )
        return describe.moves((await self._call(request, pb.DrainResponse, writes=not dry_run)).moves)

    async def move_replicas(
        self, targets: Mapping[tuple[str, int], Iterable[int]], *, throttle: int | None = None, dry_run: bool = False
    ) -> list[Move]:
        """Starts moving each (topic, partition) to the brokers named for it, all or none, and returns the moves."""
        if not isinstance(targets, Mapping) or not all(isinstance(key, tuple) and len(key) == 2 for key in targets):
            raise InvalidArgumentError(f'targets must be a mapping such as {{("orders", 0): [1, 2]}}, not {targets!r}.')
        request = pb.MoveReplicasRequest(
            throttle=_throttle(throttle), dry_run=bool(dry_run), request_id=uuid.uuid4().hex
        )
        for (topic, partition), nodes in targets.items():
            request.targets.add(
                topic=check.text("A topic's name", topic),
                partition=check.integer("A partition", partition),
                replicas=_node_ids(nodes),
            )
        return describe.moves((await self._call(request, pb.MoveReplicasResponse, writes=not dry_run)).moves)

    async def list_moves(self) -> list[Move]:
        """The moves under way."""
        return describe.moves((await self._call(pb.ListMovesRequest(), pb.ListMovesResponse)).moves)

    async def cancel_moves(self) -> int:
        """Ends every drain, undoes the unfinished moves where that is safe, and returns how many it undid."""
        request = pb.CancelMovesRequest(request_id=uuid.uuid4().hex)
        return (await self._call(request, pb.CancelMovesResponse, writes=True)).cancelled

    async def list_groups(self, *, with_lag: bool = False) -> list[GroupSummary]:
        """The groups that have members or commits, by name. Measuring their lag costs the brokers far more."""
        reply = await self._call(pb.ListGroupsRequest(with_lag=bool(with_lag)), pb.ListGroupsResponse)
        return [describe.group_summary(group) for group in reply.groups]

    async def describe_group(self, name: str) -> GroupDescription:
        """A group's coordinator and members, and for each partition its owner, offsets and lag."""
        request = pb.DescribeGroupRequest(name=check.text("A group's name", name))
        return describe.group(await self._call(request, pb.DescribeGroupResponse))

    async def seek_group(
        self,
        name: str,
        topic: str,
        to: Literal["earliest", "latest"] | int | datetime,
        *,
        partitions: Iterable[int] | None = None,
        dry_run: bool = False,
    ) -> list[SeekResult]:
        """Moves a group's commits on one topic, or on some of its partitions, to an end, an offset or a time.

        The group must have no live members, except with `dry_run`, which only says what would change.
        """
        request = pb.SeekGroupRequest(
            name=check.text("A group's name", name), topic=check.text("A topic's name", topic), dry_run=bool(dry_run)
        )
        if partitions is not None:
            request.partitions.extend(check.integer("A partition", partition) for partition in partitions)
            if not request.partitions:
                raise InvalidArgumentError("partitions is empty. Name some, or leave it out to move them all.")
        place = check.place("to", to)
        if isinstance(place, datetime):
            request.timestamp_ms = check.timestamp_ms(place)
        elif isinstance(place, int):
            request.offset = place
        else:
            request.edge = group_pb2.EDGE_EARLIEST if place == "earliest" else group_pb2.EDGE_LATEST
        reply = await self._call(request, pb.SeekGroupResponse, writes=not dry_run)
        return [SeekResult(r.partition, describe.optional(r, "old_offset"), r.new_offset) for r in reply.results]

    async def delete_group(self, name: str) -> None:
        """Deletes a group's commits. It must have no live members."""
        request = pb.DeleteGroupRequest(name=check.text("A group's name", name))
        try:
            await self._call(request, pb.DeleteGroupResponse, writes=True)
        except UnknownGroupError as error:
            if not error.outcome_unknown:  # Otherwise an earlier try, whose reply was lost, deleted it.
                raise


class Admin:
    """Manages topics, groups, queues and users. It connects on first use, and any number of threads may share it.

    Args:
        bootstrap: A broker's HOST:PORT, or several joined by commas. By default SKIDWAY_BOOTSTRAP, or 127.0.0.1:7400.
        timeout: The most seconds that a call may take, retries included.
        security: TLS, and how to log in.
    """

    def __init__(
        self, bootstrap: str | None = None, *, timeout: float = 30.0, security: Security | None = None
    ) -> None:
        self._core = AdminCore(bootstrap, timeout, security, by_blocking)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    close = blocking(AdminCore.close)
    create_topic = blocking(AdminCore.create_topic)
    alter_topic = blocking(AdminCore.alter_topic)
    delete_topic = blocking(AdminCore.delete_topic)
    truncate_topic = blocking(AdminCore.truncate_topic)
    promote_topic = blocking(AdminCore.promote_topic)
    list_topics = blocking(AdminCore.list_topics)
    describe_topic = blocking(AdminCore.describe_topic)
    describe_cluster = blocking(AdminCore.describe_cluster)
    force_election = blocking(AdminCore.force_election)
    force_elections = blocking(AdminCore.force_elections)
    rebalance = blocking(AdminCore.rebalance)
    drain = blocking(AdminCore.drain)
    move_replicas = blocking(AdminCore.move_replicas)
    list_moves = blocking(AdminCore.list_moves)
    cancel_moves = blocking(AdminCore.cancel_moves)
    list_groups = blocking(AdminCore.list_groups)
    describe_group = blocking(AdminCore.describe_group)
    seek_group = blocking(AdminCore.seek_group)
    delete_group = blocking(AdminCore.delete_group)
    create_queue = blocking(AdminCore.create_queue)
    list_queues = blocking(AdminCore.list_queues)
    describe_queue = blocking(AdminCore.describe_queue)
    alter_queue = blocking(AdminCore.alter_queue)
    pause_queue = blocking(AdminCore.pause_queue)
    resume_queue = blocking(AdminCore.resume_queue)
    redrive_queue = blocking(AdminCore.redrive_queue)
    delete_queue = blocking(AdminCore.delete_queue)
    list_transactions = blocking(AdminCore.list_transactions)
    describe_transaction = blocking(AdminCore.describe_transaction)
    list_open_transactions = blocking(AdminCore.list_open_transactions)
    abort_transaction = blocking(AdminCore.abort_transaction)
    search = iterating(AdminCore.search)
    create_user = blocking(AdminCore.create_user)
    alter_user = blocking(AdminCore.alter_user)
    delete_user = blocking(AdminCore.delete_user)
    list_users = blocking(AdminCore.list_users)
    grant = blocking(AdminCore.grant)
    revoke = blocking(AdminCore.revoke)


class AsyncAdmin:
    """Admin for asyncio: the same arguments, and every method is a coroutine, but `search` is for `async for`."""

    def __init__(
        self, bootstrap: str | None = None, *, timeout: float = 30.0, security: Security | None = None
    ) -> None:
        self._core = AdminCore(bootstrap, timeout, security, by_awaiting)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    close = awaitable(AdminCore.close)
    create_topic = awaitable(AdminCore.create_topic)
    alter_topic = awaitable(AdminCore.alter_topic)
    delete_topic = awaitable(AdminCore.delete_topic)
    truncate_topic = awaitable(AdminCore.truncate_topic)
    promote_topic = awaitable(AdminCore.promote_topic)
    list_topics = awaitable(AdminCore.list_topics)
    describe_topic = awaitable(AdminCore.describe_topic)
    describe_cluster = awaitable(AdminCore.describe_cluster)
    force_election = awaitable(AdminCore.force_election)
    force_elections = awaitable(AdminCore.force_elections)
    rebalance = awaitable(AdminCore.rebalance)
    drain = awaitable(AdminCore.drain)
    move_replicas = awaitable(AdminCore.move_replicas)
    list_moves = awaitable(AdminCore.list_moves)
    cancel_moves = awaitable(AdminCore.cancel_moves)
    list_groups = awaitable(AdminCore.list_groups)
    describe_group = awaitable(AdminCore.describe_group)
    seek_group = awaitable(AdminCore.seek_group)
    delete_group = awaitable(AdminCore.delete_group)
    create_queue = awaitable(AdminCore.create_queue)
    list_queues = awaitable(AdminCore.list_queues)
    describe_queue = awaitable(AdminCore.describe_queue)
    alter_queue = awaitable(AdminCore.alter_queue)
    pause_queue = awaitable(AdminCore.pause_queue)
    resume_queue = awaitable(AdminCore.resume_queue)
    redrive_queue = awaitable(AdminCore.redrive_queue)
    delete_queue = awaitable(AdminCore.delete_queue)
    list_transactions = awaitable(AdminCore.list_transactions)
    describe_transaction = awaitable(AdminCore.describe_transaction)
    list_open_transactions = awaitable(AdminCore.list_open_transactions)
    abort_transaction = awaitable(AdminCore.abort_transaction)
    search = iterating_async(AdminCore.search)
    create_user = awaitable(AdminCore.create_user)
    alter_user = awaitable(AdminCore.alter_user)
    delete_user = awaitable(AdminCore.delete_user)
    list_users = awaitable(AdminCore.list_users)
    grant = awaitable(AdminCore.grant)
    revoke = awaitable(AdminCore.revoke)
