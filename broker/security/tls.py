"""The node's certificate, key and CA. They are put in force only together, and only after a trial handshake."""

from __future__ import annotations

import contextlib
import re
import ssl
from dataclasses import dataclass
from typing import Any

from skidway.broker.config import NodeError
from skidway.broker.security.config import TlsPaths
from skidway.broker.security.watched_files import WatchedFiles

_PEM_BLOCK = re.compile(rb"-----BEGIN ([A-Z0-9 ]+)-----.+?-----END \1-----", re.DOTALL)
_HANDSHAKE_FLIGHTS = 4


@dataclass(frozen=True, eq=False, repr=False)
class TlsMaterial:
    cert: bytes
    key: bytes
    ca: bytes
    context: ssl.SSLContext

    def is_valid_for(self, host: str) -> bool:
        """Whether a client that dialled this host would accept the certificate."""
        try:
            _shake_hands(self, host)
        except (ssl.SSLError, ValueError):
            return False
        return True


class Tls:
    def __init__(self, paths: TlsPaths, peer_host: str | None) -> None:
        self._paths = paths
        self._peer_host = peer_host
        self.files = WatchedFiles({"--tls-cert": paths.cert, "--tls-key": paths.key, "--tls-ca": paths.ca}, self._load)

    @property
    def material(self) -> TlsMaterial:
        return self.files.value

    def server_context(self, *, client_certificates: bool = False) -> ssl.SSLContext:
        """For an asyncio listener: each connection gets the certificate then in force.

        With `client_certificates`, a client may show one, and the handshake fails if the CA did not sign it.
        """

        def use_current(connection: Any, _name: str | None, _context: object) -> None:
            connection.context = self.material.context

        context = _server_context()
        context.verify_mode = ssl.CERT_OPTIONAL if client_certificates else ssl.CERT_NONE
        context.sni_callback = use_current  # Called for every handshake, even one that names no host.
        return context

    def _load(self, cert: bytes, key: bytes, ca: bytes) -> TlsMaterial:
        paths = self._paths
        _check_pem(cert, "CERTIFICATE", f"--tls-cert {str(paths.cert)!r}")
        _check_pem(key, "PRIVATE KEY", f"--tls-key {str(paths.key)!r}")
        _check_pem(ca, "CERTIFICATE", f"--tls-ca {str(paths.ca)!r}")
        _check_key(key, f"--tls-key {str(paths.key)!r}")
        material = TlsMaterial(cert, key, ca, _server_context())
        # The listener's context decides whether a certificate is asked for; this one, whether Python reveals it.
        material.context.verify_mode = ssl.CERT_OPTIONAL
        try:
            material.context.load_cert_chain(paths.cert, paths.key, password="")
            material.context.load_verify_locations(cadata=_ascii(ca))
            _shake_hands(material, self._peer_host)
        except ssl.SSLCertVerificationError as error:
            dialled = f" for {self._peer_host}, the name that other nodes dial" if self._peer_host else ""
            raise NodeError(
                f"--tls-cert {str(paths.cert)!r} would be refused ({error.verify_message.rstrip('.')}): "
                f"give a current server certificate from --tls-ca{dialled}"
            ) from None
        except (OSError, ValueError) as error:
            if getattr(error, "reason", "") in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise NodeError("--tls-key is not the key of --tls-cert: give the pair that belongs together") from None
            raise NodeError(f"--tls-cert, --tls-key or --tls-ca is damaged ({error}): replace it") from None
        return material


def common_name(connection: ssl.SSLObject | ssl.SSLSocket | None) -> str | None:
    """Of the certificate that a client showed: empty unless it has exactly one. None if it showed none."""
    certificate: Any = connection.getpeercert() if connection is not None else None
    if not certificate:
        return None
    names = [value for part in certificate.get("subject", ()) for key, value in part if key == "commonName"]
    return names[0] if len(names) == 1 else ""


def _server_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # A resumed session would outlive the CA that admitted it.
    context.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION
    context.num_tickets = 0
    return context


def _check_pem(data: bytes, kind: str, file: str) -> None:
    """OpenSSL takes what it can from a file that was cut short."""
    kinds = _PEM_BLOCK.findall(data)
    if not any(found.endswith(kind.encode()) for found in kinds):
        raise NodeError(f"{file} holds no whole {kind.lower()} in PEM form: give a file with BEGIN {kind} in it")
    if b"-----" in _PEM_BLOCK.sub(b"", data):
        raise NodeError(f"{file} is cut short: write it again")


def _check_key(key: bytes, file: str) -> None:
    """gRPC has its own TLS library, which serves with fewer kinds of key than the trial handshake's."""
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric import ec, rsa
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    try:
        loaded = load_pem_private_key(key, None)
    except TypeError:
        raise NodeError(f"{file} is encrypted: give it without a passphrase") from None
    except (ValueError, UnsupportedAlgorithm):
        raise NodeError(f"{file} is damaged: replace it") from None
    is_curve = isinstance(loaded, ec.EllipticCurvePrivateKey) and loaded.curve.name in ("secp256r1", "secp384r1")
    if not is_curve and not isinstance(loaded, rsa.RSAPrivateKey):
        raise NodeError(f"{file} is a kind of key that gRPC cannot serve with: use RSA, or ECDSA on P-256 or P-384")


def _ascii(pem: bytes) -> str:
    return pem.decode("ascii", errors="ignore")  # Bundles have comments in any language.


def _shake_hands(material: TlsMaterial, host: str | None) -> None:
    dialling = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    dialling.check_hostname = host is not None
    dialling.load_verify_locations(cadata=_ascii(material.ca))
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = dialling.wrap_bio(down, up, server_hostname=host)
    server = material.context.wrap_bio(up, down, server_side=True)
    for _ in range(_HANDSHAKE_FLIGHTS):
        for end in (client, server):
            with contextlib.suppress(ssl.SSLWantReadError):
                end.do_handshake()
    client.do_handshake()
