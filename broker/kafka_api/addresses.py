"""Where Kafka clients are sent."""

from __future__ import annotations

from skidway.broker.config import Address, parse_address
from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.session import Session
from skidway.broker.operations import Broker, BrokerState


def kafka_address(broker: Broker) -> Address | None:
    """None unless the broker is up and has the port."""
    is_reachable = broker.kafka_address and broker.state is not BrokerState.FENCED
    return parse_address(broker.kafka_address) if is_reachable else None


class LeaderHints:
    """The new leaders that one reply names (KIP-951), which saves the client a request for metadata."""

    __slots__ = ("_session", "endpoints")

    def __init__(self, session: Session) -> None:
        self._session = session
        self.endpoints: dict[int, tuple[int, str, int, str | None]] = {}
        """The node id, host, port and rack of each."""

    def leader(self, topic: str, partition: int, error: int) -> tuple[int, int] | None:
        """Its node id and leader epoch, if going there can cure the error."""
        if error not in (Error.NOT_LEADER_OR_FOLLOWER, Error.FENCED_LEADER_EPOCH):
            return None
        operations = self._session.operations
        found = operations.lookups.leader(self._session.caller, topic, partition)
        if found is None:
            return None
        broker, epoch = found
        address = kafka_address(broker)
        is_here = broker.node_id == operations.this_broker.config.node_id
        if address is None or (is_here and error == Error.NOT_LEADER_OR_FOLLOWER):
            return None
        self.endpoints[broker.node_id] = (broker.node_id, address.host, address.port, broker.rack or None)
        return broker.node_id, epoch
