"""What every client shares: the I/O thread, and the connections to brokers that live on it.

Application threads run `facade`, which turns one core into a blocking and an asyncio client, and the functions of
`io_thread` that hand work over. The I/O thread runs the rest: `cluster` (metadata, and which broker to ask), `link`
(one gRPC channel), `backoff` and `tasks`.
"""
