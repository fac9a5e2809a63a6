"""Work queues: runs `coordinator.queues` on the coordinator runtime, and gets each request to its queue's dispatcher.

A dispatcher reads and writes partitions on any broker, which is why it lives in the gateway.

- `requests` and `work_stream` answer here or forward. `workers` and `management` run on the dispatcher's node.
- `dispatchers` keeps a `Dispatcher` for each partition of the state topic that this node leads.
- `dispatcher` drives one shard in rounds, and `fetchers` reads for it.
"""
