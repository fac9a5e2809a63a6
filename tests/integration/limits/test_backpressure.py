"""A client that takes or gives more than the other end can handle costs bounded memory, and holds up nobody else."""

import itertools
import queue
import threading

from skidway.client import Admin
from skidway.v1 import broker_pb2 as pb
from skidway.v1 import group_pb2, group_pb2_grpc
from tests.chaos.servers import Servers
from tests.integration.broker.serving import Stubs, reason
from tests.integration.limits.lowered import MIB, batch_of, needs_proc, peak_memory, program
from tests.waiting import wait_for

pytestmark = needs_proc


class Endless:
    """The sending side of a stream. It repeats a request for as long as gRPC takes them, up to `most`."""

    def __init__(self, request, most, first=()):
        self.sent = 0
        self._requests = itertools.chain(first, itertools.repeat(request, most))
        self._closed = threading.Event()

    def __iter__(self):
        for request in self._requests:
            yield request
            self.sent += 1
        self._closed.wait(120)

    def close(self):
        self._closed.set()


def keep_busy(api, topic, rounds=100, **place):
    """Another client's writes and reads. They also give the broker ample turns to overreach, if it is going to."""
    for _ in range(rounds):
        offset = api.produce(topic, b"other", **place)[0].offset
        assert [record.value for record in api.fetch(topic, offset=offset, **place).records] == [b"other"]


def until_stalled(sender, api, topic, **place):
    def stalled():
        before = sender.sent
        keep_busy(api, topic, **place)
        return sender.sent == before

    wait_for(stalled, "the stream to stop taking requests")


def test_consumers_that_stop_reading(skidway_broker):
    with Stubs(skidway_broker.address) as api, Stubs(skidway_broker.address) as stuck:
        for _ in range(200):
            api.produce("t", bytes(1_000_000))
        before = peak_memory(skidway_broker.pid)
        fetches = Endless(pb.FetchStreamRequest(positions=[{"topic": "t"}]), 500)
        subscription = group_pb2.SubscribeRequest(subscription={"group": "g", "topics": ["t"]})
        subscribes = Endless(subscription, 1)
        fetching = stuck.broker.FetchStream(iter(fetches), timeout=120)
        subscribed = group_pb2_grpc.GroupServiceStub(stuck.channel).Subscribe(iter(subscribes), timeout=120)
        try:
            assert len(next(fetching).results[0].batches) > 2 * MIB  # So 1.5 GB have been asked for.
            next(subscribed)
            until_stalled(fetches, api, "other")
            keep_busy(api, "other")
            assert peak_memory(skidway_broker.pid) - before < 100 * MIB
            assert all(len(next(fetching).results[0].batches) > 2 * MIB for _ in range(20))
        finally:
            for call, sender in [(fetching, fetches), (subscribed, subscribes)]:
                call.cancel()
                sender.close()


_SLOW_DISK = """
import os, time
sync = os.fdatasync
def slow(descriptor):
    if "/logs/slow/" in os.readlink(f"/proc/self/fd/{descriptor}"):
        while not os.path.exists(%r):
            time.sleep(0.01)
    sync(descriptor)
os.fdatasync = slow
"""


def test_a_producer_faster_than_the_disk(tmp_path):
    caught_up = tmp_path / "caught-up"
    with Servers(tmp_path, 1, program=program({}, _SLOW_DISK % str(caught_up))) as servers:
        with Admin(servers.bootstrap) as admin:
            admin.create_topic("slow", config={"flush.messages": 1})
            admin.create_topic("other")
        request = pb.ProduceStreamRequest(timeout_ms=120_000)
        request.batches.add(topic="slow", batch=batch_of(bytes(1_000_000)))
        before, sender = peak_memory(servers.nodes[1].pid), Endless(request, 300)
        with Stubs(servers.bootstrap) as api, Stubs(servers.bootstrap) as fast:
            replies = fast.broker.ProduceStream(iter(sender), timeout=120)
            wait_for(lambda: sender.sent >= 64, "the stream to fill")
            until_stalled(sender, api, "other")
            assert sender.sent <= 64 + 8  # The requests that wait, and the 4 MiB that gRPC reads ahead.
            caught_up.touch()
            sender.close()
            assert sorted(reply.results[0].base_offset for reply in replies) == list(range(300))
        assert peak_memory(servers.nodes[1].pid) - before < 150 * MIB
        servers.check()


def test_a_producer_faster_than_the_leader_that_its_writes_are_forwarded_to(tmp_path):
    # The frozen leader must not be fenced meanwhile, nor its connection given up.
    patient = program(
        {"coordinator.controller.sessions.SESSION_TIMEOUT": 300},
        "import skidway.broker.peers.channels as n\n"
        "n._OPTIONS = tuple(o for o in n._OPTIONS if 'keepalive' not in o[0])",
    )
    with Servers(tmp_path, 3, program=patient) as servers:
        with Admin(servers.bootstrap) as admin:
            admin.create_topic("t", partitions=3, replicas=1)
            far, near, _ = (servers.nodes[p.leader] for p in admin.describe_topic("t").partitions)
        request = pb.ProduceStreamRequest(timeout_ms=120_000)
        for _ in range(8):
            request.batches.add(topic="t", partition=0, batch=batch_of(bytes(1_000_000)))
        with Stubs(near.address) as api, Stubs(near.address) as fast:
            api.produce("t", b"opens the stream to the leader", partition=0)
            far.freeze()
            before, sender = peak_memory(near.pid), Endless(request, 50)
            replies = fast.broker.ProduceStream(iter(sender), timeout=120)
            wait_for(lambda: sender.sent >= 4, "the queue to fill")
            until_stalled(sender, api, "t", partition=1)
            assert sender.sent <= 9  # One on its way, five queued, one waiting, and less than two in gRPC's buffers.
            assert peak_memory(near.pid) - before < 200 * MIB
            far.thaw()
            sender.close()
            offsets = [result.base_offset for reply in replies for result in reply.results]
            assert sorted(offsets) == list(range(1, 401))
        servers.check()


def the_one_refused(calls):
    ended = queue.SimpleQueue()
    for call in calls:
        call.add_done_callback(ended.put)
    error = ended.get(timeout=30).exception()
    assert error is not None, "a call ended without an error"
    assert reason(error) == "LIMIT_EXCEEDED"
    return error.details()


def test_one_waiting_fetch_or_subscription_too_many_is_refused(tmp_path):
    lowered = {
        "broker.node.partitions.MAX_WAITING_FETCHES": 3,
        "broker.gateway.subscribe.subscriptions.MAX_SUBSCRIPTIONS": 2,
    }
    with Servers(tmp_path, 1, program=program(lowered)) as servers, Stubs(servers.bootstrap) as api:
        with Admin(servers.bootstrap) as admin:
            admin.create_topic("t")
        fetches = [api.broker.Fetch.future(pb.FetchRequest(topic="t", max_wait_ms=60_000)) for _ in range(4)]
        assert "3 fetches are waiting" in the_one_refused(fetches)
        api.produce("t", b"wakes the rest")
        assert sum(call.exception(30) is None for call in fetches) == 3

        subscribe = group_pb2_grpc.GroupServiceStub(api.channel).Subscribe
        request = group_pb2.SubscribeRequest(subscription={"group": "g", "topics": ["t"]})
        # A subscription ends, without an error, as soon as its client closes the sending side.
        senders = [Endless(request, 1) for _ in range(3)]
        try:
            assert "2 subscriptions" in the_one_refused([subscribe(iter(sender)) for sender in senders])
        finally:
            for sender in senders:
                sender.close()
