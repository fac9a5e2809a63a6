"""One running node, on one event loop: its place in the cluster, its replicas, and its reads and writes.

It carries out what `replication` and `coordinator` decide, and reaches the world only through its `Environment`. It
checks no permissions: requests come to it through `operations`.
"""
