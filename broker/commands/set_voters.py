"""`skidway set-voters`: from one voter to three or five, with the brokers stopped.

The lone voter's metadata is written out as a seed, and its Raft store is set aside. The new voters then found a Raft
group as any empty ones would, and the first controller commits the seed in place of a new cluster's metadata.
Every step can be repeated, so after a crash the command is simply run again.
"""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from skidway.broker.commands.directory import RAFT_DIRECTORY, check_formats, locked, read_raft, replay
from skidway.broker.config import NodeError, parse_voters
from skidway.broker.node import identity
from skidway.broker.storage.disk import RealDisk
from skidway.broker.storage.files import DamagedFile, NewerFormat
from skidway.client.cli.errors import CommandFailed, UsageError
from skidway.client.cli.output import note
from skidway.coordinator.metadata.changes import NewerMetadata, encode_snapshot
from skidway.coordinator.raft.api import RaftStoreError

_OLD_RAFT = "raft.one-voter"


def set_voters(*, voters: str, data_dir: Path = Path("skidway-data")) -> None:
    """Turn a stopped cluster with one voter into one with three or five, keeping its records and commits.

    Parameters
    ----------
    voters
        The list that `serve --voters` will get from now on. It must hold the present voter.
    data_dir
        The stopped broker's data directory.
    """
    try:
        new = tuple(parse_voters(voters))
    except NodeError as error:
        raise UsageError(str(error)) from None
    if not (data_dir / identity.IDENTITY_FILE).is_file():
        raise UsageError(f"{str(data_dir)!r} is not a broker's data directory: give the right one with --data-dir")
    try:
        with locked(data_dir), closing(RealDisk(data_dir)) as disk:
            check_formats(data_dir)
            node_id = _convert(disk, data_dir, new)
    except (NodeError, DamagedFile, NewerFormat, NewerMetadata, RaftStoreError) as error:
        raise CommandFailed(str(error)) from None
    note(f"Node {node_id} is ready for voters {list(new)}. Start it, and every other voter, with that --voters list.")


def _convert(disk: RealDisk, directory: Path, voters: tuple[int, ...]) -> int:
    found = identity.read_identity(disk)
    if found is None:
        raise NodeError("the identity file has gone: check --data-dir")
    if found.voters == voters:
        return found.node_id
    if len(found.voters) > 1:
        raise NodeError(
            f"the cluster has voters {list(found.voters)}, and only a lone voter can be joined by more: "
            "to replace a voter, start an empty broker with its id and address"
        )
    if found.voters[0] not in voters:
        raise NodeError(f"--voters must hold the present voter, node {found.voters[0]}, which has the metadata")
    if found.node_id != found.voters[0]:
        if found.node_id in voters:
            identity.write_seed(disk, b"")
    elif (contents := read_raft(directory)) is not None:
        # All that a lone voter has stored is committed.
        identity.write_seed(disk, encode_snapshot(replay(contents)))
        disk.rename(RAFT_DIRECTORY, _OLD_RAFT)
        disk.sync_dir("")
    elif not identity.read_seed(disk):
        raise NodeError("the directory has no Raft store, and so no metadata to hand on: restore it from a backup")
    identity.write_identity(disk, replace(found, voters=voters))
    return found.node_id
