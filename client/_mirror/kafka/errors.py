"""What Kafka's error codes mean to a mirror."""

from __future__ import annotations

from skidway.client._errors import UnavailableError, from_fault
from skidway.wire.errors import Code, Fault

OFFSET_OUT_OF_RANGE = 1
UNKNOWN_TOPIC = 3
UNKNOWN_GROUP = 69

_KNOWN = {
    2: (Code.LOG_DAMAGED, "its stored records are damaged"),
    UNKNOWN_TOPIC: (Code.UNAVAILABLE, "the broker does not know the topic"),
    5: (Code.UNAVAILABLE, "there is no leader"),
    6: (Code.UNAVAILABLE, "its leader has changed"),
    14: (Code.UNAVAILABLE, "the coordinator is loading"),
    15: (Code.UNAVAILABLE, "there is no coordinator"),
    16: (Code.UNAVAILABLE, "the coordinator has changed"),
    29: (Code.PERMISSION_DENIED, "the user needs Read and DescribeConfigs on the topic"),
    30: (Code.PERMISSION_DENIED, "the user needs Describe on the group"),
    31: (Code.PERMISSION_DENIED, "the user needs Describe on the cluster"),
    35: (Code.INVALID_ARGUMENT, "this release of Kafka does not support the request"),
    76: (Code.INVALID_ARGUMENT, "this release of Kafka cannot send records that are compressed with zstd"),
    88: (Code.UNAVAILABLE, "an open transaction may yet change the commits"),
    100: (Code.UNAVAILABLE, "the broker does not know the topic's id"),
}


def fault_of(number: int) -> Fault:
    """Nearly all the others pass with time. One that does not is reported for as long as it lasts."""
    return Fault(*_KNOWN.get(number, (Code.UNAVAILABLE, f"Kafka answered with error {number}")))


def raise_for(number: int, action: str) -> None:
    """`action` is as in "cannot <action>"."""
    if number:
        fault = fault_of(number)
        if fault.code.retriable:
            raise UnavailableError(f"cannot {action}: {fault}")
        raise from_fault(fault, f"Cannot {action}: {fault}.")
