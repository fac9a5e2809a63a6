"""How a client is told that there are no transactions."""

from __future__ import annotations

import structlog

from skidway.broker.kafka_api.errors import Error, Refusal
from skidway.broker.kafka_api.session import Session

_REASON = "Skidway does not support transactions: remove transactional.id, and use enable.idempotence=true"

log = structlog.get_logger()


def refuse_transactions(session: Session, error: Error = Error.UNSUPPORTED_VERSION) -> Refusal:
    """Logged too, since not every client shows the text."""
    log.warning("refused a Kafka client", client=session.host, reason=_REASON)
    return Refusal(error, _REASON)
