"""A connection's bounds, with a transport and a node that do what the test says."""

import asyncio
import struct
import time
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from skidway.broker.config import Address
from skidway.broker.kafka_api import server
from skidway.broker.kafka_api.advertised import PATIENCE_SECONDS, Advertised
from skidway.broker.kafka_api.connection import (
    IDLE_SECONDS,
    MAX_WAITING_REPLIES,
    READ_AHEAD_BYTES,
    REQUEST_SECONDS,
    Connection,
)
from skidway.broker.node.memory import MemoryBudget
from skidway.broker.node.writes import Write
from skidway.broker.operations import Operations
from skidway.broker.security.config import SecurityConfig
from skidway.broker.security.guard import Guard
from skidway.broker.security.keyring import Keyring
from tests.integration.kafka.wire import batch, build, frame


class Transport:
    def __init__(self):
        self.reading, self.closed, self.written = True, False, b""

    def get_extra_info(self, name):
        return ("127.0.0.1", 1) if name == "peername" else None

    def pause_reading(self):
        self.reading = False

    def resume_reading(self):
        self.reading = True

    def set_write_buffer_limits(self, high):
        pass

    def get_write_buffer_size(self):
        return 0

    def write(self, data):
        self.written += data

    def is_closing(self):
        return self.closed

    def abort(self):
        if not self.closed:
            self.closed = True
            asyncio.get_running_loop().call_soon(self.connection.connection_lost, None)

    def answered(self):
        """The correlation ids so far."""
        ids, at = [], 0
        while at < len(self.written):
            size, correlation_id = struct.unpack_from(">ii", self.written, at)
            ids.append(correlation_id)
            at += 4 + size
        return ids


class Port:
    """A server whose node appends writes and leaves them waiting."""

    async def __aenter__(self):
        loop = asyncio.get_running_loop()
        self.writes, self.now = [], loop.time

        async def offload(work):
            return work()

        node = SimpleNamespace(
            env=SimpleNamespace(now=loop.time, offload=offload),
            config=SimpleNamespace(kafka_advertise="127.0.0.1:1"),
            tasks=SimpleNamespace(spawn=None),
            memory=MemoryBudget(1, 16 * 1024 * 1024),
            compute=offload,
            partitions=self,
            transactions=SimpleNamespace(coordinator=None),
            image=SimpleNamespace(users={}, feature_level=2),
            on_image=lambda watcher: None,
        )
        gateway = SimpleNamespace(partitions=self, transactions=None)
        self.server = server.KafkaServer(Operations(node, gateway, Guard(node, Keyring(SecurityConfig()))))
        await self.server.start(Address("127.0.0.1", 0))
        return self

    async def __aexit__(self, *exception):
        for write in self.writes:
            write.finish()
        await self.server.stop()

    async def produce(self, batches, acks, deadline, leader_only, claim):
        if batches[0].topic == "bug":
            raise ZeroDivisionError
        self.writes.append(Write("t", len(self.writes), len(self.writes) + 1))
        return self.writes[-1:]

    def leader(self, topic, partition):
        return SimpleNamespace(log=SimpleNamespace(start_offset=0))

    def connect(self):
        transport = Transport()
        transport.connection = Connection(self.server)
        transport.connection.connection_made(transport)
        return transport, transport.connection


async def run_until_idle():
    for _ in range(200):
        await asyncio.sleep(0)


def produce(correlation_id, topic="t", size=1):
    data = [{"name": topic, "partition_data": [{"records": batch(bytes(size))}]}]
    return frame("Produce", 8, correlation_id, acks=-1, timeout_ms=60_000, topic_data=data)


def with_port(test):
    async def run():
        async with Port() as port:
            with capture_logs() as port.logged:
                await test(port)

    return lambda: asyncio.run(run())


@with_port
async def test_writes_are_appended_ahead_of_their_replies_which_keep_their_order(port):
    transport, connection = port.connect()
    connection.data_received(produce(1) + produce(2) + frame("ApiVersions", 0, 3) + produce(4))
    await run_until_idle()
    assert (len(port.writes), transport.answered()) == (2, [])
    port.writes[1].finish()
    await run_until_idle()
    assert transport.answered() == []
    port.writes[0].finish()
    await run_until_idle()
    assert (len(port.writes), transport.answered()) == (3, [1, 2, 3])


@with_port
async def test_a_client_that_sends_faster_than_replicas_confirm_is_held_back(port):
    transport, connection = port.connect()
    sent = 0
    while transport.reading:
        sent += 1
        connection.data_received(produce(sent, size=50_000))
        await run_until_idle()
    assert len(port.writes) == MAX_WAITING_REPLIES
    assert connection.inbox.size < READ_AHEAD_BYTES + 51_000
    for _ in range(2):
        for write in port.writes:
            write.finish()
        await run_until_idle()
    assert (transport.answered(), transport.reading) == (list(range(1, sent + 1)), True)


@with_port
async def test_a_client_that_does_not_read_gets_no_more_replies_until_it_does(port):
    transport, connection = port.connect()
    connection.pause_writing()
    connection.data_received(frame("ApiVersions", 0, 1) + frame("ApiVersions", 0, 2))
    await run_until_idle()
    assert transport.answered() == []
    connection.resume_writing()
    await run_until_idle()
    assert transport.answered() == [1, 2]
    connection.pause_writing()
    connection.review(port.now() + IDLE_SECONDS + 1)
    assert transport.closed


@with_port
async def test_an_unfinished_request_ends_its_connection_sooner_than_silence_does(port):
    (cut, cut_connection), (idle, idle_connection) = port.connect(), port.connect()
    await run_until_idle()
    cut_connection.data_received(produce(1)[:3])
    await run_until_idle()
    for connection in (cut_connection, idle_connection):
        connection.review(port.now() + REQUEST_SECONDS + 1)
    assert (cut.closed, idle.closed) == (True, False)
    idle_connection.review(port.now() + IDLE_SECONDS + 1)
    assert idle.closed


@with_port
async def test_connections_beyond_the_limit_are_closed_until_one_ends(port):
    port.server._max_connections = 1
    (first, _), (second, _) = port.connect(), port.connect()
    await run_until_idle()
    assert (first.closed, second.closed) == (False, True)
    assert "ulimit -n" in port.logged[0]["reason"]
    first.abort()
    await run_until_idle()
    third, _ = port.connect()
    await run_until_idle()
    assert not third.closed


@with_port
async def test_earlier_writes_are_answered_before_a_bad_request_closes_the_connection(port):
    transport, connection = port.connect()
    connection.data_received(produce(1) + b"GET / HTTP/1.1" + produce(2))
    await run_until_idle()
    assert not transport.closed
    port.writes[0].finish()
    await run_until_idle()
    assert (transport.answered(), len(port.writes), transport.closed) == ([1], 1, True)


@with_port
async def test_a_fetch_session_ends_with_its_connection(port):
    transport, connection = port.connect()
    asked = [{"topic": "t", "partitions": [{"partition": 0}]}]
    await connection.session.fetch_session.apply(build("Fetch", session_epoch=0, topics=asked), 12)
    await run_until_idle()
    assert port.server.memory.requests.used_bytes > 0
    transport.abort()
    await run_until_idle()
    assert port.server.memory.requests.used_bytes == 0


@with_port
async def test_a_bug_in_a_handler_is_logged_and_ends_only_that_connection(port):
    (failing, connection), (other, _) = port.connect(), port.connect()
    connection.data_received(produce(1, topic="bug"))
    await run_until_idle()
    assert (failing.closed, other.closed) == (True, False)
    assert [entry["log_level"] for entry in port.logged] == ["error"]


def test_a_loopback_address_is_reported_once_when_given_to_another_host():
    advertised = Advertised("localhost:9092")
    with capture_logs() as logged:
        for host in ("127.0.0.1", "::1", "192.0.2.7", "192.0.2.8"):
            advertised.given_to(host)
    assert [(entry["advertised"], entry["client"]) for entry in logged] == [("localhost:9092", "192.0.2.7")]


@pytest.mark.parametrize("reached", [False, True])
def test_an_address_is_reported_once_if_no_client_that_was_sent_there_arrives(reached):
    advertised, now = Advertised("broker-1:9092"), time.monotonic()
    with capture_logs() as logged:
        advertised.review(now + 100)
        advertised.expect("192.0.2.7", now)
        advertised.review(now + PATIENCE_SECONDS - 1)
        assert not logged
        advertised.was_reached = reached
        for _ in range(2):
            advertised.review(now + PATIENCE_SECONDS)
    assert [entry["advertised"] for entry in logged] == ([] if reached else ["broker-1:9092"])
