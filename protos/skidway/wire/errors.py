"""The one table of error codes, and the exception that carries a code through the broker."""

from __future__ import annotations

from enum import IntEnum

from skidway.v1 import errors_pb2 as pb

ERROR_DOMAIN = "skidway"


class Code(IntEnum):
    """`skidway.v1.ErrorCode`, whose comments give each meaning."""

    INTERNAL = pb.ERROR_CODE_INTERNAL
    INVALID_ARGUMENT = pb.ERROR_CODE_INVALID_ARGUMENT
    TIMED_OUT = pb.ERROR_CODE_TIMED_OUT
    UNAVAILABLE = pb.ERROR_CODE_UNAVAILABLE
    LIMIT_EXCEEDED = pb.ERROR_CODE_LIMIT_EXCEEDED
    OUTCOME_UNKNOWN = pb.ERROR_CODE_OUTCOME_UNKNOWN
    UNKNOWN_TOPIC = pb.ERROR_CODE_UNKNOWN_TOPIC
    UNKNOWN_PARTITION = pb.ERROR_CODE_UNKNOWN_PARTITION
    TOPIC_EXISTS = pb.ERROR_CODE_TOPIC_EXISTS
    INVALID_TOPIC = pb.ERROR_CODE_INVALID_TOPIC
    INVALID_CONFIG = pb.ERROR_CODE_INVALID_CONFIG
    INVALID_PARTITIONS = pb.ERROR_CODE_INVALID_PARTITIONS
    INVALID_REPLICAS = pb.ERROR_CODE_INVALID_REPLICAS
    NOT_LEADER = pb.ERROR_CODE_NOT_LEADER
    NO_LEADER = pb.ERROR_CODE_NO_LEADER
    NOT_ENOUGH_REPLICAS = pb.ERROR_CODE_NOT_ENOUGH_REPLICAS
    OFFSET_OUT_OF_RANGE = pb.ERROR_CODE_OFFSET_OUT_OF_RANGE
    OFFSET_NOT_AVAILABLE = pb.ERROR_CODE_OFFSET_NOT_AVAILABLE
    STORAGE_FAILED = pb.ERROR_CODE_STORAGE_FAILED
    LOG_DAMAGED = pb.ERROR_CODE_LOG_DAMAGED
    LOG_TRUNCATED = pb.ERROR_CODE_LOG_TRUNCATED
    RECORD_TOO_LARGE = pb.ERROR_CODE_RECORD_TOO_LARGE
    CORRUPT_BATCH = pb.ERROR_CODE_CORRUPT_BATCH
    INVALID_RECORD = pb.ERROR_CODE_INVALID_RECORD
    INVALID_TIMESTAMP = pb.ERROR_CODE_INVALID_TIMESTAMP
    OUT_OF_ORDER_SEQUENCE = pb.ERROR_CODE_OUT_OF_ORDER_SEQUENCE
    STALE_PRODUCER_EPOCH = pb.ERROR_CODE_STALE_PRODUCER_EPOCH
    NOT_COORDINATOR = pb.ERROR_CODE_NOT_COORDINATOR
    COORDINATOR_LOADING = pb.ERROR_CODE_COORDINATOR_LOADING
    UNKNOWN_GROUP = pb.ERROR_CODE_UNKNOWN_GROUP
    FENCED_MEMBER = pb.ERROR_CODE_FENCED_MEMBER
    GROUP_NOT_EMPTY = pb.ERROR_CODE_GROUP_NOT_EMPTY
    INSTANCE_IN_USE = pb.ERROR_CODE_INSTANCE_IN_USE
    GROUP_PROTOCOL_MISMATCH = pb.ERROR_CODE_GROUP_PROTOCOL_MISMATCH
    UNAUTHENTICATED = pb.ERROR_CODE_UNAUTHENTICATED
    PERMISSION_DENIED = pb.ERROR_CODE_PERMISSION_DENIED
    UNKNOWN_USER = pb.ERROR_CODE_UNKNOWN_USER
    USER_EXISTS = pb.ERROR_CODE_USER_EXISTS
    PRODUCER_FENCED = pb.ERROR_CODE_PRODUCER_FENCED
    TRANSACTION_ABORTED = pb.ERROR_CODE_TRANSACTION_ABORTED
    INVALID_TRANSACTION_STATE = pb.ERROR_CODE_INVALID_TRANSACTION_STATE
    TRANSACTION_BUSY = pb.ERROR_CODE_TRANSACTION_BUSY
    UNKNOWN_TRANSACTIONAL_ID = pb.ERROR_CODE_UNKNOWN_TRANSACTIONAL_ID
    INVALID_TRANSACTION_TIMEOUT = pb.ERROR_CODE_INVALID_TRANSACTION_TIMEOUT
    UNSTABLE_OFFSETS = pb.ERROR_CODE_UNSTABLE_OFFSETS
    UNKNOWN_QUEUE = pb.ERROR_CODE_UNKNOWN_QUEUE
    QUEUE_EXISTS = pb.ERROR_CODE_QUEUE_EXISTS
    TOPIC_MIRRORED = pb.ERROR_CODE_TOPIC_MIRRORED
    NOT_MIRRORED = pb.ERROR_CODE_NOT_MIRRORED
    MIRROR_FENCED = pb.ERROR_CODE_MIRROR_FENCED
    MIRROR_OUT_OF_STEP = pb.ERROR_CODE_MIRROR_OUT_OF_STEP
    INVALID_ASSIGNMENT = pb.ERROR_CODE_INVALID_ASSIGNMENT

    @property
    def retriable(self) -> bool:
        """Whether the same request may succeed later with nobody doing anything about it."""
        return self in _RETRIABLE

    @property
    def outcome_unknown(self) -> bool:
        """Whether a write that failed this way may still have taken effect."""
        return self in _OUTCOME_UNKNOWN


_OUTCOME_UNKNOWN = frozenset({Code.INTERNAL, Code.TIMED_OUT, Code.OUTCOME_UNKNOWN})
_RETRIABLE = frozenset(
    {
        Code.TIMED_OUT,
        Code.UNAVAILABLE,
        Code.OUTCOME_UNKNOWN,
        Code.NOT_LEADER,
        Code.NO_LEADER,
        Code.NOT_ENOUGH_REPLICAS,
        Code.OFFSET_NOT_AVAILABLE,
        Code.STORAGE_FAILED,
        Code.NOT_COORDINATOR,
        Code.COORDINATOR_LOADING,
        Code.TRANSACTION_BUSY,
        Code.UNSTABLE_OFFSETS,
    }
)


class Fault(Exception):
    """An operating error. Its message says what happened, to what, and what to do."""

    def __init__(self, code: Code, message: str, *, outcome_unknown: bool = False) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self._earlier_try_in_doubt = outcome_unknown

    @property
    def outcome_unknown(self) -> bool:
        """True with any code if an earlier try of the same write may have taken effect."""
        return self._earlier_try_in_doubt or self.code in _OUTCOME_UNKNOWN

    def __str__(self) -> str:
        return self.message

    def to_proto(self) -> pb.Error:
        code = pb.ErrorCode.ValueType(self.code)
        return pb.Error(code=code, message=self.message, outcome_unknown=self.outcome_unknown)

    @staticmethod
    def from_proto(error: pb.Error) -> Fault:
        try:
            return Fault(Code(error.code), error.message, outcome_unknown=error.outcome_unknown)
        except ValueError:  # A code from a newer broker.
            return Fault(Code.INTERNAL, error.message)
