"""The credentials of a secure `Cluster`."""

from __future__ import annotations

from pathlib import Path


def secure_settings(directory: Path) -> dict[str, str]:
    """Makes the files, unless an earlier cluster in this place has."""
    if not (directory / "node.crt").exists():
        from skidway.broker.security.trial import make_credentials  # Slow to import.

        make_credentials(directory, ["127.0.0.1", "localhost"])
    files = {
        "tls-cert": "node.crt",
        "tls-key": "node.key",
        "tls-ca": "ca.crt",
        "cluster-secret-file": "cluster.secret",
        "admin-secret-file": "admin.secret",
    }
    return {"auth": "true"} | {setting: str(directory / name) for setting, name in files.items()}
