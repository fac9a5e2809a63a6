"""What a request says of the transaction that its batches belong to. Their headers say the rest."""

from __future__ import annotations

from typing import NamedTuple

from skidway.coordinator.transactions import Protocol


class TransactionClaim(NamedTuple):
    transactional_id: str
    protocol: Protocol = Protocol.V2
    sequence_gaps: bool = False
