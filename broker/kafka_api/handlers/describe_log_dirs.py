"""DescribeLogDirs: the data directory of the broker that is asked, with the size of each replica."""

from __future__ import annotations

from skidway.broker.kafka_api.by_topic import by_topic
from skidway.broker.kafka_api.changes import admin_error
from skidway.broker.kafka_api.session import Session
from skidway.wire.errors import Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.describe_log_dirs import (
    DescribeLogDirsPartition,
    DescribeLogDirsRequest,
    DescribeLogDirsResponse,
    DescribeLogDirsResult,
    DescribeLogDirsTopic,
)


async def handle(session: Session, request: Request[DescribeLogDirsRequest]) -> DescribeLogDirsResponse:
    try:
        directory = await session.operations.placement.log_directory(session.caller, session.deadline())
    except Fault as fault:
        return DescribeLogDirsResponse(error_code=admin_error(fault))
    held, asked = directory.sizes, request.body.topics
    keys = held if asked is None else [(topic.topic, partition) for topic in asked for partition in topic.partitions]
    topics = await by_topic({key: held[key] for key in sorted(keys) if key in held}, DescribeLogDirsPartition)
    result = DescribeLogDirsResult(
        log_dir=directory.path,
        topics=[DescribeLogDirsTopic(*topic) for topic in topics],
        is_cordoned=directory.is_draining,
    )
    if directory.total_bytes:
        result.total_bytes, result.usable_bytes = directory.total_bytes, directory.free_bytes
    return DescribeLogDirsResponse(results=[result])
