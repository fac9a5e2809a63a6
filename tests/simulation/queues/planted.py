"""Real bugs in queues, each patched in for the length of one test, to show that the checker can fail."""

import math

from skidway.broker.gateway.queues import fetchers
from skidway.broker.gateway.queues.dispatcher import Dispatcher
from skidway.coordinator.queues import Orders, records, verdicts
from skidway.coordinator.queues.bitmaps import offsets_of
from skidway.coordinator.queues.partition import QueuePartition
from skidway.coordinator.queues.shard import QueueShard
from skidway.internal.v1 import queue_state_pb2 as stored
from tests.simulation.planted import wrap


def store_the_cursor_before_its_pages(patch):
    def is_page(record):
        return stored.QueueKey.FromString(record.key[1:]).HasField("page")

    wrap(patch, records, "changes", lambda original, queue: sorted(original(queue), key=is_page))


def confirm_a_verdict_before_replication(patch):
    async def await_replication(original, self):
        self._answer([call for call in self._in_round if getattr(call.result, "stale", None) == []])
        self._answer([call for call in self._in_round if "settle.<locals>.finish" in repr(call.event)])
        await original(self)

    wrap(patch, Dispatcher, "_await_replication", await_replication)


def deliver_before_replication(patch):
    def advance(original, self, calls):
        orders = original(self, calls)
        self._deliver(Orders(grants=orders.grants))
        if orders.grants:
            self._answer(calls)
        orders.grants = []
        return orders

    wrap(patch, Dispatcher, "_play", advance)


def forget_leases_on_failover(patch):
    def load_run(original, page, run, mask, now):
        if run.state == stored.STORED_RUN_STATE_LEASED:
            run.state, run.lease_id = stored.STORED_RUN_STATE_UNSPECIFIED, 0
        original(page, run, mask, now)

    wrap(patch, records, "_load_run", load_run)


def let_a_retry_unblock_its_key(patch):
    def retry(original, backlog, lease, mask, *arguments):
        original(backlog, lease, mask, *arguments)
        if (keys := lease.page.partition.keys) is not None:
            keys.finished(offsets_of(mask, lease.page.base), touched := {})
            for page in touched:
                backlog.refresh(page)

    wrap(patch, verdicts, "_retry", retry)


def do_not_store_the_time_of_a_retry(patch):
    def load_run(original, page, run, mask, now):
        run.retry_ms = 0
        original(page, run, mask, now)

    wrap(patch, records, "_load_run", load_run)


def finish_before_the_dead_letter_is_appended(patch):
    async def write_letters(original, self, queue, letters):
        self.submit(lambda now: self.shard.touch(queue).letters_written(letters), is_question=False)
        await original(self, queue, letters)

    wrap(patch, Dispatcher, "_write_letters", write_letters)


def read_to_the_high_watermark(patch):
    wrap(patch, fetchers, "_position", lambda original, read: original(read)._replace(committed=False))


def let_the_cursor_wait_for_a_delay(patch):
    def pass_over(original, self, chunk, now):
        if not self.tally.delayed:
            original(self, chunk, now)

    def budget_stop(original, self):
        return original(self) or int(self.tally.delayed > 0)

    wrap(patch, QueuePartition, "pass_over", pass_over)
    wrap(patch, QueuePartition, "budget_stop", budget_stop)


def store_an_empty_page_in_place_of_a_tombstone(patch):
    def page_record(original, partition, base):
        record = original(partition, base)
        return record._replace(value=record.value or b"\x01")

    wrap(patch, records, "page_record", page_record)


def ignore_the_budget_for_pages(patch):
    def add(original, self, *arguments):
        queue = original(self, *arguments)
        queue.backlog.usage.pages.limit = queue.backlog.usage.pages.shared.limit = math.inf
        return queue

    wrap(patch, QueueShard, "_add", add)
