import asyncio

import grpc
import pytest

from skidway.broker.grpc_api.calls import handler


def test_a_stream_that_a_stopping_server_cuts_is_not_taken_for_a_failure():
    class Stopped(grpc.aio.BaseError):
        """As gRPC's own, which has no public name."""

    @handler
    async def read(servicer, requests, context):
        raise Stopped

    with pytest.raises(Stopped):
        asyncio.run(read(None, iter(()), None))
