"""The clients of a work queue.

The I/O thread runs `session` (the stream to a queue's dispatcher) and its two kinds: `taking` leases what one call asks
for, and `feed` keeps a worker's handlers supplied. The application's threads run `queue` and `worker` (the public
classes), `runners` (the loops around a handler) and `task`. Tasks cross in a deque each way, so there is no lock.
"""
