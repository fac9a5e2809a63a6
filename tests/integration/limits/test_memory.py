"""Many clients that never read, or never finish sending, stay within the memory budget and starve nobody."""

import re
import socket
import threading
import urllib.request
from contextlib import ExitStack

import grpc
import pytest

from skidway.client import Admin
from skidway.v1 import broker_pb2 as pb
from skidway.v1 import broker_pb2_grpc, group_pb2, group_pb2_grpc
from tests.integration.broker.serving import Stubs
from tests.integration.kafka.wire import Wire, batch, frame
from tests.integration.limits.lowered import MIB, needs_proc, one_broker, peak_memory
from tests.waiting import wait_for

pytestmark = needs_proc

_RECORDS = 40
_VALUE = bytes(1_000_000)


def filled(directory, **options):
    with one_broker(directory, **options) as server:
        with Admin(server.address) as admin, Stubs(server.address) as api:
            admin.create_topic("t")
            admin.create_topic("other")
            for _ in range(_RECORDS):
                api.produce("t", _VALUE)
        yield server


@pytest.fixture(scope="module")
def with_default_budget(tmp_path_factory):
    yield from filled(tmp_path_factory.mktemp("default"))


@pytest.fixture(scope="module")
def with_small_budget(tmp_path_factory):
    limits = {"broker.node.memory.STALL_SECONDS": 0.5}
    yield from filled(tmp_path_factory.mktemp("small"), flags=["--memory-budget", "32MiB"], limits=limits)


def metric(server, name, pool):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{server.http_address}/metrics"
    ) as r:
        return float(re.search(rf'^skidway_memory_{name}{{pool="{pool}"}} (.*)$', r.read().decode(), re.MULTILINE)[1])


def deaf_channel(stack, server):
    """A connection of its own, on which gRPC does not read ahead for the client."""
    options = {"enable_http_proxy": 0, "use_local_subchannel_pool": 1, "http2.bdp_probe": 0}
    options["max_receive_message_length"] = -1
    return stack.enter_context(grpc.insecure_channel(server.address, [(f"grpc.{k}", v) for k, v in options.items()]))


def send_and_stay(stack, method, *sent):
    done = threading.Event()

    def requests():
        yield from sent
        done.wait()

    stack.callback(done.set)
    call = method(requests(), timeout=120)
    stack.callback(call.cancel)
    call.initial_metadata()


def stall_fetch_stream(stack, server, _):
    request = pb.FetchStreamRequest(positions=[{"topic": "t"}], max_bytes=32 * MIB, max_wait_ms=60_000)
    send_and_stay(stack, broker_pb2_grpc.BrokerServiceStub(deaf_channel(stack, server)).FetchStream, request)


def stall_subscription(stack, server, number):
    request = group_pb2.SubscribeRequest(subscription={"group": f"g{number}", "topics": ["t"], "window": 64})
    send_and_stay(stack, group_pb2_grpc.GroupServiceStub(deaf_channel(stack, server)).Subscribe, request)


def stall_plain_fetch(stack, server, _):
    """On the wire, a unary call is a stream whose reply the client may leave unread."""
    method = deaf_channel(stack, server).unary_stream("/skidway.v1.BrokerService/Fetch")
    stack.callback(method(pb.FetchRequest(topic="t", max_bytes=4 * MIB).SerializeToString(), timeout=120).cancel)


def stall_kafka_fetch(stack, server, _):
    client = stack.enter_context(Wire(server.kafka_address))
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    for _ in range(8):  # More than the kernel will take.
        client.send_fetch("t", 0, room=32 * MIB, max_bytes=32 * MIB)


def stall_for_more_records(stack, server, number):
    """It holds what it has read while it waits for more than there will ever be."""
    request = pb.FetchStreamRequest(positions=[{"topic": "t", "offset": _RECORDS - 1}], max_wait_ms=60_000)
    request.min_bytes = request.max_bytes = 32 * MIB
    send_and_stay(stack, broker_pb2_grpc.BrokerServiceStub(deaf_channel(stack, server)).FetchStream, request)


def others_are_served(server):
    with Stubs(server.address) as api, Wire(server.kafka_address) as kafka:
        assert api.produce("other", _VALUE)[0].offset + 1 == kafka.produce("other", batch(_VALUE)).base_offset

        def read():  # A reader that is turned away is told to try again.
            try:
                return api.fetch("t").records
            except grpc.RpcError as error:
                assert (error.code(), "--memory-budget" in error.details()) == (grpc.StatusCode.UNAVAILABLE, True)

        assert wait_for(read, "a gRPC reader to be served")[0].value == _VALUE
        assert len(wait_for(lambda: kafka.fetch("t", 0).records, "a Kafka reader to be served")) > len(_VALUE)


def all_is_given_back(server):
    for pool in ("requests", "replies"):
        wait_for(lambda pool=pool: metric(server, "used_bytes", pool) == 0, f"the {pool} to be released")


@pytest.mark.parametrize(("stall", "count"), [(stall_fetch_stream, 32), (stall_kafka_fetch, 240)])
def test_readers_that_ask_for_32_mib_and_never_read(with_default_budget, stall, count):
    server = with_default_budget
    with ExitStack() as stack:
        for number in range(count):
            stall(stack, server, number)
        wait_for(lambda: metric(server, "used_bytes", "replies") > 150 * MIB, "the replies to pile up")
        others_are_served(server)
        assert peak_memory(server.pid) < 1024 * MIB
    all_is_given_back(server)


@pytest.mark.parametrize(
    "stall", [stall_fetch_stream, stall_subscription, stall_plain_fetch, stall_kafka_fetch, stall_for_more_records]
)
def test_stalled_readers_that_fill_the_budget_lose_their_memory_to_others(with_small_budget, stall):
    server = with_small_budget
    reclaims = metric(server, "reclaims_total", "replies")
    with ExitStack() as stack:
        # Of a Kafka reply only what the kernel has not taken is held, which can be as little as 100 kB.
        for number in range(160 if stall is stall_kafka_fetch else 16):
            stall(stack, server, number)
        wait_for(lambda: metric(server, "reclaims_total", "replies") > reclaims, "memory to be taken back")
        others_are_served(server)
        assert peak_memory(server.pid) < 250 * MIB
    all_is_given_back(server)


def test_requests_that_never_end_lose_their_memory_to_others(with_small_budget):
    server = with_small_budget
    unfinished = frame("Produce", 8, topic_data=[{"name": "t", "partition_data": [{"records": bytes(MIB)}]}])[:-1]
    with ExitStack() as stack:
        for _ in range(16):
            stack.enter_context(Wire(server.kafka_address)).socket.sendall(unfinished)
        wait_for(lambda: metric(server, "waits_total", "requests"), "the requests to fill their pool")
        wait_for(lambda: metric(server, "reclaims_total", "requests"), "memory to be taken back")
        others_are_served(server)
    all_is_given_back(server)


def test_requests_behind_a_reply_that_is_never_read_lose_their_memory_to_others(with_small_budget):
    server = with_small_budget
    unread = pb.FetchStreamRequest(positions=[{"topic": "t"}], max_bytes=1)
    large = pb.FetchStreamRequest(positions=[{"topic": "t" * (4 * MIB)}])
    with ExitStack() as stack:
        for _ in range(2):
            stream = broker_pb2_grpc.BrokerServiceStub(deaf_channel(stack, server)).FetchStream
            send_and_stay(stack, stream, unread, large)
        wait_for(lambda: metric(server, "used_bytes", "requests") > 14 * MIB, "the requests to fill their pool")
        with Wire(server.kafka_address) as kafka:
            assert kafka.produce("other", batch(_VALUE)).error_code == 0
    all_is_given_back(server)


def test_a_request_or_a_batch_larger_than_the_whole_budget_is_still_served(with_small_budget):
    server, value = with_small_budget, bytes(30_000_000)
    with Admin(server.address) as admin, Stubs(server.address) as api, Wire(server.kafka_address) as kafka:
        admin.create_topic("large", config={"max.message.bytes": 32 * MIB})
        assert api.produce("large", value)[0].offset == 0
        assert kafka.produce("large", batch(value)).base_offset == 1
        assert len(kafka.fetch("large", 1).records) > len(value)
    all_is_given_back(server)
