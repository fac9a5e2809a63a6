"""The security settings, checked. A node is never open to the network by omission."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from skidway.broker.config import NodeError, parse_address
from skidway.wire.hosts import is_loopback

_TLS = ("tls-cert", "tls-key", "tls-ca")
NAMES = (*_TLS, "auth", "cluster-secret-file", "admin-secret-file", "insecure")

_TRIAL = "`skidway certs` makes the files for a trial"


class TlsPaths(NamedTuple):
    cert: Path
    key: Path
    ca: Path


@dataclass(frozen=True)
class SecurityConfig:
    tls: TlsPaths | None = None
    auth: bool = False
    cluster_secret_file: Path | None = None
    admin_secret_file: Path | None = None
    peer_host: str | None = None
    """The name by which other nodes dial this one, which its certificate must name. None for a lone node."""


def resolve_security(values: Mapping[str, str], peer_address: str | None, auth: bool, insecure: bool) -> SecurityConfig:
    def path(name: str) -> Path | None:
        return Path(values[name]).expanduser() if name in values else None

    missing = [f"--{name}" for name in _TLS if name not in values]
    if 0 < len(missing) < len(_TLS):
        raise NodeError(f"TLS needs --tls-cert, --tls-key and --tls-ca together: add {' and '.join(missing)}")
    tls = None if missing else TlsPaths(*(Path(values[name]).expanduser() for name in _TLS))
    if tls is None and (auth or "cluster-secret-file" in values):
        raise NodeError(
            f"{'--auth' if auth else '--cluster-secret-file'} needs TLS, or secrets would cross the network in the "
            f"clear: add --tls-cert, --tls-key and --tls-ca. {_TRIAL}"
        )
    if auth and "cluster-secret-file" not in values:
        raise NodeError(f"--auth needs --cluster-secret-file, by which the nodes know each other. {_TRIAL}")
    if not auth and "admin-secret-file" in values:
        raise NodeError("--admin-secret-file has no effect without --auth: add --auth, or remove it")
    # Going by the name means that a listener added later is covered too.
    for name in sorted(name for name in values if name.endswith("listen")):
        address = parse_address(values[name], f"--{name}")
        if not (auth or insecure or is_loopback(address.host)):
            needed = "--auth" if tls else "--tls-cert, --tls-key, --tls-ca and --auth"
            raise NodeError(
                f"--{name} is {address}, where anyone on the network could read, write and delete everything: "
                f"add {needed} ({_TRIAL}), or accept that with --insecure (SKIDWAY_INSECURE=1)"
            )
    peer_host = parse_address(peer_address).host if peer_address else None
    return SecurityConfig(tls, auth, path("cluster-secret-file"), path("admin-secret-file"), peer_host)
