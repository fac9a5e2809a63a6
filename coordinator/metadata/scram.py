"""Secrets as they are stored: SCRAM's salted hashes (RFC 5802), from which nobody can log in."""

from __future__ import annotations

import hashlib
import hmac
from dataclasses import dataclass, field

from skidway.wire.errors import Code, Fault

HASHES = ("sha256", "sha512")
ITERATIONS = 8192
"""Kafka's clients repeat this work for each connection, and its tools take 4096 to 16384."""

_MIN_SECRET = 8
_MAX_SECRET_BYTES = 1024
_ALLOWED_ITERATIONS = range(4096, 16385)
_MAX_SALT_BYTES = 256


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

    def checked(self) -> Verifier:
        """Of one that a caller has sent."""
        if self.hash not in HASHES:
            raise Fault(Code.INVALID_ARGUMENT, f"{self.hash[:20]!r} is not a secret's hash: use {' or '.join(HASHES)}")
        for key in (self.stored_key, self.server_key):
            _check(self.hash, self.salt, self.iterations, key)
        return self


@dataclass(frozen=True, slots=True)
class SaltedSecret:
    """A secret after the slow part of the hashing, as Kafka's clients send it. It is still enough to log in with."""

    hash: str
    salt: bytes
    iterations: int
    salted: bytes = field(repr=False)

    def verifier(self) -> Verifier:
        _check(self.hash, self.salt, self.iterations, self.salted)
        return _verifier(self.hash, bytes(self.salted), bytes(self.salt), self.iterations)


def _check(hash_name: str, salt: bytes, iterations: int, digest: bytes) -> None:
    if iterations not in _ALLOWED_ITERATIONS:
        lowest, highest = _ALLOWED_ITERATIONS[0], _ALLOWED_ITERATIONS[-1]
        raise Fault(Code.INVALID_ARGUMENT, f"{iterations} iterations were given: use {lowest} to {highest}")
    size = hashlib.new(hash_name).digest_size
    if len(digest) != size or not 0 < len(salt) <= _MAX_SALT_BYTES:
        raise Fault(Code.INVALID_ARGUMENT, f"give a salt of 1 to {_MAX_SALT_BYTES} bytes, and a hash of {size}")


def derive(hash_name: str, secret: bytes, salt: bytes, iterations: int) -> Verifier:
    return _verifier(hash_name, hashlib.pbkdf2_hmac(hash_name, secret, salt, iterations), salt, iterations)


def _verifier(hash_name: str, salted: bytes, salt: bytes, iterations: int) -> Verifier:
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
