"""The controller: pure decisions about brokers, topics and leaders, taken on the Raft leader."""
