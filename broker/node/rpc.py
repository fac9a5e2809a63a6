"""The requests that one node makes of another and waits to have answered, whatever transport carries them.

Most are methods of the public API, so a broker of any release serves them; those of transactions need feature level 2.
A node sets `leader_only` in what it forwards, so that no request makes a second hop.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from google.protobuf.message import Message

from skidway.broker.replication.replicate_reply import ReplicateReply
from skidway.v1 import admin_pb2, broker_pb2, group_pb2, queue_pb2, replication_pb2

Request = TypeVar("Request", bound=Message)
Reply = TypeVar("Reply")


@dataclass(frozen=True)
class Method(Generic[Request, Reply]):
    service: str
    name: str
    request_type: type[Request]
    decode_reply: Callable[[bytes], Reply]
    package: str = "skidway.v1"


# For `Network.call`.
LIST_OFFSETS = Method(
    "BrokerService", "ListOffsets", broker_pb2.ListOffsetsRequest, broker_pb2.ListOffsetsResponse.FromString
)
HEARTBEAT = Method("GroupService", "Heartbeat", group_pb2.HeartbeatRequest, group_pb2.HeartbeatResponse.FromString)
COMMIT = Method("GroupService", "Commit", group_pb2.CommitRequest, group_pb2.CommitResponse.FromString)
LIST_COMMITS = Method(
    "GroupService", "ListCommits", group_pb2.ListCommitsRequest, group_pb2.ListCommitsResponse.FromString
)
LIST_GROUPS = Method("AdminService", "ListGroups", admin_pb2.ListGroupsRequest, admin_pb2.ListGroupsResponse.FromString)
DESCRIBE_GROUP = Method(
    "AdminService", "DescribeGroup", admin_pb2.DescribeGroupRequest, admin_pb2.DescribeGroupResponse.FromString
)
SEEK_GROUP = Method("AdminService", "SeekGroup", admin_pb2.SeekGroupRequest, admin_pb2.SeekGroupResponse.FromString)
DELETE_GROUP = Method(
    "AdminService", "DeleteGroup", admin_pb2.DeleteGroupRequest, admin_pb2.DeleteGroupResponse.FromString
)
DELETE_RECORDS = Method(
    "AdminService", "DeleteRecords", admin_pb2.DeleteRecordsRequest, admin_pb2.DeleteRecordsResponse.FromString
)
TAKE = Method("QueueService", "Take", queue_pb2.TakeRequest, queue_pb2.TakeResponse.FromString)
SETTLE = Method("QueueService", "Settle", queue_pb2.SettleRequest, queue_pb2.SettleResponse.FromString)
CREATE_QUEUE = Method(
    "QueueService", "CreateQueue", queue_pb2.CreateQueueRequest, queue_pb2.CreateQueueResponse.FromString
)
LIST_QUEUES = Method("QueueService", "ListQueues", queue_pb2.ListQueuesRequest, queue_pb2.ListQueuesResponse.FromString)
DESCRIBE_QUEUE = Method(
    "QueueService", "DescribeQueue", queue_pb2.DescribeQueueRequest, queue_pb2.DescribeQueueResponse.FromString
)
ALTER_QUEUE = Method("QueueService", "AlterQueue", queue_pb2.AlterQueueRequest, queue_pb2.AlterQueueResponse.FromString)
REDRIVE_QUEUE = Method(
    "QueueService", "RedriveQueue", queue_pb2.RedriveQueueRequest, queue_pb2.RedriveQueueResponse.FromString
)
DELETE_QUEUE = Method(
    "QueueService", "DeleteQueue", queue_pb2.DeleteQueueRequest, queue_pb2.DeleteQueueResponse.FromString
)
EXPORT_QUEUE = Method(
    "QueueService", "ExportQueue", queue_pb2.ExportQueueRequest, queue_pb2.ExportQueueResponse.FromString
)

# For `Network.open_stream`.
PRODUCE_STREAM = Method(
    "BrokerService", "ProduceStream", broker_pb2.ProduceStreamRequest, broker_pb2.ProduceStreamResponse.FromString
)
FETCH_STREAM = Method(
    "BrokerService", "FetchStream", broker_pb2.FetchStreamRequest, broker_pb2.FetchStreamResponse.FromString
)
WORK = Method("QueueService", "Work", queue_pb2.WorkRequest, queue_pb2.WorkResponse.FromString)
REPLICATE = Method("ReplicationService", "Replicate", replication_pb2.ReplicateRequest, ReplicateReply.decode)
