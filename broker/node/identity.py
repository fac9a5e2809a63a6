"""The small files of a data directory: whose it is, whether it was closed cleanly, and a change of voters."""

from __future__ import annotations

import json
from dataclasses import dataclass

import structlog

from skidway.broker.config import NodeConfig, NodeError
from skidway.broker.storage.disk import Disk
from skidway.broker.storage.files import DamagedFile, read_checked, remove_if_present, write_checked
from skidway.coordinator.metadata.levels import FIRST_LEVEL

IDENTITY_FILE = "identity"
CLEAN_STOP_FILE = "clean-stop"
SEED_FILE = "seed"

log = structlog.get_logger()


@dataclass(frozen=True)
class Identity:
    cluster_id: str
    node_id: int
    voters: tuple[int, ...]
    feature_level: int = FIRST_LEVEL
    """It is the file's format too, so a release that is too old for the cluster refuses the whole directory."""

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
    level = fields.get("feature_level", FIRST_LEVEL)
    return Identity(fields["cluster_id"], fields["node_id"], tuple(fields["voters"]), level)


def write_identity(disk: Disk, identity: Identity) -> None:
    fields = {"cluster_id": identity.cluster_id, "node_id": identity.node_id, "voters": identity.voters}
    if identity.feature_level > FIRST_LEVEL:
        fields["feature_level"] = identity.feature_level
    write_checked(disk, IDENTITY_FILE, json.dumps(fields).encode(), identity.feature_level)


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


def read_seed(disk: Disk) -> bytes | None:
    """What `skidway set-voters` left for the cluster's new voters: see `Status.seed`."""
    try:
        return read_checked(disk, SEED_FILE)
    except DamagedFile:
        raise NodeError("the seed file is damaged: run `skidway set-voters` again") from None


def write_seed(disk: Disk, snapshot: bytes) -> None:
    write_checked(disk, SEED_FILE, snapshot)


def remove_seed(disk: Disk) -> None:
    remove_if_present(disk, SEED_FILE)
    disk.sync_dir("")
