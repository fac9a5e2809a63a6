"""The consumer.

The application's thread runs `consumer` (the public classes) and `core` (decoding, callbacks, and which records are
finished). The I/O thread runs `session` (which partitions, and where each begins), `fetcher` and `membership`
(heartbeats and commits). The two sides meet in `subscription`.
"""
