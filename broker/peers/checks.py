"""Malformed messages from other nodes are dropped at the port. Every sender already copes with a lost message.

Further in, a value that no node would send raises, which stops the node; or worse, enters the metadata and stops every
node at every start. This is no defence against a node that lies: for that the port needs TLS.
"""

from __future__ import annotations

import math

from google.protobuf.message import DecodeError

from skidway.broker.config import NodeError, parse_address
from skidway.coordinator.metadata.changes import NewerMetadata, decode_snapshot
from skidway.coordinator.metadata.internal_topics import INTERNAL_TOPICS
from skidway.coordinator.metadata.topic_config import check_topic_name
from skidway.internal.v1 import metadata_pb2
from skidway.internal.v1 import peer_pb2 as pb
from skidway.wire.errors import Fault

_MAX_NAME_CHARACTERS = 300


def objection(message: pb.LinkRequest) -> str | None:
    """What is wrong with the message, if anything. Raft checks its own."""
    try:
        _require(message.sender >= 0 and message.incarnation != "", "it names no sender")
        _require_short(message.cluster_id, message.incarnation)
        match message.WhichOneof("body"):
            case "status":
                _check_status(message.status)
            case "request":
                _check_request(message.request)
            case "snapshot":
                _check_snapshot(message.snapshot, message.cluster_id)
    except NewerMetadata:
        return None  # The node stops for that, and says to upgrade.
    except (DecodeError, ValueError, NodeError, Fault) as error:
        return str(error)[:_MAX_NAME_CHARACTERS]
    return None


def _check_status(status: pb.Status) -> None:
    _require_short(status.address, status.kafka_address, status.rack, status.release)
    parse_address(status.address)
    if status.kafka_address:
        parse_address(status.kafka_address)
    _require(all(map(math.isfinite, (status.sent_at, *status.echoes.values()))), "a time in it is not a number")


def _check_request(request: pb.Request) -> None:
    _require(request.id != "", "the request has no id")
    _require_short(request.id)
    if request.HasField("create_topic") and request.create_topic.name not in INTERNAL_TOPICS:
        check_topic_name(request.create_topic.name)
    if request.HasField("allocate_producer_ids"):
        _require(request.allocate_producer_ids.count > 0, "it asks for no producer ids")


def _check_snapshot(data: bytes, cluster_id: str) -> None:
    _require(metadata_pb2.Change.FromString(data).cluster_id == cluster_id != "", "the snapshot is not its cluster's")
    decode_snapshot(data)


def _require_short(*names: str) -> None:
    _require(all(len(name) <= _MAX_NAME_CHARACTERS for name in names), "a name in it is too long")


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)
