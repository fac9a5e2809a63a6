"""The client's side of SASL: PLAIN (RFC 4616) and SCRAM (RFC 5802).

Kafka hashes a secret as it is, without the SASLprep that the RFC and SCRAM libraries apply.
"""

from __future__ import annotations

import hashlib
import hmac
import secrets
import ssl
from base64 import b64decode, b64encode
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

_HASHES = {"SCRAM-SHA-256": "sha256", "SCRAM-SHA-512": "sha512"}
_ITERATIONS = range(4096, 1_000_001)

Exchange = Callable[[bytes], Awaitable[bytes]]


@dataclass(frozen=True, kw_only=True)
class Login:
    tls: ssl.SSLContext | None = None
    mechanism: str = "PLAIN"
    user: str | None = None
    secret: str = field(default="", repr=False)

    async def authenticate(self, exchange: Exchange) -> None:
        """Raises ValueError if the broker's part of SCRAM is wrong."""
        if self.mechanism == "PLAIN":
            await exchange(f"\0{self.user}\0{self.secret}".encode())
        else:
            await _scram(_HASHES[self.mechanism], self.user or "", self.secret, exchange)


async def _scram(algorithm: str, user: str, secret: str, exchange: Exchange) -> None:
    nonce = secrets.token_hex(24)
    first = f"n={user.replace('=', '=3D').replace(',', '=2C')},r={nonce}"
    challenge = (await exchange(f"n,,{first}".encode())).decode()
    fields = {part[:1]: part[2:] for part in challenge.split(",")}
    iterations = int(fields.get("i", 0))
    if not fields.get("r", "").startswith(nonce) or iterations not in _ITERATIONS:
        raise ValueError("its SCRAM challenge is not valid")
    salted = hashlib.pbkdf2_hmac(algorithm, secret.encode(), b64decode(fields.get("s", "")), iterations)
    final = f"c=biws,r={fields['r']}"
    transcript = f"{first},{challenge},{final}".encode()
    key = hmac.digest(salted, b"Client Key", algorithm)
    signature = hmac.digest(hashlib.new(algorithm, key).digest(), transcript, algorithm)
    proof = bytes(a ^ b for a, b in zip(key, signature, strict=True))
    answer = await exchange(f"{final},p=".encode() + b64encode(proof))
    expected = hmac.digest(hmac.digest(salted, b"Server Key", algorithm), transcript, algorithm)
    if not hmac.compare_digest(answer.split(b",")[0], b"v=" + b64encode(expected)):
        raise ValueError("it cannot prove that it knows the user")
