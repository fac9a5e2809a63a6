"""The producer.

Application threads run `producer` (the public classes), `core` (sends that have to wait), `rows` (the arguments of
`send_many`), `accumulator` (records into batches, through `appender` or its compiled twin) and `delivery` (the
handles). The I/O thread runs `sender` (which batch goes when), `partition_queue` (order and retries) and `in_flight`
(unanswered requests), and also the backlog, flush and close of `core`. The two sides meet in the accumulator, under its
lock, and in each `batch`. Each producer has one more thread for the callbacks of its deliveries, once it has any.

`transaction_block` is the application's `with` block, and `transactions` calls the coordinator from the I/O thread.
"""
