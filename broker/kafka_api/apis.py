"""The table of requests: what is advertised is what is served, and every request is dispatched through it.

Clients read features off these ranges. librdkafka compresses only if it sees Produce 0 and FindCoordinator 0, and
uses record batches only if it sees Produce 3 and Fetch 4, so no range may lose its low end.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from skidway.broker.kafka_api import (
    commits,
    configs,
    coordinators,
    fetch,
    groups,
    login,
    members,
    metadata,
    offsets,
    produce,
    topics,
)
from skidway.broker.kafka_api.codec import API_VERSIONS, CONSUMER_GROUP_HEARTBEAT, Request, Struct
from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.framing import Hangup
from skidway.broker.kafka_api.session import DelayedReply, Session

PRODUCE = 0
MAX_PRODUCE_BYTES = 100 * 1024 * 1024
MAX_REQUEST_BYTES = 16 * 1024 * 1024
MAX_LOGIN_BYTES = 16 * 1024

_SASL_HANDSHAKE, _SASL_AUTHENTICATE = 17, 36
_SASL = (_SASL_HANDSHAKE, _SASL_AUTHENTICATE)
BEFORE_LOGIN = (API_VERSIONS, *_SASL)
"""The rest need a login under --auth."""


class Api(NamedTuple):
    name: str
    oldest: int
    newest: int
    handle: Callable[[Session, Request], Awaitable[Struct | DelayedReply | None]]


async def _api_versions(session: Session, request: Request) -> Struct:
    if request.body is None:  # Too new to be read. The one reply that every client can read tells it what to ask.
        request.version = 0
        return Struct(error_code=Error.UNSUPPORTED_VERSION, api_keys=[_range(API_VERSIONS)])
    session.software = request.body.client_software_name
    # Other clients fail at once, or fall back, when the newer group protocol is missing. librdkafka must be refused.
    keys = [key for key in sorted(APIS) if key != CONSUMER_GROUP_HEARTBEAT or session.is_librdkafka]
    return Struct(api_keys=[_range(key) for key in keys if key not in _SASL or session.operations.logins.required])


def _range(key: int) -> Struct:
    return Struct(api_key=key, min_version=APIS[key].oldest, max_version=APIS[key].newest)


APIS = {
    PRODUCE: Api("Produce", 0, 8, produce.produce),
    1: Api("Fetch", 4, 11, fetch.fetch),
    2: Api("ListOffsets", 1, 5, offsets.list_offsets),
    3: Api("Metadata", 0, 9, metadata.metadata),
    8: Api("OffsetCommit", 2, 7, commits.offset_commit),
    9: Api("OffsetFetch", 1, 5, commits.offset_fetch),
    10: Api("FindCoordinator", 0, 2, coordinators.find_coordinator),
    11: Api("JoinGroup", 0, 5, members.join_group),
    12: Api("Heartbeat", 0, 3, members.heartbeat),
    13: Api("LeaveGroup", 0, 3, members.leave_group),
    14: Api("SyncGroup", 0, 3, members.sync_group),
    15: Api("DescribeGroups", 0, 4, groups.describe_groups),
    16: Api("ListGroups", 0, 4, groups.list_groups),
    _SASL_HANDSHAKE: Api("SaslHandshake", 0, 1, login.sasl_handshake),
    API_VERSIONS: Api("ApiVersions", 0, 3, _api_versions),
    19: Api("CreateTopics", 2, 4, topics.create_topics),
    20: Api("DeleteTopics", 1, 3, topics.delete_topics),
    21: Api("DeleteRecords", 0, 1, offsets.delete_records),
    22: Api("InitProducerId", 0, 1, produce.init_producer_id),
    23: Api("OffsetForLeaderEpoch", 2, 3, offsets.offset_for_leader_epoch),
    32: Api("DescribeConfigs", 1, 3, configs.describe_configs),
    33: Api("AlterConfigs", 0, 1, configs.alter_configs),
    _SASL_AUTHENTICATE: Api("SaslAuthenticate", 0, 2, login.sasl_authenticate),
    37: Api("CreatePartitions", 0, 1, topics.create_partitions),
    42: Api("DeleteGroups", 0, 1, groups.delete_groups),
    44: Api("IncrementalAlterConfigs", 0, 0, configs.incremental_alter_configs),
    47: Api("OffsetDelete", 0, 0, commits.offset_delete),
    CONSUMER_GROUP_HEARTBEAT: Api("ConsumerGroupHeartbeat", 0, 1, members.consumer_group_heartbeat),
}


def max_request_bytes(key: int, version: int, *, auth: bool = False, unauthenticated: bool = False) -> int:
    """Raises `Hangup` for a request that is not served: its reply has a layout of its own, so none can be sent."""
    api = APIS.get(key)
    if key in _SASL and not auth:
        raise Hangup("it speaks SASL, and this port has no authentication: set security.protocol=PLAINTEXT or SSL")
    if api is None:
        raise Hangup(f"it sent a request with API key {key}, which Skidway does not serve")
    if version < api.oldest or (version > api.newest and key != API_VERSIONS):
        raise Hangup(f"it sent version {version} of {api.name}, and Skidway serves {api.oldest} to {api.newest}")
    if unauthenticated:
        return MAX_LOGIN_BYTES
    return MAX_PRODUCE_BYTES if key == PRODUCE else MAX_REQUEST_BYTES


def is_too_new(frame: memoryview) -> bool:
    """Only ApiVersions gets this far in a version that is not served."""
    return frame[1] == API_VERSIONS and int.from_bytes(frame[2:4]) > APIS[API_VERSIONS].newest
