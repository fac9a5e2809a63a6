"""The exceptions that users see, and the one place where a broker's error becomes one of them."""

from __future__ import annotations

from skidway.wire.errors import Code, Fault
from skidway.wire.records import Record


class SkidwayError(Exception):
    """The base of every error that the client raises. The message says what happened, to what, and what to do.

    Attributes:
        code: The broker's name for the cause, such as "UNKNOWN_TOPIC", or None if the client found the fault itself.
        outcome_unknown: For a write, True if it may have taken effect and False if it certainly did not.
    """

    def __init__(self, message: str, *, code: str | None = None, outcome_unknown: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.outcome_unknown = outcome_unknown


class InvalidArgumentError(SkidwayError, ValueError):
    """An argument, name or setting is not allowed. Nothing was changed."""


class UnavailableError(SkidwayError):
    """No broker could be reached, or the cluster could not do the work in the time allowed."""


class ClosedError(SkidwayError):
    """The client was closed."""


class ForkError(SkidwayError):
    """The client cannot work in this process because of a fork."""


class UnknownTopicError(SkidwayError):
    """The topic or partition does not exist, or the topic was deleted while in use."""


class TopicMirroredError(SkidwayError):
    """The topic is a mirror's copy, and takes no other writes until it is promoted."""


class TopicExistsError(SkidwayError):
    """A topic with this name exists."""


class InvalidRecordError(InvalidArgumentError):
    """The topic cannot take this record. It was not written."""


class RecordTooLargeError(InvalidRecordError):
    """The record is larger than the topic's max.message.bytes. It was not written."""


class BufferFullError(SkidwayError):
    """The producer's buffer had no room for the record. It was not written."""


class DeliveryError(SkidwayError):
    """Some records failed since the last flush. `__cause__` is the first of their errors.

    Attributes:
        not_written: How many records certainly were not written.
        unknown: How many may or may not have been.
    """

    not_written: int
    unknown: int


class OffsetOutOfRangeError(SkidwayError):
    """An offset lies outside its partition's log."""


class RecordsDeletedError(OffsetOutOfRangeError):
    """Retention deleted records before the consumer read them.

    Attributes:
        topic: The topic.
        partition: The partition.
        offset: The consumer's position, which is the first offset that is gone.
        missing: How many offsets are gone. The log now starts at `offset + missing`.
    """

    topic: str
    partition: int
    offset: int
    missing: int


class LogTruncatedError(OffsetOutOfRangeError):
    """Records that the consumer has read are no longer in the log, as after a forced election.

    Attributes:
        topic: The topic.
        partition: The partition.
        offset: The first offset whose record is lost. Others may have taken the offsets from here on.
    """

    topic: str
    partition: int
    offset: int


class LogDamagedError(SkidwayError):
    """Stored records are damaged and cannot be read."""


class DecodeError(SkidwayError):
    """A consumer's `decode` function raised for a record. `__cause__` is what it raised.

    Attributes:
        topic: The topic.
        partition: The partition.
        offset: The record's offset, which is the consumer's position.
        record: The record, with its value as bytes.
    """

    topic: str
    partition: int
    offset: int
    record: Record


class UnknownGroupError(SkidwayError):
    """No group has this name."""


class GroupInUseError(SkidwayError):
    """Live members of the group stand in the way."""


class FencedError(SkidwayError):
    """Another client has taken this one's place.

    A consumer no longer owns the partition that it tried to commit, and polling joins the group again. A producer has
    lost its transactional id, and must be closed. A task's lease ran out before it was finished.
    """


class TransactionAbortedError(SkidwayError):
    """Nothing of the transaction took effect, and its consumer was rolled back. The next transaction can begin."""


class UnknownTransactionError(SkidwayError):
    """No producer has used this transactional id, or not for a long time."""


class UnknownQueueError(SkidwayError):
    """No queue has this name."""


class QueueExistsError(SkidwayError):
    """A queue with this name exists."""


class AuthenticationError(SkidwayError):
    """The client and the brokers do not trust each other: TLS failed, or the credentials are missing or wrong."""


class PermissionDeniedError(SkidwayError):
    """The user lacks a permission, which the message names. Nothing was changed."""


class UnknownUserError(SkidwayError):
    """No user has this name."""


class UserExistsError(SkidwayError):
    """A user with this name exists."""


_CLASSES: dict[Code, type[SkidwayError]] = {
    Code.INVALID_ARGUMENT: InvalidArgumentError,
    Code.INVALID_TOPIC: InvalidArgumentError,
    Code.INVALID_CONFIG: InvalidArgumentError,
    Code.INVALID_PARTITIONS: InvalidArgumentError,
    Code.INVALID_REPLICAS: InvalidArgumentError,
    Code.INVALID_ASSIGNMENT: InvalidArgumentError,
    Code.UNKNOWN_TOPIC: UnknownTopicError,
    Code.UNKNOWN_PARTITION: UnknownTopicError,
    Code.TOPIC_EXISTS: TopicExistsError,
    Code.OFFSET_OUT_OF_RANGE: OffsetOutOfRangeError,
    Code.LOG_DAMAGED: LogDamagedError,
    Code.RECORD_TOO_LARGE: RecordTooLargeError,
    Code.INVALID_RECORD: InvalidRecordError,
    Code.INVALID_TIMESTAMP: InvalidRecordError,
    Code.UNKNOWN_GROUP: UnknownGroupError,
    Code.FENCED_MEMBER: FencedError,
    Code.GROUP_NOT_EMPTY: GroupInUseError,
    Code.INSTANCE_IN_USE: GroupInUseError,
    Code.GROUP_PROTOCOL_MISMATCH: GroupInUseError,
    Code.PRODUCER_FENCED: FencedError,
    Code.TRANSACTION_ABORTED: TransactionAbortedError,
    Code.UNKNOWN_TRANSACTIONAL_ID: UnknownTransactionError,
    Code.INVALID_TRANSACTION_TIMEOUT: InvalidArgumentError,
    Code.UNKNOWN_QUEUE: UnknownQueueError,
    Code.QUEUE_EXISTS: QueueExistsError,
    Code.TOPIC_MIRRORED: TopicMirroredError,
    Code.NOT_MIRRORED: InvalidArgumentError,
    Code.MIRROR_FENCED: FencedError,
    Code.UNAUTHENTICATED: AuthenticationError,
    Code.PERMISSION_DENIED: PermissionDeniedError,
    Code.UNKNOWN_USER: UnknownUserError,
    Code.USER_EXISTS: UserExistsError,
}


def from_fault(fault: Fault, message: str | None = None, *, outcome_unknown: bool = False) -> SkidwayError:
    """The error to show for a fault, with the fault's own message unless another is given."""
    kind = _CLASSES.get(fault.code, UnavailableError if fault.code.retriable else SkidwayError)
    return kind(message or fault.message, code=fault.code.name, outcome_unknown=outcome_unknown)


def worth_retrying(fault: Fault) -> bool:
    """For a leader's answer. It may not have heard of a new topic yet, so metadata decides whether one is gone."""
    return fault.code.retriable or fault.code in (Code.UNKNOWN_TOPIC, Code.UNKNOWN_PARTITION)


def fresh(error: SkidwayError) -> SkidwayError:
    """A copy to raise, because one exception raised many times collects every traceback."""
    copy = type(error)(*error.args)
    copy.__dict__.update(error.__dict__)
    if error.__cause__ is not None:
        copy.__cause__ = error.__cause__
    return copy
