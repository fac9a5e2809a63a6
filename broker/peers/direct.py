"""`Replicate` over the leader's direct port when that works, and over gRPC meanwhile.

A session belongs to no connection, and the leader puts its requests in order, so each can take the better way. The
follower never waits for a dial. Like a gRPC channel, a connection is given up once the node has other credentials.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable

import grpc
import structlog
from google.protobuf.message import DecodeError

from skidway.broker.node.environment import Stream
from skidway.broker.node.rpc import Method
from skidway.broker.peers import calls
from skidway.broker.replication.replicate_reply import ReplicateReply
from skidway.broker.security.keyring import Keyring
from skidway.v1 import broker_pb2
from skidway.v1.replication_pb2 import ReplicateRequest, ReplicateResponse
from skidway.wire.direct.dialling import DirectStream, Failures, dial, tls_context
from skidway.wire.errors import Fault

_METADATA = Method("BrokerService", "Metadata", broker_pb2.MetadataRequest, broker_pb2.MetadataResponse.FromString)
_ASK_SECONDS = 5.0

log = structlog.get_logger()


class ReplicationStream:
    def __init__(
        self,
        address: str,
        by_grpc: Stream[ReplicateRequest, ReplicateReply],
        channel: Callable[[], grpc.aio.Channel],
        keyring: Keyring,
        failures: Failures,
    ) -> None:
        self._address = address
        self._by_grpc = by_grpc
        self._unanswered_by_grpc = 0
        self._channel = channel
        self._keyring = keyring
        self._failures = failures
        self._now = asyncio.get_running_loop().time
        self._dialling: asyncio.Task[None] | None = None
        self._direct: DirectStream | None = None
        self._dialled_with = self._credentials()

    async def send(self, request: ReplicateRequest) -> None:
        if self._direct is not None:
            if self._dialled_with != self._credentials():
                raise ConnectionError("this node's credentials have changed")
            return self._direct.send(request)
        if self._dialling is None and self._failures.is_due(self._address, self._now()):
            self._dialling = asyncio.create_task(self._dial())
        self._unanswered_by_grpc += 1
        await self._by_grpc.send(request)

    async def receive(self) -> ReplicateReply:
        if self._direct is None or self._unanswered_by_grpc:
            self._unanswered_by_grpc -= 1
            return await self._by_grpc.receive()
        try:
            frame = await self._direct.receive()
            response = ReplicateResponse.FromString(frame.message)
            if len(response.updates) != len(frame.batches):
                raise ConnectionError("its updates do not match its batches")
        except (ConnectionError, DecodeError, Fault) as error:
            self._failures.add(self._address, self._now())
            log.info("gave up a direct connection to a leader", leader=self._address, reason=str(error))
            raise ConnectionError(f"on the direct port: {error}") from None
        return ReplicateReply(response, frame.batches)

    def close(self) -> None:
        self._by_grpc.close()
        if self._dialling is not None:
            self._dialling.cancel()
        if self._direct is not None:
            self._direct.close()

    async def _dial(self) -> None:
        metadata = await self._metadata()
        if isinstance(metadata, broker_pb2.MetadataResponse) and metadata.HasField("direct_port"):
            port = metadata.direct_port
            ca, token = self._dialled_with = self._credentials()
            hello = broker_pb2.DirectHello(method="Replicate", instance=port.instance)
            if token is not None:
                hello.authorization = f"Bearer {token}"
            try:
                context = None if ca is None else tls_context(ca)
                self._direct = await dial(port, self._address, hello, context, self._answers)
                return
            except ConnectionError as error:
                log.info("replicating over gRPC, as the direct port failed", leader=self._address, reason=str(error))
        self._failures.add(self._address, self._now())
        self._dialling = None

    def _credentials(self) -> tuple[bytes | None, str | None]:
        """The CA and the token. There is no token without TLS."""
        tls, tokens = self._keyring.tls, self._keyring.member_tokens
        return (None, None) if tls is None else (tls.material.ca, tokens[0] if tokens else None)

    async def _metadata(self) -> broker_pb2.MetadataResponse | Fault | None:
        """A refusal is an answer too: the leader counts this call among its clients', and may be at their limit."""
        try:
            return await calls.call(self._channel(), _METADATA, broker_pb2.MetadataRequest(), _ASK_SECONDS)
        except Fault as refusal:
            return refusal
        except ConnectionError:
            return None

    async def _answers(self) -> bool:
        return await self._metadata() is not None
