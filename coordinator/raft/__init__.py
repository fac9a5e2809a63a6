"""Raft for the cluster's metadata: PySyncObj behind a layer that makes it safe. See docs/raft.md."""
