"""Removes the directories of deleted logs, off the event loop.

A directory is first renamed, so that a crash leaves its log whole or gone. It is then emptied, which needs no free
space, and stays as a sign that the log was not lost until the checkpoint has forgotten it.
"""

from __future__ import annotations

from contextlib import suppress
from itertools import groupby

from skidway.broker.storage.disk import Disk
from skidway.broker.storage.files import list_if_present, parent_of
from skidway.broker.storage.layout import DELETED, LogName


def empty_directories(disk: Disk, names: list[LogName]) -> dict[LogName, OSError]:
    """Returns the failures. It costs one sync per topic, however many partitions go."""
    failures: dict[LogName, OSError] = {}
    for parent, group in groupby(sorted(names), key=lambda name: parent_of(name.directory)):
        siblings = list(group)
        try:
            for name in siblings:
                with suppress(FileNotFoundError):
                    disk.rename(name.directory, name.directory + DELETED)
            with suppress(FileNotFoundError):
                disk.sync_dir(parent)
        except OSError as error:
            failures.update(dict.fromkeys(siblings, error))
            continue
        for name in siblings:
            try:
                for entry in list_if_present(disk, name.directory + DELETED):
                    disk.remove(f"{name.directory}{DELETED}/{entry}")
            except OSError as error:
                failures[name] = error
    return failures


def remove_directories(disk: Disk, names: list[LogName]) -> None:
    for name in names:
        with suppress(OSError):  # The next start finds it again.
            disk.remove_dir(name.directory + DELETED)
