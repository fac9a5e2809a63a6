"""A value made from files, and made again when they change. Files that make no good value leave the last one in force.

Contents are compared, not times, so that it works however the files are replaced: Kubernetes swaps a symbolic link.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Generic, TypeVar

import structlog

from skidway.broker.config import NodeError

_MAX_FILE_BYTES = 4 * 1024 * 1024
_T = TypeVar("_T")

log = structlog.get_logger()


class WatchedFiles(Generic[_T]):
    def __init__(self, paths: Mapping[str, Path], make: Callable[..., _T]) -> None:
        """`paths` is by flag. `make` takes each file's bytes and raises `NodeError`, as this does."""
        self._paths = paths
        self._make = make
        self._contents = self._read()
        self._complaint = ""
        self.value = make(*self._contents)

    def refresh(self) -> bool:
        """Returns whether the value is new. Blocks."""
        try:
            contents = self._read()
            if contents == self._contents:
                self._complaint = ""
                return False
            value = self._make(*contents)
            if self._read() != contents:
                return False  # Still being written.
        except NodeError as error:
            if str(error) != self._complaint:
                self._complaint = str(error)
                log.error("cannot reload; the old files stay in use", files=list(self._paths), reason=str(error))
            return False
        self.value, self._contents, self._complaint = value, contents, ""
        log.info("reloaded", files=list(self._paths))
        return True

    def _read(self) -> list[bytes]:
        contents = []
        for flag, path in self._paths.items():
            try:
                with path.open("rb") as file:
                    contents.append(file.read(_MAX_FILE_BYTES))
            except OSError as error:
                raise NodeError(f"cannot read {flag} {str(path)!r}: {error.strerror}") from None
        return contents
