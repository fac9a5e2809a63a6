"""The socket itself: bytes that are not Kafka's, clients that stall, and the settings that open it."""

import socket
import ssl
import struct
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest

from skidway.broker.testing._ports import reserve_port
from skidway.wire.records import decode_records
from tests.integration.broker.serving import clean_environment, refusal, running
from tests.integration.kafka.clients import NOW_MS
from tests.integration.kafka.wire import PATIENCE, Wire, batch, frame
from tests.waiting import wait_for


def framed(body):
    return struct.pack(">i", len(body)) + body


def tls_hello():
    sent = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), sent, server_hostname="localhost").do_handshake()
    return sent.read()


def test_bytes_that_are_not_a_request_end_only_their_own_connection(broker):
    flexible = struct.pack(">hhihb", 3, 9, 1, -1, 0)
    produce = frame("Produce", 8, acks=1, topic_data=[{"name": "t", "partition_data": [{"records": batch(b"v")}]}])
    wrong = [
        tls_hello(),
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        framed(struct.pack(">hhihh", 17, 1, 1, -1, 0)),
        struct.pack(">ihh", 2**31 - 1, 0, 8),
        framed(b"") * 3,
        framed(flexible + bytes.fromhex("ffffffff0f0261")),
        framed(flexible + b"\xff" * 100_000),
        framed(produce[4:-5]),
    ]
    with Wire(broker.kafka_address) as bystander:
        for data in wrong:
            with Wire(broker.kafka_address) as wire:
                wire.socket.sendall(data)
                assert wire.is_closed(), data[:20]
            assert bystander.call("ApiVersions", 0).error_code == 0
        with Wire(broker.kafka_address) as wire:
            wire.socket.sendall(produce[:-5])
            wire.socket.shutdown(socket.SHUT_WR)
            assert wire.is_closed()
        assert bystander.topic("t").error_code == 3


def test_writes_with_acks_0_are_kept_when_the_client_closes_at_once(broker, name):
    with Wire(broker.kafka_address) as wire:
        wire.create(name)
        data = [{"name": name, "partition_data": [{"records": batch(b"x" * 1000, timestamp=NOW_MS)}]}]
        wire.socket.sendall(frame("Produce", 8, acks=0, topic_data=data) * 2000)
    with Wire(broker.kafka_address) as wire:
        wait_for(lambda: wire.list_offset(name, -1).offset == 2000, "every write")


def test_a_fetch_waits_for_records_and_ends_when_its_topic_is_deleted(broker, name):
    with Wire(broker.kafka_address) as reader, Wire(broker.kafka_address) as writer:
        writer.create(name)
        waiting = reader.send_fetch(name, 0, min_bytes=1, max_wait_ms=200_000)
        writer.produce(name, batch(b"v", timestamp=NOW_MS))
        assert [record.value for record in decode_records(waiting().records)] == [b"v"]
        waiting = reader.send_fetch(name, 1, min_bytes=1, max_wait_ms=200_000)
        writer.call("DeleteTopics", 3, topic_names=[name])
        assert waiting().error_code == 3


def test_a_batch_of_many_megabytes_goes_in_and_comes_out(broker, name):
    value = bytes(range(256)) * 80_000
    with Wire(broker.kafka_address) as wire:
        wire.create(name, settings={"max.message.bytes": str(32 * 2**20)})
        assert wire.produce(name, batch(value, timestamp=NOW_MS)).error_code == 0
        assert [record.value for record in decode_records(wire.fetch(name, 0).records)] == [value]


@pytest.fixture
def ports():
    with ExitStack() as stack:
        yield [stack.enter_context(reserve_port()).getsockname()[1] for _ in range(3)]


def connect(port):
    with suppress(ConnectionRefusedError):
        return Wire(f"127.0.0.1:{port}")


def test_clients_are_sent_to_the_advertised_address_and_the_log_says_when_none_arrives(tmp_path, ports):
    log, advertised = tmp_path / "log", f"127.0.0.1:{ports[2]}"
    flags = ["--listen", f"127.0.0.1:{ports[0]}", "--kafka-listen", f"127.0.0.1:{ports[1]}"]
    with running("serve", "--data-dir", tmp_path / "data", *flags, log=log, SKIDWAY_KAFKA_ADVERTISE=advertised):
        with wait_for(lambda: connect(ports[1]), "the Kafka port") as wire:
            wait_for(lambda: wire.create("t").error_code in (0, 36), "the broker to join")
            assert wire.topic("other", create=True).error_code == 3  # Only `dev` creates topics unasked.
            (shown,) = wire.call("Metadata", 9, topics=[{"name": "t"}]).brokers
            assert f"{shown.host}:{shown.port}" == advertised
        with Wire(f"127.0.0.1:{ports[1]}") as wire:
            wire.socket.sendall(tls_hello())
            wait_for(lambda: "security.protocol=PLAINTEXT" in log.read_text(), "the reason in the log")
        assert "is in use" in refusal("serve", "--listen", f"127.0.0.1:{ports[2]}", *flags[2:])
        (warning,) = wait_for(
            lambda: [s for s in log.read_text().splitlines() if "--kafka-advertise" in s], "a warning"
        )
        assert advertised in warning


def test_dev_opens_and_prints_the_kafka_port(tmp_path, ports):
    log = tmp_path / "log"
    with running("dev", "--port", ports[0], "--kafka-port", ports[1], log=log):
        wait_for(lambda: f"Kafka 127.0.0.1:{ports[1]}" in log.read_text(), "the welcome")
        with connect(ports[1]) as wire:
            assert wire.topic("new", create=True).error_code == 0


def test_dev_opens_the_console_on_the_port_given_or_says_why_not(tmp_path, ports):
    log = tmp_path / "log"
    flags = ("dev", "--port", ports[0], "--kafka-port", ports[1], "--http-port")
    with running(*flags, ports[2], log=log):
        wait_for(lambda: f"console http://127.0.0.1:{ports[2]}" in log.read_text(), "the welcome")
        socket.create_connection(("127.0.0.1", ports[2]), PATIENCE).close()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --http-port" in refusal(*flags, taken.getsockname()[1])
    assert "--http-port is 0: use 1 to 65535" in refusal(*flags, 0)
    assert "overlap" in refusal(*flags, ports[1])


def test_a_broker_starts_without_loading_any_request():
    check = "import sys, skidway.broker.commands.process, skidway.broker.kafka_api.server; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", check], capture_output=True, timeout=PATIENCE, env=clean_environment())
    loaded = done.stdout.decode().split()
    assert "skidway.wire.kafka.messages" in loaded, done.stderr
    assert [name for name in loaded if ".kafka.messages." in name or ".kafka_api.handlers." in name] == []
