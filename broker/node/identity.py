"""Two small files in the data directory: whose it is, and whether its last process stopped with everything flushed."""

from __future__ import annotations

import json
from dataclasses import dataclass

import structlog

from skidway.broker.config import NodeConfig, NodeError
from skidway.broker.storage.disk import Disk
from skidway.broker.storage.files import DamagedFile, read_checked, write_checked

IDENTITY_FILE = "identity"
CLEAN_STOP_FILE = "clean-stop"

log = structlog.get_logger()


@dataclass(frozen=True)
class Identity:
    cluster_id: str
    node_id: int
    voters: tuple[int, ...]

    def check(self, config: NodeConfig) -> None:
        if self.node_id != config.node_id:
            raise NodeError(
                f"the data directory belongs to node {self.node_id}, not node {config.node_id}: "
                f"start with --node-id {self.node_id}, or use another --data-dir"
            )
        if self.voters != tuple(sorted(config.voters)):
            raise NodeError(
                f"the data directory belongs to a cluster whose voters are {list(self.voters)}, not "
                f"{sorted(config.voters)}: start with that cluster's --voters, or use another --data-dir"
            )


def read_identity(disk: Disk) -> Identity | None:
    """None for a directory that has never belonged to a cluster. Raises `DamagedFile`."""
    payload = read_checked(disk, IDENTITY_FILE)
    if payload is None:
        return None
    fields = json.loads(payload)
    return Identity(fields["cluster_id"], fields["node_id"], tuple(fields["voters"]))


def write_identity(disk: Disk, identity: Identity) -> None:
    fields = {"cluster_id": identity.cluster_id, "node_id": identity.node_id, "voters": identity.voters}
    write_checked(disk, IDENTITY_FILE, json.dumps(fields).encode())


def take_clean_epoch(disk: Disk) -> int:
    """The broker epoch of the last clean stop, or 0. The mark is gone for good before this returns."""
    try:
        payload = read_checked(disk, CLEAN_STOP_FILE)
    except DamagedFile:
        log.warning("the mark of the last stop is damaged, so that stop counts as a crash")
        payload = b'{"broker_epoch": 0}'
    if payload is None:
        return 0
    disk.remove(CLEAN_STOP_FILE)
    disk.sync_dir("")
    return int(json.loads(payload)["broker_epoch"])


def mark_clean_stop(disk: Disk, broker_epoch: int) -> None:
    write_checked(disk, CLEAN_STOP_FILE, json.dumps({"broker_epoch": broker_epoch}).encode())
