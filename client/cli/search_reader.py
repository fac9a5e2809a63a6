"""A search that `skidway consume` reads as it would a consumer."""

from __future__ import annotations

import time

from skidway.client import Record
from skidway.client._admin.search import RecordSearch
from skidway.client._connection.facade import finish
from skidway.client.cli.errors import CommandFailed
from skidway.client.cli.output import count


class SearchReader:
    def __init__(self, search: RecordSearch, *, follows: bool, skip_deleted: bool) -> None:
        self._search = search
        self._follows = follows
        self._skip_deleted = skip_deleted
        self._found: list[Record] = []

    @property
    def at_end(self) -> bool:
        return self._search.done and not self._found and not self._follows

    @property
    def share_done(self) -> float:
        search = self._search
        return search.searched_offsets / max(1, search.searched_offsets + search.remaining_offsets)

    def poll(self, timeout: float, max_records: int) -> list[Record]:
        search = self._search
        if not self._found and not self.at_end:
            if search.done:
                time.sleep(timeout)
                search.extend()
            self._found = finish(search.step())
            if search.deleted_offsets and not self._skip_deleted:
                raise CommandFailed(
                    f"{count(search.deleted_offsets, 'offset')} were deleted before the search got to them: add "
                    "--skip-deleted to go on without them"
                )
        taken, self._found = self._found[:max_records], self._found[max_records:]
        return taken
