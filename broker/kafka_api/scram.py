"""What the two requests about SCRAM credentials share."""

from __future__ import annotations

HASHES = {1: "sha256", 2: "sha512"}
"""By Kafka's number for the mechanism."""
MECHANISMS = {name: number for number, name in HASHES.items()}
