"""When a follower gives its connection to the leader's direct port up."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from skidway.broker.peers import direct
from skidway.v1.broker_pb2 import MetadataResponse
from skidway.v1.replication_pb2 import ReplicateRequest
from skidway.wire.direct.dialling import Failures
from skidway.wire.errors import Code, Fault


@pytest.fixture
def follower(monkeypatch):
    """`connect` returns a stream that has changed to the direct port."""
    keyring = SimpleNamespace(tls=SimpleNamespace(material=SimpleNamespace(ca=b"old")), member_tokens=("old",))
    call, dial = AsyncMock(return_value=MetadataResponse(direct_port={"port": 1})), AsyncMock(return_value=Mock())
    monkeypatch.setattr(direct.calls, "call", call)
    monkeypatch.setattr(direct, "dial", dial)
    monkeypatch.setattr(direct, "tls_context", Mock())
    failures = Failures()

    async def connect():
        stream = direct.ReplicationStream("leader:1", AsyncMock(), Mock(), keyring, failures)
        while not dial.return_value.send.called:
            await stream.send(ReplicateRequest())
            await asyncio.sleep(0)
        return stream

    return SimpleNamespace(connect=connect, keyring=keyring, call=call, dial=dial, failures=failures)


@pytest.mark.parametrize(
    "change",
    [
        lambda keyring: setattr(keyring.tls.material, "ca", b"new"),
        lambda keyring: setattr(keyring, "member_tokens", ("new", "old")),
    ],
    ids=["ca", "secret"],
)
def test_it_does_not_outlast_the_credentials_that_it_was_made_with(follower, change):
    async def main():
        stream = await follower.connect()
        change(follower.keyring)
        with pytest.raises(ConnectionError, match="credentials"):
            await stream.send(ReplicateRequest())

    asyncio.run(main())
    assert "leader:1" not in follower.failures


@pytest.mark.parametrize(
    ("error", "is_awake"), [(Fault(Code.LIMIT_EXCEEDED, "too many calls"), True), (ConnectionError(), False)]
)
def test_a_refusal_over_grpc_shows_that_the_leader_is_awake(follower, error, is_awake):
    async def main():
        await follower.connect()
        follower.call.side_effect = error
        probe = follower.dial.call_args.args[-1]
        return await probe()

    assert asyncio.run(main()) is is_awake
