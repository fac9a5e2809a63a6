"""Mirrored topics. All that a mirror does takes one permission, `mirror` on the topic, which lets it read nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from skidway.broker.gateway import Gateway
from skidway.broker.gateway.forwarding.partitions import Batch
from skidway.broker.node.node import Node
from skidway.broker.node.pacing import Pacer
from skidway.broker.node.writes import Acks, Write
from skidway.broker.operations.audit import AuditLog
from skidway.broker.operations.authorizer import Authorizer
from skidway.broker.operations.messages import describe_topic_in
from skidway.broker.operations.parts import check_count, with_refusals, without
from skidway.broker.security.caller import Caller
from skidway.coordinator.metadata.access import Action, Resource
from skidway.coordinator.metadata.topic_config import is_default
from skidway.coordinator.metadata.topic_settings import SETTINGS, check_setting
from skidway.internal.v1 import peer_pb2
from skidway.v1 import broker_pb2
from skidway.v1 import mirror_pb2 as pb
from skidway.wire.errors import Code, Fault

_MAX_SOURCE_CHARACTERS = 1000
_MAX_SETTINGS = 500


class MirrorOperations:
    def __init__(self, node: Node, gateway: Gateway, authorizer: Authorizer, audit: AuditLog) -> None:
        self._node = node
        self._gateway = gateway
        self._authorizer = authorizer
        self._audit = audit

    async def mirror_topic(
        self, caller: Caller, request: pb.MirrorTopicRequest, deadline: float
    ) -> pb.MirrorTopicResponse:
        self._authorizer.check(caller, Action.MIRROR, Resource.TOPIC, request.name)
        _check_request(request)
        settings, ignored = _sort_settings(request.config)
        # A topic with one replica has another default for min.insync.replicas than a topic with three.
        defaults = {name for name, value in settings.items() if is_default(name, value)} - {"min.insync.replicas"}
        change = peer_pb2.MirrorTopic(
            name=request.name,
            source=request.source.name,
            source_cluster_id=request.source.cluster_id,
            source_topic_id=request.source.topic_id,
            epoch=request.epoch,
            topic_id=request.topic_id,
            partitions=request.partitions,
            replicas=request.replicas if request.HasField("replicas") else None,
            settings={name: value for name, value in settings.items() if name not in defaults},
            reset=sorted(defaults | (SETTINGS.keys() & set(request.reset_config))),
        )
        with self._audit.change(
            caller,
            "alter mirrored topic" if request.epoch else "mirror topic",
            topic=request.name,
            source=request.source.name,
            partitions=request.partitions,
            settings=change.settings or None,
        ):
            epoch = await self._node.admin.mirror_topic(change, deadline, request_id=request.request_id)
        response = pb.MirrorTopicResponse(epoch=epoch, ignored_config=ignored)
        await describe_topic_in(response.topic, self._node.image.topic(request.name), Pacer())
        return response

    async def write(
        self,
        caller: Caller,
        batches: Sequence[Batch],
        ranges: Sequence[broker_pb2.MirrorRange],
        deadline: float,
        *,
        leader_only: bool,
    ) -> list[Write]:
        """As `RecordOperations.produce_batches`, with a range for each batch."""
        if len(ranges) != len(batches):
            raise Fault(Code.INVALID_ARGUMENT, f"there are {len(batches)} batches and {len(ranges)} mirror_ranges")
        refusals = await self._authorizer.topic_denials(caller, Action.MIRROR, (batch.topic for batch in batches))
        writes = await self._gateway.partitions.produce(
            without(batches, refusals), Acks.ALL, deadline, leader_only=leader_only, ranges=without(ranges, refusals)
        )
        return await with_refusals(writes, refusals, Write.refused)

    async def commit(
        self, caller: Caller, request: pb.MirrorCommitsRequest, deadline: float
    ) -> pb.MirrorCommitsResponse:
        self._authorizer.check(caller, Action.MIRROR, Resource.TOPIC, None)
        check_count(len(request.commits), "commits")
        await self._authorizer.check_topics(caller, Action.MIRROR, (commit.topic for commit in request.commits))
        with self._audit.outside_commit(caller, request.group, request.commits):
            return await self._gateway.mirrored_commits.store(request, deadline)

    async def promote(
        self, caller: Caller, request: pb.PromoteTopicRequest, deadline: float
    ) -> pb.PromoteTopicResponse:
        self._authorizer.check(caller, Action.MIRROR, Resource.TOPIC, request.name)
        with self._audit.change(caller, "promote topic", topic=request.name) as change:
            promoted = await self._node.admin.promote_topic(request.name, deadline, request_id=request.request_id)
            change.is_real &= promoted
        return pb.PromoteTopicResponse(promoted=promoted)


def _check_request(request: pb.MirrorTopicRequest) -> None:
    source = request.source
    if not source.name or not source.cluster_id:
        raise Fault(Code.INVALID_ARGUMENT, "a mirrored topic needs a source with a name and a cluster_id")
    if len(source.name) + len(source.cluster_id) + len(source.topic_id) > _MAX_SOURCE_CHARACTERS:
        raise Fault(Code.LIMIT_EXCEEDED, f"the source's name and ids may have {_MAX_SOURCE_CHARACTERS} characters")
    if len(request.config) + len(request.reset_config) > _MAX_SETTINGS:
        raise Fault(Code.LIMIT_EXCEEDED, f"the request names more than {_MAX_SETTINGS} settings")
    if request.epoch < 0 or len(request.topic_id) > _MAX_SOURCE_CHARACTERS:
        raise Fault(Code.INVALID_ARGUMENT, "the epoch and the topic_id must be those of an earlier reply")


def _sort_settings(config: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Those that a topic can have, and for each of the others why not. Kafka's vendors add settings of their own."""
    settings, ignored = {}, {}
    for name, text in config.items():
        if name not in SETTINGS:
            ignored[name[:100]] = "Skidway has no such setting"
            continue
        try:
            settings[name] = check_setting(name, text)
        except Fault as fault:
            ignored[name] = fault.message
    return settings, ignored
