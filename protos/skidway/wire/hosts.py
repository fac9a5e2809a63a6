"""What can be told from a host's name or address alone, without asking a resolver."""

from __future__ import annotations

import ipaddress


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach a port that listens there. In doubt it says no, as security rests on it."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def dials_this_machine(host: str) -> bool:
    """Wider than `is_loopback`: 0.0.0.0 is this machine to one who dials it, and every network to one who listens."""
    host = host.strip("[]").lower().rstrip(".")
    return is_loopback(host) or host.endswith(".localhost") or host in ("0.0.0.0", "::")
