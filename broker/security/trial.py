"""A small certificate authority, for trials and tests. It never overwrites a file."""

from __future__ import annotations

import ipaddress
import os
import re
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from skidway.broker.config import NodeError
from skidway.coordinator.metadata.access import check_user_name
from skidway.wire.errors import Fault

_HOST = re.compile(r"(\*\.)?([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
_CA_DAYS = 3650
_CLOCK_SKEW = timedelta(hours=1)

_Authority = tuple[x509.Certificate, ec.EllipticCurvePrivateKey]


def make_credentials(directory: Path, hosts: Sequence[str], users: Sequence[str] = (), days: int = 365) -> list[Path]:
    """Write a node certificate for `hosts`, if any, and a client certificate for each of `users`.

    The CA and the secrets are made unless the directory has them. Returns the new files.
    """
    names = [_host_name(host) for host in dict.fromkeys(hosts)]
    for user in users:
        try:
            check_user_name(user)
        except Fault as fault:
            raise NodeError(str(fault)) from None
    files: dict[str, bytes] = {}
    if os.path.lexists(directory / "ca.crt") or os.path.lexists(directory / "ca.key"):
        authority = _read_authority(directory)
    else:
        authority = _issue(f"Skidway trial CA {secrets.token_hex(4)}", None, _CA_DAYS)
        files |= _as_files("ca", authority)
    if names:
        # No user can have this common name, and the certificate is good for serving only.
        files |= _as_files("node", _issue("Skidway node", authority, days, names))
        for name in ("cluster.secret", "admin.secret"):
            if not (directory / name).exists():
                files[name] = f"{secrets.token_hex(32)}\n".encode()
    for user in users:
        files |= _as_files(f"user-{user}", _issue(user, authority, days))
    if taken := [name for name in files if os.path.lexists(directory / name)]:
        raise NodeError(
            f"{str(directory)!r} already has {' and '.join(taken)}, so nothing was written: "
            "remove what you want made again, or choose another directory"
        )
    directory.mkdir(parents=True, exist_ok=True)
    for name, contents in files.items():
        mode = 0o644 if name.endswith(".crt") else 0o600
        with open(os.open(directory / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(contents)
    return [directory / name for name in files]


def _host_name(host: str) -> x509.GeneralName:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        if len(host) > 253 or not _HOST.fullmatch(host.lower()):
            raise NodeError(f"{host!r} is no host: give a name, *.DOMAIN or an IP address, without a port") from None
        return x509.DNSName(host.lower())
    if address.is_unspecified:
        raise NodeError(f"nobody dials {host}: give the names and addresses by which the brokers are reached")
    return x509.IPAddress(address)


def _read_authority(directory: Path) -> _Authority:
    try:
        certificate = x509.load_pem_x509_certificate((directory / "ca.crt").read_bytes())
        key = serialization.load_pem_private_key((directory / "ca.key").read_bytes(), None)
        if isinstance(key, ec.EllipticCurvePrivateKey) and key.public_key() == certificate.public_key():
            return certificate, key
    except (FileNotFoundError, ValueError, TypeError):
        pass
    raise NodeError(
        f"ca.crt and ca.key in {str(directory)!r} are not a pair that `skidway certs` made: choose another directory"
    )


def _issue(name: str, authority: _Authority | None, days: int, hosts: Sequence[x509.GeneralName] = ()) -> _Authority:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    issuer, signer = (authority[0].subject, authority[1]) if authority else (subject, key)
    is_ca, now = authority is None, datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=not is_ca,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
    )
    if hosts:
        builder = builder.add_extension(x509.SubjectAlternativeName(hosts), critical=False)
    if not is_ca:
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
    return builder.sign(signer, hashes.SHA256()), key


def _as_files(stem: str, pair: _Authority) -> dict[str, bytes]:
    pem = serialization.Encoding.PEM
    key = pair[1].private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return {f"{stem}.crt": pair[0].public_bytes(pem), f"{stem}.key": key}
