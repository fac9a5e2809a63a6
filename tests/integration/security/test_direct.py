"""Logins on the direct port. `test_one_way_in.py` checks its permissions."""

import functools
import os
import ssl
from contextlib import closing

import pytest

from skidway.broker.testing import Cluster
from skidway.client import Producer, Security
from skidway.client._connection import record_stream
from skidway.v1 import access_pb2, broker_pb2
from skidway.wire.errors import Code, Fault
from tests.integration.client.support import read_all
from tests.integration.direct.wire import Wire
from tests.integration.security.support import Stubs, basic


@functools.cache
def port_of(stubs):
    return stubs.call(stubs.admin, broker_pb2.MetadataRequest()).direct_port


def connect(stubs):
    return Wire(port_of(stubs), ssl.create_default_context(cafile=stubs.files / "ca.crt"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("direct"), brokers=1, secure=True, direct=True) as running:
        yield running
    assert '"exception"' not in running.nodes[1].log()


@pytest.fixture(scope="module")
def stubs(cluster):
    with closing(Stubs(cluster)) as connected:
        yield connected


@pytest.mark.parametrize(
    "header", ["", basic("admin", "wrong"), "Bearer member.wrong", "Bearer " + "x" * 30_000], ids=len
)
def test_nobody_is_welcomed_without_a_login(stubs, header):
    with connect(stubs) as wire, pytest.raises(Fault) as refusal:
        wire.greet("FetchStream", header)
    assert refusal.value.code is Code.UNAUTHENTICATED


def test_not_even_the_administrator_may_replicate(stubs):
    with connect(stubs) as wire, pytest.raises(Fault) as refusal:
        wire.greet("Replicate", stubs.admin)
        wire.receive()
    assert refusal.value.code is Code.PERMISSION_DENIED


def test_the_client_moves_large_records_over_tls(cluster, stubs, monkeypatch):
    monkeypatch.setattr(record_stream, "_HOLD_SECONDS", 60)
    monkeypatch.setattr(record_stream, "Stream", None)  # gRPC's.
    security = Security(ca_file=stubs.files / "ca.crt", user="admin", secret=stubs.admin_secret)
    values = [os.urandom(size) for size in (1, 16_000, 900_000) * 5]
    with Producer(cluster.address, security=security) as producer:
        producer.send_many("large", values, partition=0).result()
    assert [record.value for record in read_all(cluster.address, "large", security=security)] == values


def test_a_stream_ends_with_its_user(stubs):
    user = stubs.user("read topic t")
    stubs.topic("t", b"a value")
    with connect(stubs) as wire:
        wire.greet("FetchStream", basic(user))
        wire.send(broker_pb2.FetchStreamRequest(positions=[{"topic": "t"}]))
        assert b"a value" in bytes(wire.receive().batches[0])
        wire.send(broker_pb2.FetchStreamRequest(positions=[{"topic": "t", "offset": 1}], max_wait_ms=60_000))
        stubs.call(stubs.admin, access_pb2.DeleteUserRequest(name=user))
        with pytest.raises(Fault) as refusal:
            wire.receive()
    assert refusal.value.code is Code.UNAUTHENTICATED
