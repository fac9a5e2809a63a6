"""The server's side of SASL PLAIN (RFC 4616) and SCRAM (RFC 5802). An exchange serves one attempt."""

from __future__ import annotations

import base64
import hashlib
import hmac
import re
import secrets
from typing import NamedTuple

from skidway.broker.security.caller import Caller
from skidway.broker.security.guard import Guard
from skidway.coordinator.metadata.scram import Verifier
from skidway.wire.errors import Code, Fault

_SCRAM_HASHES = {"SCRAM-SHA-256": "sha256", "SCRAM-SHA-512": "sha512"}
MECHANISMS = ("PLAIN", *_SCRAM_HASHES)

_MAX_MESSAGE_BYTES = 16 * 1024  # A client with a certificate may send far more, which is slow to match.
_FIRST = re.compile(
    rb"(?P<header>[ny],(?:a=(?P<acting>[^,]+))?,)(?P<bare>n=(?P<name>[^,]+),r=(?P<nonce>[!-+\--~]{1,512})(?:,.*)?)"
)
_FINAL = re.compile(rb"(?P<bare>c=(?P<header>[^,]+),r=(?P<nonce>[^,]+)(?:,[^,]*)*?),p=(?P<proof>[^,]+)")


class _Pending(NamedTuple):
    first: re.Match[bytes]
    nonce: bytes
    challenge: bytes
    verifier: Verifier
    caller: Caller


class SaslExchange:
    def __init__(self, guard: Guard, mechanism: str) -> None:
        self.caller: Caller | None = None
        """Set by the step that completes the login."""
        self._guard = guard
        self._mechanism = mechanism
        self._pending: _Pending | None = None

    async def step(self, message: bytes) -> bytes:
        """The reply to the client's message. Raises a `Fault`, after which the exchange is over."""
        try:
            if len(message) > _MAX_MESSAGE_BYTES:
                raise ValueError
            if self._mechanism == "PLAIN":
                acting, name, secret = message.split(b"\0")
                _check_acting(acting, name)
                self.caller = await self._guard.by_secret(name.decode(), secret)
                return b""
            return await self._challenge(message) if self._pending is None else self._verify(self._pending, message)
        except ValueError:
            raise Fault(Code.UNAUTHENTICATED, f"the client's message is not valid {self._mechanism}") from None

    async def _challenge(self, message: bytes) -> bytes:
        first = _parse(_FIRST, message)
        _check_acting(first["acting"], first["name"])
        # A user's name has none of the characters that SCRAM escapes.
        verifier, caller = await self._guard.verifier(first["name"].decode(), _SCRAM_HASHES[self._mechanism])
        nonce = first["nonce"] + secrets.token_hex(16).encode()
        challenge = b"r=%b,s=%b,i=%d" % (nonce, base64.b64encode(verifier.salt), verifier.iterations)
        self._pending = _Pending(first, nonce, challenge, verifier, caller)
        return challenge

    def _verify(self, pending: _Pending, message: bytes) -> bytes:
        first, nonce, challenge, verifier, caller = pending
        final = _parse(_FINAL, message)
        # librdkafka before 2.6.1 puts its own nonce in front once more.
        if final["nonce"] not in (nonce, first["nonce"] + nonce) or _decode(final["header"]) != first["header"]:
            raise ValueError
        signed = b",".join((first["bare"], challenge, final["bare"]))
        signature = hmac.digest(verifier.stored_key, signed, verifier.hash)
        client_key = bytes(a ^ b for a, b in zip(_decode(final["proof"]), signature, strict=True))
        if not hmac.compare_digest(hashlib.new(verifier.hash, client_key).digest(), verifier.stored_key):
            raise self._guard.wrong_secret(first["name"].decode())
        self._guard.check_login(caller)
        self.caller = caller
        return b"v=" + base64.b64encode(hmac.digest(verifier.server_key, signed, verifier.hash))


def _parse(form: re.Pattern[bytes], message: bytes) -> re.Match[bytes]:
    match = form.fullmatch(message)
    if match is None:
        raise ValueError
    return match


def _decode(text: bytes) -> bytes:
    return base64.b64decode(text, validate=True)


def _check_acting(acting: bytes | None, name: bytes) -> None:
    if acting and acting != name:
        raise Fault(Code.UNAUTHENTICATED, "a user cannot act as another: leave the authorization id empty")
