"""What every client shares: the I/O thread, the connections to brokers that live on it, and the process around it.

Application threads run `facade`, which turns one core into a blocking and an asyncio client, the functions of
`io_thread` that hand work over, and the hooks in `forking` and `exiting`. The I/O thread runs `cluster` (metadata, and
which broker to ask), `link` (one gRPC channel), `backoff` and `tasks`. The application's log handlers and callbacks run
on threads of their own: see `logs` and `callback_thread`. Any thread may use `latch` and `native`.

The I/O thread never runs the application's code and never waits for an application thread, except during a fork. So
whatever a signal handler, a log handler or a callback waits for, the I/O thread can still deliver it.
"""
