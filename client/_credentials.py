"""How a client trusts the brokers and logs in. Credentials come only with TLS, so none is sent in the clear."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import os
import ssl
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from skidway.client import _checks as check
from skidway.client._connection.native import monotonic, true_wall_time
from skidway.client._errors import InvalidArgumentError

if TYPE_CHECKING:
    from skidway.wire.proof import Signer

_REREAD_SECONDS = 1.0
_RESIGN_SECONDS = 120.0
_PROBE_SECONDS = 2.0
_MAX_FILE_BYTES = 4 * 1024 * 1024
_FILES = ("ca_file", "cert_file", "key_file", "secret_file")

_File = str | os.PathLike[str] | None


@dataclass(frozen=True, kw_only=True)
class Security:
    """Turns TLS on, and says how to log in: as `user` with a secret, or with a certificate. Files are PEM.

    A running client follows changes to the files.

    Args:
        ca_file: The CAs that sign the brokers' certificates. Without it, the public CAs are trusted.
        user: The user's name, with `secret` or `secret_file`.
        secret: The user's secret.
        secret_file: A file that holds the secret.
        cert_file: A client certificate, whose common name is the user's name.
        key_file: Its private key.
    """

    ca_file: _File = None
    user: str | None = None
    secret: str | None = field(default=None, repr=False)
    secret_file: _File = None
    cert_file: _File = None
    key_file: _File = None

    def __post_init__(self) -> None:
        for name in _FILES:
            if not isinstance(getattr(self, name), str | os.PathLike | None):
                raise InvalidArgumentError(f"{name} must be the path of a file.")
        if self.secret is not None and not (isinstance(self.secret, str) and self.secret.isprintable() and self.secret):
            raise InvalidArgumentError("The secret must be a string of one line that is not empty.")
        if self.user is not None and ":" in check.text("user", self.user):
            raise InvalidArgumentError("A user's name has no colon. Give the secret by itself.")
        secrets = (self.secret is not None) + (self.secret_file is not None)
        if secrets != (self.user is not None):
            raise InvalidArgumentError("To log in by name, give the user and either a secret or a secret file.")
        if (self.cert_file is None) != (self.key_file is None):
            raise InvalidArgumentError("To log in by certificate, give both the certificate file and its key file.")
        if self.user is not None and self.cert_file is not None:
            raise InvalidArgumentError("Log in either by name and secret or by certificate, not both.")


class _Loaded(NamedTuple):
    contents: list[bytes | None]
    basic: str | None
    signer: Signer | None
    proofs: dict[str, tuple[float, str]]


class Credentials:
    """A `Security` with its files read. One that is missing or half written later on leaves the old in use."""

    def __init__(self, security: Security) -> None:
        self._security = security
        paths = [getattr(security, name) for name in _FILES]
        self._paths = [None if path is None else os.path.abspath(os.path.expanduser(path)) for path in paths]
        self._loaded = self._load(self._read())
        self._read_at = monotonic()

    @property
    def ca(self) -> bytes | None:
        return self._current().contents[0]

    def metadata(self, address: str) -> tuple[tuple[str, str], ...]:
        """For a call on a TLS channel to this address."""
        loaded = self._current()
        if loaded.signer is None:
            return () if loaded.basic is None else (("authorization", loaded.basic),)
        host, now = _host(address), true_wall_time()
        signed_at, header = loaded.proofs.get(host, (0.0, ""))
        if not 0 <= now - signed_at < _RESIGN_SECONDS:
            header = f"Bearer {loaded.signer.sign(host, now)}"
            loaded.proofs[host] = (now, header)
        return (("authorization", header),)

    def _current(self) -> _Loaded:
        if monotonic() - self._read_at >= _REREAD_SECONDS:
            self._read_at = monotonic()
            with contextlib.suppress(InvalidArgumentError):
                if (contents := self._read()) != self._loaded.contents:
                    self._loaded = self._load(contents)
        return self._loaded

    def _read(self) -> list[bytes | None]:
        return [None if path is None else _read(name, path) for name, path in zip(_FILES, self._paths, strict=True)]

    def _load(self, contents: list[bytes | None]) -> _Loaded:
        ca, certificate, key, secret_line = contents
        if ca is not None:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=ca.decode("ascii", "ignore"))
            except (ssl.SSLError, ValueError):
                raise InvalidArgumentError(f"The CA file {self._paths[0]!r} is not certificates in PEM form.") from None
        basic = signer = None
        if self._security.user is not None:
            secret = (self._security.secret or "").encode() or (secret_line or b"").strip(b"\r\n")
            if not secret or b"\n" in secret:
                raise InvalidArgumentError(f"The secret file {self._paths[3]!r} must hold the secret, on one line.")
            basic = "Basic " + base64.b64encode(self._security.user.encode() + b":" + secret).decode()
        if certificate is not None and key is not None:
            from skidway.wire.proof import Signer  # Slow to import.

            try:
                signer = Signer(certificate, key)
            except ValueError as error:
                files = f"{self._paths[1]!r} and {self._paths[2]!r}"
                raise InvalidArgumentError(f"Cannot log in with {files}: {error}.") from None
        return _Loaded(contents, basic, signer, {})


def credentials_for(security: object) -> Credentials | None:
    if security is not None and not isinstance(security, Security):
        raise InvalidArgumentError(f"security must be a Security or None, not a {type(security).__name__}.")
    return None if security is None else Credentials(security)


async def speaks_tls(address: str) -> bool:
    """gRPC reports a TLS port that was dialled in plaintext as a closed connection, and no more."""
    host, port = _host(address), int(address.rpartition(":")[2])
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            # This context trusts nobody, so the handshake ends when a certificate is shown.
            _, writer = await asyncio.open_connection(host, port, ssl=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
            writer.close()
    except (OSError, ValueError) as error:
        return isinstance(error, ssl.SSLCertVerificationError)
    return True


def _host(address: str) -> str:
    return address.rpartition(":")[0].strip("[]").lower().rstrip(".")


def _read(name: str, path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(_MAX_FILE_BYTES)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "not a path"
        # Someone who confuses the arguments may have put the very secret or key here.
        shown = "" if name in ("secret_file", "key_file") else f" {path!r}"
        raise InvalidArgumentError(f"Cannot read the {name.replace('_', ' ')}{shown}: {cause}.") from None
