"""One connection to a broker of Kafka, with one request at a time. After a failure, the next request dials anew."""

from __future__ import annotations

import asyncio
import itertools
import os
import ssl
from typing import TypeVar

from skidway.client._errors import AuthenticationError, InvalidArgumentError, UnavailableError
from skidway.client._mirror.kafka.login import Login
from skidway.wire.kafka.frames import Request, read_response, write_request
from skidway.wire.kafka.messages import APIS
from skidway.wire.kafka.messages.api_versions import ApiVersionsRequest, ApiVersionsResponse
from skidway.wire.kafka.messages.sasl_authenticate import SaslAuthenticateRequest, SaslAuthenticateResponse
from skidway.wire.kafka.messages.sasl_handshake import SaslHandshakeRequest, SaslHandshakeResponse
from skidway.wire.kafka.reading import Malformed
from skidway.wire.kafka.schema import Struct

_VERSIONS = {
    "ApiVersions": range(1),
    "SaslHandshake": range(1, 2),
    "SaslAuthenticate": range(2),
    "Metadata": range(4, 13),
    "DescribeConfigs": range(1, 5),
    "ListOffsets": range(2, 8),
    "Fetch": range(5, 14),
    "ListGroups": range(5),
    "OffsetFetch": range(2, 8),
}
_KEYS = {api.name: key for key, api in APIS.items()}
_CLIENT_ID = "skidway-mirror"
_CONNECT_SECONDS = 10.0
_REPLY_SECONDS = 30.0
_MAX_REPLY_BYTES = 256 * 1024 * 1024
"""Below what the first four bytes of a TLS alert or an HTTP reply would be as a size."""
_MAX_ITEMS = 10_000_000

_Reply = TypeVar("_Reply", bound=Struct)


class _Frames(asyncio.BufferedProtocol):
    """Reads each reply straight into a buffer of its own, of which the batches that go to the writer are views."""

    def __init__(self) -> None:
        self.reply: asyncio.Future[memoryview] | None = None
        self._size = memoryview(bytearray(4))
        self._buffer, self._filled = self._size, 0

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self._filled += nbytes
        if self._filled < len(self._buffer):
            return
        full, self._buffer, self._filled = self._buffer, self._size, 0
        if self.reply is None or self.reply.done():
            return
        if full is not self._size:
            self.reply.set_result(full)
        elif 4 <= (size := int.from_bytes(full)) <= _MAX_REPLY_BYTES:
            self._buffer = memoryview(bytearray(size))
        else:
            self.reply.set_exception(Malformed("not Kafka's protocol"))

    def connection_lost(self, exc: Exception | None) -> None:
        if self.reply is not None and not self.reply.done():
            self.reply.set_exception(exc or ConnectionError("connection closed"))


class Connection:
    def __init__(self, address: str, login: Login) -> None:
        self._address = address
        self._login = login
        self._turn = asyncio.Lock()
        self._open: tuple[asyncio.Transport, _Frames] | None = None
        self._offered: dict[int, range] = {}
        self._ids = itertools.count()
        self._has_worked = False

    def close(self) -> None:
        if self._open is not None:
            self._open[0].abort()
            self._open = None

    async def call(self, request: Struct, reply: type[_Reply], *, newest: int | None = None) -> _Reply:
        """In the newest version that both sides have. Raises UnavailableError if trying again may help."""
        async with self._turn:
            try:
                try:
                    if self._open is None or self._open[0].is_closing():
                        async with asyncio.timeout(_CONNECT_SECONDS):
                            await self._connect()
                    async with asyncio.timeout(_REPLY_SECONDS):
                        answer = await self._exchange(request, reply, newest)
                except BaseException:  # A late reply must not be taken for that of the next request.
                    self.close()
                    raise
            except ssl.SSLCertVerificationError as error:
                raise AuthenticationError(
                    f"Cannot connect to {self._address}: its certificate is not trusted ({error.verify_message}). "
                    "Check --source-ca-file and the host's name."
                ) from None
            except (OSError, Malformed) as error:
                raise UnavailableError(f"{self._address}: {self._explain(error)}") from None
            self._has_worked = True
            return answer

    def _explain(self, error: OSError | Malformed) -> str:
        if isinstance(error, Malformed):
            cause = "its reply is not Kafka's"
        elif isinstance(error, ssl.SSLError):
            cause = f"TLS failed with {error.reason}"
        elif isinstance(error, TimeoutError):
            return "no answer"
        elif error.errno and not isinstance(error, ConnectionResetError):
            return (os.strerror(error.errno) if error.errno > 0 else "host name not found").lower()
        else:
            cause = "connection closed"
        return cause if self._has_worked else f"{cause}; check that the port is Kafka's, and if it wants TLS or a login"

    async def _connect(self) -> None:
        host, _, port = self._address.rpartition(":")
        loop = asyncio.get_running_loop()
        self._open = await loop.create_connection(_Frames, host.strip("[]"), int(port), ssl=self._login.tls)
        self._offered = {_KEYS["ApiVersions"]: range(1)}
        offer = await self._exchange(ApiVersionsRequest(), ApiVersionsResponse)
        self._offered = {api.api_key: range(api.min_version, api.max_version + 1) for api in offer.api_keys}
        if self._login.user is not None:
            try:
                await self._log_in()
            except Malformed:
                raise
            except ValueError as error:
                raise AuthenticationError(f"Cannot log in at {self._address}: {str(error).rstrip('.')}.") from None

    async def _log_in(self) -> None:
        async def step(message: bytes) -> bytes:
            reply = await self._exchange(SaslAuthenticateRequest(auth_bytes=message), SaslAuthenticateResponse)
            if reply.error_code:
                raise ValueError(reply.error_message or "the user or the secret is wrong")
            return bytes(reply.auth_bytes)

        offer = await self._exchange(SaslHandshakeRequest(mechanism=self._login.mechanism), SaslHandshakeResponse)
        if offer.error_code and offer.mechanisms:
            raise ValueError(f"it takes {', '.join(offer.mechanisms)}, so set --source-mechanism")
        if offer.error_code:
            raise ValueError("this port takes no login, so leave out --source-user")
        await self._login.authenticate(step)

    async def _exchange(self, request: Struct, reply: type[_Reply], newest: int | None = None) -> _Reply:
        name = type(request).__name__.removesuffix("Request")
        key, number = _KEYS[name], next(self._ids) % 2**31
        shared = [v for v in _VERSIONS[name] if v in self._offered.get(key, ()) and (newest is None or v <= newest)]
        if not shared:
            raise InvalidArgumentError(f"The broker at {self._address} has no version of {name} that a mirror can use.")
        if self._open is None or self._open[0].is_closing():
            raise ConnectionError("connection closed")
        transport, frames = self._open
        frames.reply = asyncio.get_running_loop().create_future()
        transport.write(b"".join(write_request(Request(key, shared[-1], number, _CLIENT_ID, request))))
        answered, body = read_response(key, shared[-1], reply, await frames.reply, _MAX_ITEMS)
        frames.reply = None
        if answered != number:
            raise Malformed("the reply to another request")
        return body
