"""Consumer groups as pure logic: events and the time go in, replies and records to store come out."""

from skidway.coordinator.groups.limits import (
    check_group_name,
    check_heartbeat,
    processing_timeout_ms,
    session_timeout_ms,
)
from skidway.coordinator.groups.model import (
    Assigned,
    Assignment,
    GroupState,
    GroupView,
    Heartbeat,
    MemberView,
    Offset,
    OpenInGroup,
    Partition,
    PartitionView,
    Summary,
    TopicShape,
    Verification,
)
from skidway.coordinator.groups.pending import stability_key
from skidway.coordinator.groups.records import PROBE
from skidway.coordinator.groups.shard import Shard

__all__ = [
    "PROBE",
    "Assigned",
    "Assignment",
    "GroupState",
    "GroupView",
    "Heartbeat",
    "MemberView",
    "Offset",
    "OpenInGroup",
    "Partition",
    "PartitionView",
    "Shard",
    "Summary",
    "TopicShape",
    "Verification",
    "check_group_name",
    "check_heartbeat",
    "processing_timeout_ms",
    "session_timeout_ms",
    "stability_key",
]
