"""The parts of one node that deal with transactions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from skidway.broker.node.transactions.coordinator import TransactionCoordinator
from skidway.broker.node.transactions.participants import Participants
from skidway.broker.node.transactions.peers import TransactionPeers
from skidway.broker.node.transactions.verification import Verifier

if TYPE_CHECKING:
    from skidway.broker.node.node import Node


class Transactions:
    def __init__(self, node: Node) -> None:
        self.peers = TransactionPeers(node)
        self.coordinator = TransactionCoordinator(node, self.peers)
        self.participants = Participants(node, self.peers)
        self.verifier = Verifier(node, self.peers)
