"""How a client is told that there are no transactions."""

from __future__ import annotations

from skidway.broker.kafka_api.errors import Error, Refusal
from skidway.broker.kafka_api.session import Session

_REASON = "Skidway does not support transactions: remove transactional.id, and use enable.idempotence=true"


def refuse_transactions(session: Session, error: Error = Error.UNSUPPORTED_VERSION) -> Refusal:
    """Logged too, since not every client shows the text."""
    session.log_refusal("refused a Kafka client", _REASON)
    return Refusal(error, _REASON)
