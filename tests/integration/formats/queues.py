"""The queue of the fixtures, which has a record in every state that is stored."""

from skidway.client import Producer
from skidway.v1 import queue_pb2 as pb
from tests.integration.queues.stubs import QueueStubs, values, verdict
from tests.waiting import wait_for

_DAY_MS = 86_400_000
_FAR_OFF = b"%d" % 2**45


def fill(broker, admin, timestamp_ms):
    """Returns the id of the lease that stays open."""
    admin.create_topic("jobs", config={"retention.ms": -1})
    with Producer(broker.address) as producer, QueueStubs(broker.address) as stubs:
        for value in (b"done", b"dead", b"running", b"failed", b"dying"):
            producer.send("jobs", value, key=value, timestamp_ms=timestamp_ms)
        producer.send("jobs", b"delayed", headers=[("skidway-not-before", _FAR_OFF)], timestamp_ms=timestamp_ms)
        producer.send("jobs", b"behind", key=b"running", timestamp_ms=timestamp_ms).result()
        stubs.create("jobs", key_order=True, lease_ms=_DAY_MS)
        assert stubs.counts("jobs")["delayed"] == 1
        (lease,) = stubs.take("jobs", worker="box")
        stubs.settle("jobs", verdict(lease, offsets=[0]), verdict(lease, pb.OUTCOME_REJECT, [1]))
        wait_for(lambda: stubs.read_all("jobs.dead"), "the dead letter")
        stubs.queues.AlterQueue(pb.AlterQueueRequest(name="jobs", paused=True))
        assert stubs.queues.RedriveQueue(pb.RedriveQueueRequest(name="jobs")).records == 1
        admin.alter_topic("jobs.dead", config={"max.message.bytes": 128})  # So that the next letter is refused.
        failed = verdict(lease, pb.OUTCOME_RETRY, [3], error="not yet")
        stubs.settle("jobs", failed, verdict(lease, pb.OUTCOME_REJECT, [4], error="never"))
    return lease.id


def check(broker, admin, lease_id):
    with QueueStubs(broker.address) as stubs:
        counts = stubs.counts("jobs")
        assert (counts["leased"], counts["dying"], counts["delayed"]) == (1, 1, 1)
        admin.alter_topic("jobs.dead", config={"max.message.bytes": 10_000})
        assert not stubs.settle("jobs", verdict(pb.Lease(id=lease_id, topic="jobs", offsets=[2]))).stale
        stubs.queues.AlterQueue(pb.AlterQueueRequest(name="jobs", paused=False))
        attempts = {}
        while len(attempts) < 3:
            attempts |= {value: lease.attempt for lease in stubs.take("jobs") for value in values(lease)}
        assert attempts == {b"dead": 1, b"failed": 2, b"behind": 1}
        (letter,) = wait_for(lambda: stubs.read_all("jobs.dead", offset=1), "the dead letter")
        assert (letter.value, letter.headers[-1].value) == (b"dying", b"never")
