"""The transaction coordinator as pure logic: events and the time go in, replies and records to store come out."""

from skidway.coordinator.transactions.limits import (
    DEFAULT_TIMEOUT_MS,
    check_participants,
    check_transaction,
    check_transactional_id,
)
from skidway.coordinator.transactions.model import (
    Busy,
    Ending,
    NeedsProducerId,
    OldConnection,
    Outcome,
    Participant,
    Producer,
    Protocol,
    Transaction,
    TransactionState,
    TransactionView,
    Verified,
)
from skidway.coordinator.transactions.records import PROBE
from skidway.coordinator.transactions.shard import ENDINGS, Shard

__all__ = [
    "DEFAULT_TIMEOUT_MS",
    "ENDINGS",
    "PROBE",
    "Busy",
    "Ending",
    "NeedsProducerId",
    "OldConnection",
    "Outcome",
    "Participant",
    "Producer",
    "Protocol",
    "Shard",
    "Transaction",
    "TransactionState",
    "TransactionView",
    "Verified",
    "check_participants",
    "check_transaction",
    "check_transactional_id",
]
