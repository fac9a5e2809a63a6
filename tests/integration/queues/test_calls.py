"""`QueueService` on real brokers, from stubs, through any one of them."""

import time
import uuid
from contextlib import ExitStack

import pytest

from skidway.broker.testing import Cluster
from skidway.client import Admin, Producer
from skidway.v1 import queue_pb2 as pb
from skidway.v1.group_pb2 import EDGE_LATEST
from skidway.wire.records import decode_records
from tests.integration.console.test_http import samples
from tests.integration.groups.stubs import eventually, refused
from tests.integration.queues.stubs import QueueStubs, values, verdict


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("queues"), auto_create_topics=False) as running:
        yield running
        assert not [node for node in running.nodes.values() if '"exception"' in node.log()]


@pytest.fixture(scope="module")
def brokers(cluster):
    with ExitStack() as stack:
        yield [stack.enter_context(QueueStubs(node.address)) for node in cluster.nodes.values()]


@pytest.fixture(scope="module")
def admin(cluster):
    with Admin(cluster.address) as connected:
        yield connected


@pytest.fixture
def name(admin):
    """Of a new topic, and for its queue."""
    admin.create_topic(name := uuid.uuid4().hex[:12], partitions=1)
    return name


def headers(record):
    return {header.name: header.value.decode() for header in record.headers}


def test_before_the_first_queue_there_is_none(brokers):
    assert not brokers[0].queues.ListQueues(pb.ListQueuesRequest()).queues
    with refused("UNKNOWN_QUEUE", "there is no queue 'absent'"):
        brokers[1].take("absent")


def test_a_record_is_retried_dies_and_is_redriven_whichever_broker_is_asked(cluster, brokers, name):
    a, b, c = brokers
    a.produce(name, b"good", b"bad", key=b"k")
    assert b.create(name, attempts=2, backoff_ms=0).settings.dead_letters == f"{name}.dead"
    (first,) = c.take(name)
    assert (values(first), first.attempt, a.counts(name)) == ([b"good", b"bad"], 1, {"leased": 2})
    assert not a.settle(name, verdict(first, offsets=[0]), verdict(first, pb.OUTCOME_RETRY, [1])).stale
    (second,) = b.take(name)
    assert (values(second), second.attempt, second.id > first.id) == ([b"bad"], 2, True)
    (stale,) = c.settle(name, verdict(first)).stale
    assert (stale.finished, stale.lost) == ([0], [1])
    c.settle(name, verdict(second, pb.OUTCOME_RETRY, error="no such customer"))

    (letter,) = eventually(lambda: a.read_all(f"{name}.dead"))
    assert (letter.key, letter.value) == (b"k", b"bad")
    said = {key.removeprefix("__dlq.errors."): value for key, value in headers(letter).items() if "dlq" in key}
    place = {"topic": name, "partition": "0", "offset": "1"}
    assert said == place | {"group": name, "delivery.count": "2", "message": "no such customer"}
    dispatcher = cluster.nodes[a.describe(name).queue.dispatcher]
    measured = {(s.name, s.labels.get("event")): s.value for s in samples(dispatcher) if s.labels.get("queue") == name}
    assert (measured["skidway_queue_dead_records", None], measured["skidway_queue_events_total", "leased"]) == (1, 3)

    assert b.queues.RedriveQueue(pb.RedriveQueueRequest(name=name)).records == 1
    (again,) = a.take(name)
    assert (values(again), again.attempt, again.redriven) == ([b"bad"], 1, True)
    b.settle(name, verdict(again))
    assert (c.counts(name), c.describe(name).queue.dead, len(a.read_all(name))) == ({}, 0, 2)


@pytest.mark.parametrize("through", range(3))
def test_a_stream_gets_no_more_than_its_credit_and_gives_back_the_rest(brokers, name, through):
    stubs = brokers[through]
    stubs.create(name)
    send, replies = stubs.work(name, credit=3)
    assert next(replies).dispatcher == stubs.describe(name).queue.dispatcher
    stubs.produce(name, *(b"%d" % n for n in range(5)))
    (lease,) = next(replies).leases
    assert (values(lease), stubs.counts(name)) == ([b"0", b"1", b"2"], {"leased": 3, "ready": 2})
    given = [verdict(lease, offsets=[0]), verdict(lease, pb.OUTCOME_RELEASE, [1])]
    send(pb.WorkRequest(sequence=7, verdicts=given, extend=[lease.id, 1 << 40]))
    assert next(replies) == pb.WorkResponse(confirmed_sequence=7, ended_leases=[1 << 40])
    send(None)
    assert list(replies) == [pb.WorkResponse(last=True)]
    (rest,) = stubs.take(name)
    assert (values(rest), rest.attempt) == ([b"1", b"3", b"4"], 1)


def test_batches_hold_the_leased_records_alone_whatever_their_compression(cluster, brokers, name):
    with Producer(cluster.address, compression="zstd") as producer:
        producer.send_many(name, [b"%d" % n * 50 for n in range(10)]).result()
    brokers[0].create(name)
    request = pb.TakeRequest(worker={"queue": name, "batches": True}, max_records=4, max_wait_ms=10_000)
    leases = [stubs.queues.Take(request).leases[0] for stubs in brokers]
    found = [(record.offset, record.value) for lease in leases for record in decode_records(lease.batches)]
    assert found == [(n, b"%d" % n * 50) for n in range(10)]


def test_a_delayed_record_holds_up_its_own_key_alone(cluster, brokers, name):
    tomorrow = b"%d" % (time.time_ns() // 1_000_000 + 86_400_000)
    with Producer(cluster.address) as producer:
        producer.send(name, b"a1", key=b"a", headers=[("skidway-not-before", tomorrow)])
        producer.send_many(name, [b"a2", b"b1"], keys=[b"a", b"b"])
    stubs = brokers[0]
    stubs.create(name, key_order=True)
    assert values(*stubs.take(name)) == [b"b1"]
    assert stubs.counts(name) == {"ready": 1, "blocked": 1, "leased": 1, "waiting": 1, "delayed": 1}
    (stuck,) = stubs.describe(name).stuck_keys
    assert (stuck.key, stuck.behind, stuck.oldest.until_ms) == (b"a", 1, int(tomorrow))


def test_a_queue_is_paused_altered_exported_and_deleted(brokers, name):
    a, b, c = brokers
    a.produce(name, b"old")
    create = pb.CreateQueueRequest(name=name, settings={"topics": [name]}, start=EDGE_LATEST, paused=True)
    assert a.queues.CreateQueue(create).created
    a.produce(name, b"first", b"second")
    assert (b.counts(name), list(b.take(name, wait=0))) == ({"ready": 2}, [])
    altered = c.queues.AlterQueue(pb.AlterQueueRequest(name=name, paused=False, settings={"lease_ms": 60_000}))
    (lease,) = b.take(name)
    assert (altered.paused, lease.duration_ms, values(lease)) == (False, 60_000, [b"first", b"second"])
    b.settle(name, verdict(lease, offsets=[2]))
    listed = {queue.name: queue for queue in c.queues.ListQueues(pb.ListQueuesRequest()).queues}
    assert listed[name].counts.leased == 1

    exported = a.queues.ExportQueue(pb.ExportQueueRequest(name=name))
    _, replies = b.work(name, credit=1)
    next(replies)
    c.queues.DeleteQueue(pb.DeleteQueueRequest(name=name))
    with refused("UNKNOWN_QUEUE", "was deleted"):
        next(replies)
    b.queues.CreateQueue(pb.CreateQueueRequest(name=name, settings=exported.settings, progress=exported.progress))
    assert values(*a.take(name)) == [b"first"]


def test_a_wrong_request_is_refused_with_its_cause(brokers, admin, name):
    stubs = brokers[0]
    admin.create_topic(f"{name}-compacted", config={"cleanup.policy": "compact"})
    for code, says, settings in [
        ("UNKNOWN_TOPIC", "absent", {"topic": "absent"}),
        ("INVALID_TOPIC", "reserved", {"topic": "__skidway_queues"}),
        ("INVALID_ARGUMENT", "attempts is 0", {"attempts": 0}),
        ("INVALID_ARGUMENT", "its own dead-letter topic", {"dead_letters": name}),
        ("INVALID_ARGUMENT", "is compacted", {"dead_letters": f"{name}-compacted"}),
    ]:
        with refused(code, says):
            stubs.create(name, **settings)
    stubs.create(name)
    with refused("QUEUE_EXISTS"):
        stubs.create(name)
    with refused("INVALID_ARGUMENT", "key_order is fixed"):
        stubs.queues.AlterQueue(pb.AlterQueueRequest(name=name, settings={"key_order": True}))
    with refused("INVALID_ARGUMENT", "has no outcome"):
        stubs.settle(name, pb.Verdict(topic=name, lease_id=1, offsets=[0]))
    with refused("LIMIT_EXCEEDED", "100,000 leases"):
        stubs.settle(name, extend=range(100_001))
    for each in brokers:
        with refused("INVALID_ARGUMENT", "credit is -1"):
            next(each.work(name, credit=-1)[1])
    absurd = [-(2**63), -1, 2**63 - 1]
    (stale,) = stubs.settle(name, verdict(pb.Lease(id=1, topic=name), offsets=absurd)).stale
    assert (stale.finished, stale.lost) == ([], absurd)


def test_leases_and_verdicts_outlast_the_dispatcher(cluster, brokers, name):
    """The last, as it kills a broker."""
    brokers[0].produce(name, b"done", b"running", b"failed")
    brokers[0].create(name, backoff_ms=0)
    dispatcher = brokers[0].describe(name).queue.dispatcher
    stubs = brokers[dispatcher % 3]
    _, replies = stubs.work(name, credit=3)
    lease = next(reply.leases[0] for reply in replies if reply.leases)
    stubs.settle(name, verdict(lease, offsets=[0]), verdict(lease, pb.OUTCOME_RETRY, [2]))
    cluster.nodes[dispatcher].kill()
    with refused("OUTCOME_UNKNOWN", "open the stream again"):
        next(replies)
    assert not stubs.settle(name, verdict(lease, offsets=[1])).stale
    (again,) = stubs.take(name)
    assert (values(again), again.attempt) == ([b"failed"], 2)
