"""One queue, "q", on one partition of the topic "t", with lists for logs and a clock that the test moves."""

from bisect import bisect_right
from collections import deque

from skidway.coordinator.queues import (
    Allowance,
    Budgets,
    Demand,
    Moment,
    QueueShard,
    ReadEnd,
    TopicInfo,
    Usage,
    split_batches,
    views,
)
from skidway.v1 import queue_pb2 as pb
from skidway.wire.batch import read_header, seal_batch, stamp
from skidway.wire.errors import Code, Fault
from skidway.wire.records import decode_records, encode_record

EPOCH_MS = 1_800_000_000_000
ACK, RETRY, REJECT, RELEASE = pb.OUTCOME_ACKNOWLEDGE, pb.OUTCOME_RETRY, pb.OUTCOME_REJECT, pb.OUTCOME_RELEASE


def batch(keys, not_before=None, value=b"v", **options):
    """A record for each key. `not_before` is in seconds on the harness's clock, or is the header's bytes."""
    if not isinstance(not_before, bytes | None):
        not_before = b"%d" % (EPOCH_MS + not_before * 1000)
    headers = [] if not_before is None else [("skidway-not-before", not_before)]
    body = b"".join(encode_record(delta, 0, key, value, headers) for delta, key in enumerate(keys))
    return seal_batch(body, len(keys), EPOCH_MS, EPOCH_MS, **options)


def offsets(grants):
    return [offset for grant in grants for offset in grant.offsets]


class Log:
    def __init__(self):
        self.batches, self.ends = [], []
        self.start = self.end = self.epoch = 0

    def append(self, data, times=1):
        for _ in range(times):
            self.batches.append(stamp(data, self.end, self.epoch))
            self.end = read_header(self.batches[-1]).next_offset
            self.ends.append(self.end)

    def read(self, offset, max_bytes):
        found, size = [], 0
        for index in range(bisect_right(self.ends, offset), len(self.batches)):
            size += len(self.batches[index])
            if found and size > max_bytes:
                break
            found.append(self.batches[index])
        return b"".join(found)

    def records(self):
        return decode_records(b"".join(self.batches))


class Harness:
    def __init__(self, budgets=None, retention_ms=-1, progress=None, log=None, **settings):
        self.budgets = budgets or Budgets()
        self.log, self.dead = log or Log(), Log()
        self.topics = {"t": TopicInfo("id-t", 1, retention_ms), "q.dead": TopicInfo("id-dead", 1)}
        self.takes_letters = True
        self.stored = []
        self.seconds = 0.0
        self.fail_over()
        request = pb.CreateQueueRequest(name="q", settings={"topics": ["t"], **settings}, progress=progress)
        self.shard.create(request, {}, {}, {("t", 0): self.log.end})
        self.run()

    @property
    def now(self):
        return Moment(self.seconds, EPOCH_MS + int(self.seconds * 1000))

    @property
    def queue(self):
        return self.shard.touch(self.shard.find("q"))

    def fail_over(self, keep=None):
        """To a dispatcher that finds the first `keep` records of the state log."""
        self.stored = self.stored[:keep]
        self.usage, self._reads = Usage(self.budgets), []
        self.shard = QueueShard(self.usage)
        for record in self.stored:
            self.shard.replay(record)
        deque(self.shard.load(self.topics, self.now), 0)

    def state(self):
        """As compaction leaves it."""
        return {key: value for key, value in dict(self.stored).items() if value is not None}

    def run(self):
        """Until nothing more happens at this time. Returns the grants."""
        grants = []
        while True:
            orders = self.shard.advance(self.now, Allowance())
            self.stored += self.shard.take().records
            grants += orders.grants
            for letters in orders.letters:
                self._write(letters)
            reads = self._reads + orders.reads
            self._reads = [read for read in reads if not self._answer(read)]
            if self.shard.advance_at() > self.seconds:
                return grants

    def wait(self, seconds):
        self.seconds += seconds
        return self.run()

    def take(self, count=10_000, worker="w"):
        self.run()
        demand = Demand(worker, records=count)
        self.queue.open(demand)
        grants = self.run()
        self.queue.close(demand)
        return grants

    def settle(self, grant, outcome=ACK, only=None, **fields):
        """Returns the offsets that were finished already, and those that were lost."""
        place = {"topic": grant.partition.topic, "lease_id": grant.lease_id}
        verdict = pb.Verdict(**place, offsets=grant.offsets if only is None else only, outcome=outcome, **fields)
        stale = self.queue.settle([verdict], "", self.now)
        return (list(stale[0].finished), list(stale[0].lost)) if stale else ([], [])

    def drain(self):
        """Acknowledges all that can be had, and returns the offsets."""
        done = []
        while grants := self.take():
            for grant in grants:
                self.settle(grant)
            done += offsets(grants)
        return done

    def view(self):
        self.run()
        return views.view(self.queue, self.now)

    def letters(self):
        return [{name.rpartition(".")[2]: value.decode() for name, value in r.headers} for r in self.dead.records()]

    def _write(self, letters):
        if self.takes_letters:
            self.dead.append(letters.build(self.now.wall_ms))
            self.queue.letters_written(letters)
        else:
            self.queue.letters.failed(letters, Fault(Code.NO_LEADER, "it has no leader"), self.seconds)

    def _answer(self, read):
        """False if it has to wait."""
        log = self.dead if read.partition.redriven else self.log
        batches, fault = b"", None
        if read.partition.closed:
            return True
        if not log.start <= read.offset <= log.end:
            fault = Fault(Code.OFFSET_OUT_OF_RANGE, "the offset is outside the log")
        else:
            batches = log.read(read.offset, read.max_bytes)
            if not (batches or read.needs_answer or log.start > read.partition.log_start):
                return False
        self.shard.touch(self.queue)
        chunks = split_batches(batches, read.offset, read.end, self.budgets.page_offsets, read.reading)
        read.reader.absorb(read, chunks, self.now)
        read.reader.end(read, ReadEnd(bool(batches), log.start, log.end, None, fault), self.seconds)
        return True
