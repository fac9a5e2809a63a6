"""The consumer.

The application's thread runs `consumer` (the public classes), `core` (polls, callbacks, seeks and closing), `decoding`,
`values` (the application's `decode`), `batching` with `record_batch` (for `poll_batch`), and `progress` with `caller`
(which records are finished). The I/O thread runs `topics` (which topics the `selection` comes to), `session` (which
partitions, and where each begins), `fetcher`, `epochs`, `membership` (heartbeats and commits) and `commit_barrier`. The
two sides meet in `subscription`.
"""
