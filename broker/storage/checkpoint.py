"""The one file that records how far every log has got, so that progress costs one sync a second and not one per log.

It may lag, and is never ahead: what it calls flushed was flushed. An entry is void once its log has been cut again.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import NamedTuple

from skidway.broker.storage.disk import Disk
from skidway.broker.storage.files import read_checked, write_checked
from skidway.broker.storage.layout import CHECKPOINT, LogName, parse_directory
from skidway.broker.storage.state import encode


class Progress(NamedTuple):
    cuts: int = 0
    start_offset: int = 0
    high_watermark: int = 0
    flushed_offset: int = 0
    has_state_file: bool = False
    sync_failed: bool = False
    # Those that began after the state file was saved. A batch's checksum does not cover its epoch.
    epochs: tuple[tuple[int, int], ...] = ()


def write_checkpoint(disk: Disk, logs: Mapping[LogName, Progress]) -> None:
    rows = {name.directory: progress for name, progress in logs.items()}
    write_checked(disk, CHECKPOINT, encode({"fields": Progress._fields, "logs": rows}))


def read_checkpoint(disk: Disk) -> dict[LogName, Progress] | None:
    """None if there is none. Raises DamagedFile or NewerFormat."""
    payload = read_checked(disk, CHECKPOINT)
    if payload is None:
        return None
    stored = json.loads(payload)
    logs = {}
    for directory, row in stored["logs"].items():
        progress = Progress(**dict(zip(stored["fields"], row, strict=True)))
        if name := parse_directory(directory):
            logs[name] = progress._replace(epochs=tuple((epoch, offset) for epoch, offset in progress.epochs))
    return logs
