"""A request that waits behind a reply which the caller does not read cannot keep its memory from others."""

import asyncio
from unittest.mock import Mock

import pytest

from skidway.broker.direct_api.connection import Connection
from skidway.broker.node import memory
from skidway.wire.direct.frames import Kind, encode


@pytest.mark.parametrize(
    ("before", "after", "is_closed"),
    [("pause", "", True), ("", "pause", True), ("pause", "resume", False), ("", "", False)],
)
def test_only_a_caller_that_does_not_read_loses_its_connection(monkeypatch, before, after, is_closed):
    monkeypatch.setattr(memory, "STALL_SECONDS", 0)

    async def main():
        budget, connection, transport = memory.MemoryBudget(1, 1 << 20), Connection(Mock(), Mock()), Mock()
        transport.get_extra_info.return_value = None
        steps = {"pause": connection.pause_writing, "resume": connection.resume_writing, "": lambda: None}
        connection.connection_made(transport)
        connection.count_in(budget)
        connection.data_received(b"".join(encode(Kind.MESSAGE, bytes(10_000))))
        steps[before]()
        await connection.read()
        steps[after]()
        with budget.requests.reserve(1 << 20):
            budget.requests.refusal()
        return transport.abort.called

    assert asyncio.run(main()) == is_closed
