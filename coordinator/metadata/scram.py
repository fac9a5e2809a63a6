"""Secrets as they are stored: SCRAM's salted hashes (RFC 5802), from which nobody can log in."""

from __future__ import annotations

import hashlib
import hmac
from dataclasses import dataclass

from skidway.wire.errors import Code, Fault

HASHES = ("sha256", "sha512")
ITERATIONS = 8192
"""Kafka's clients repeat this work for each connection, and its tools take 4096 to 16384."""

_MIN_SECRET = 8
_MAX_SECRET_BYTES = 1024


@dataclass(frozen=True, slots=True, repr=False)
class Verifier:
    hash: str
    salt: bytes
    iterations: int
    stored_key: bytes
    server_key: bytes

    def accepts(self, secret: bytes) -> bool:
        """Slow on purpose: keep it off the event loop."""
        return hmac.compare_digest(derive(self.hash, secret, self.salt, self.iterations).stored_key, self.stored_key)


def derive(hash_name: str, secret: bytes, salt: bytes, iterations: int) -> Verifier:
    salted = hashlib.pbkdf2_hmac(hash_name, secret, salt, iterations)
    stored_key = hashlib.new(hash_name, hmac.digest(salted, b"Client Key", hash_name)).digest()
    return Verifier(hash_name, salt, iterations, stored_key, hmac.digest(salted, b"Server Key", hash_name))


def hash_secret(secret: str, salt: bytes) -> tuple[Verifier, ...]:
    """One verifier for each of `HASHES`. The text is not normalised, because Kafka's clients do not do so either."""
    if len(secret) < _MIN_SECRET or len(secret.encode()) > _MAX_SECRET_BYTES or not secret.isprintable():
        raise Fault(
            Code.INVALID_ARGUMENT,
            f"a secret must be one line of printable text, from {_MIN_SECRET} characters to {_MAX_SECRET_BYTES} bytes",
        )
    return tuple(derive(name, secret.encode(), salt, ITERATIONS) for name in HASHES)
