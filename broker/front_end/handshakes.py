"""TLS on a plain port. It is begun here, not by the listener, so that handshakes are counted and failures logged."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import Callable
from typing import Protocol, cast

from skidway.broker.security.tls import Tls

HANDSHAKE_SECONDS = 10.0
MAX_HANDSHAKES = 256
"""At once. Each holds a buffer of 256 KiB."""

_SHUTDOWN_SECONDS = 5.0
_CAUSES = {
    "CERTIFICATE_VERIFY_FAILED": "its certificate is not a current client certificate from --tls-ca",
    "TLSV1_ALERT_UNKNOWN_CA": "it does not trust this node's certificate: give it the CA",
}


class _Served(Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None: ...

    def data_received(self, data: bytes) -> None: ...


class Handshakes:
    def __init__(
        self,
        tls: Tls,
        serve: Callable[[], _Served],
        hung_up: Callable[[str, str], None],
        *,
        client_certificates: bool,
        how_to_use_tls: str,
    ) -> None:
        self._context = tls.server_context(client_certificates=client_certificates)
        self._causes = _CAUSES | {
            "WRONG_VERSION_NUMBER": f"it speaks plaintext, and this port is TLS: {how_to_use_tls}"
        }
        self._serve = serve
        self._hung_up = hung_up
        self._running: dict[asyncio.Task[None], None] = {}

    def protocol(self) -> asyncio.Protocol:
        return _Early(self._begin)

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def _begin(self, early: _Early, transport: asyncio.Transport) -> None:
        transport.pause_reading()
        if len(self._running) >= MAX_HANDSHAKES:
            # The oldest goes, so that connections which say nothing cannot keep out those that do.
            oldest = next(iter(self._running))
            del self._running[oldest]
            oldest.cancel()
        task = asyncio.create_task(self._shake_hands(early, transport))
        self._running[task] = None

        def ended(_: object) -> None:
            self._running.pop(task, None)
            if task.cancelled():
                transport.abort()

        task.add_done_callback(ended)

    async def _shake_hands(self, early: _Early, plain: asyncio.Transport) -> None:
        host = (plain.get_extra_info("peername") or ("",))[0]
        try:
            secured = await asyncio.get_running_loop().start_tls(
                plain,
                early,
                self._context,
                server_side=True,
                ssl_handshake_timeout=HANDSHAKE_SECONDS,
                ssl_shutdown_timeout=_SHUTDOWN_SECONDS,
            )
        except OSError as error:  # A bare connection that closes again is a port check, and no news.
            if isinstance(error, ssl.SSLError):
                self._hung_up(host, self._causes.get(error.reason, f"its TLS handshake failed with {error.reason}"))
            return
        if secured is None or secured.is_closing():
            return
        connection = self._serve()
        secured.set_protocol(cast(asyncio.BaseProtocol, connection))
        connection.connection_made(secured)
        for data in early.received:
            connection.data_received(data)


class _Early(asyncio.Protocol):
    """Holds what arrives in the turn or two of the loop between the handshake and the hand-over."""

    def __init__(self, begin: Callable[[_Early, asyncio.Transport], None]) -> None:
        self.received: list[bytes] = []
        self._begin = begin

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._begin(self, cast(asyncio.Transport, transport))

    def data_received(self, data: bytes) -> None:
        self.received.append(data)
