"""Too many calls, connections or waiting bytes: a clear refusal, while the nodes go on talking to each other."""

import queue
import socket
from contextlib import ExitStack, contextmanager

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from skidway.client import Admin, Producer
from skidway.v1 import broker_pb2 as pb
from skidway.v1 import broker_pb2_grpc
from tests.chaos.servers import Servers
from tests.integration.broker.serving import Stubs, reason
from tests.integration.limits.lowered import batch_of, program
from tests.waiting import wait_for, wait_until_in_sync


def lowered(directory, brokers=1, **limits):
    names = {f"broker.grpc_api.capacity.{name}": value for name, value in limits.items()}
    return Servers(directory, brokers, program=program(names))


def own_connection(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)])


@contextmanager
def open_stream(channel):
    """Yields a function that writes a record through a stream which the broker has accepted."""
    requests = queue.SimpleQueue()
    replies = broker_pb2_grpc.BrokerServiceStub(channel).ProduceStream(iter(requests.get, None), timeout=120)

    def write(*values):
        request = pb.ProduceStreamRequest()
        for value in values:
            request.batches.add(topic="t", batch=batch_of(value))
        requests.put(request)
        return next(replies).results

    try:
        write()
        yield write
    finally:
        requests.put(None)
        replies.cancel()


def refused(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    assert (caught.value.code(), reason(caught.value)) == (grpc.StatusCode.RESOURCE_EXHAUSTED, "LIMIT_EXCEEDED")
    return caught.value.details()


def answers(channel):
    try:
        return broker_pb2_grpc.BrokerServiceStub(channel).Metadata(pb.MetadataRequest(), timeout=10)
    except grpc.RpcError:
        return None


@pytest.mark.parametrize(("limit", "words"), [("MAX_CALLS", "8 calls"), ("MAX_CONNECTIONS", "8 busy connections")])
def test_a_node_full_of_clients_refuses_more_and_still_replicates_to_a_node_that_restarts(tmp_path, limit, words):
    with lowered(tmp_path, 3, **{limit: 8}) as servers, ExitStack() as held:
        with Admin(servers.bootstrap) as admin:
            admin.create_topic("t", config={"min.insync.replicas": 3})
            leader, follower, _ = wait_until_in_sync(admin, "t")[0].replicas
        address = servers.nodes[leader].address
        writers = [held.enter_context(open_stream(held.enter_context(own_connection(address)))) for _ in range(8)]
        with own_connection(address) as late:
            assert words in refused(lambda: broker_pb2_grpc.BrokerServiceStub(late).Metadata(pb.MetadataRequest()))
            health = health_pb2_grpc.HealthStub(late).Check(health_pb2.HealthCheckRequest(), timeout=10)
            assert health.status == health_pb2.HealthCheckResponse.SERVING

            servers.kill([follower])
            servers.start([follower])
            wait_for(lambda: not writers[0](b"on all three")[0].HasField("error"), "the follower to be in sync again")

            held.close()
            wait_for(lambda: answers(late), "room for another client")
        servers.check()


def test_silent_and_idle_connections_are_capped_and_then_closed(tmp_path):
    with lowered(tmp_path, MAX_CONNECTIONS=4, HANDSHAKE_SECONDS=2, IDLE_SECONDS=1) as servers, ExitStack() as held:
        host, _, port = servers.bootstrap.partition(":")
        with Admin(servers.bootstrap) as admin, Producer(servers.bootstrap) as producer:
            admin.create_topic("t")
            assert producer.send("t", b"before").result().offset == 0
            silent = [held.enter_context(socket.create_connection((host, int(port)), timeout=30)) for _ in range(60)]
            # A connection that is accepted gets the server's HTTP/2 settings before it is closed.
            assert 1 <= sum(map(greeted_then_closed, silent)) <= 20

            with own_connection(servers.bootstrap) as idle:
                states = []
                wait_for(lambda: answers(idle), "room for a connection")
                idle.subscribe(states.append)
                wait_for(lambda: grpc.ChannelConnectivity.IDLE in states, "the idle connection to be closed")
                idle.unsubscribe(states.append)
            assert producer.send("t", b"after").result().offset == 1
            assert admin.describe_topic("t").partitions[0].high_watermark == 2
        servers.check()


def greeted_then_closed(connection):
    greeted = False
    try:
        while connection.recv(4096):
            greeted = True
    except ConnectionResetError:
        pass
    return greeted


def test_large_requests_that_wait_are_limited_in_bytes_and_small_ones_still_pass(tmp_path):
    budget = program({}, "import os; os.environ['SKIDWAY_MEMORY_BUDGET'] = '24MiB'")
    with Servers(tmp_path, 3, program=budget) as servers, Admin(servers.bootstrap) as admin:
        admin.create_topic("t", partitions=3, replicas=1)
        gone, here, _ = (p.leader for p in admin.describe_topic("t").partitions)
        servers.nodes[gone].stop()
        with Stubs(servers.nodes[here].address) as api:
            request = pb.ProduceRequest(topic="t", records=[pb.NewRecord(value=bytes(1_000_000), partition=0)])
            request.timeout_ms = 120_000
            calls = [api.broker.Produce.future(request, timeout=120) for _ in range(10)]
            wait_for(lambda: sum(call.done() for call in calls) >= 6, "the refusals")
            waiting = [call for call in calls if not call.done()]
            assert all("12 MiB of requests" in refused(call.result) for call in calls if call not in waiting)
            assert api.produce("t", b"small", partition=1)[0].offset == 0

            servers.start([gone])
            assert sorted(call.result().results[0].offset for call in waiting) == [0, 1, 2, 3]
            assert api.produce("t", bytes(1_000_000), partition=0)[0].offset == 4
