"""A node's two parts in transactions: it coordinates some transactional ids, and its partitions and groups take part.

- `TransactionCoordinator` runs the pure logic on the partitions of the transactions topic that this node leads.
- `MarkerSender` tells a decision to its participants, until all of them have replicated it.
- `Verifier` holds a transaction's first batches for a partition until the coordinator has confirmed that it takes part.
- `Participants` writes markers here, and finds the transactions that are open or hang here.
- `TransactionPeers` carries what these ask of each other, to another node or to this one.
"""
