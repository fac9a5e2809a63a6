"""Key order in one partition: of each key's unfinished records, all but the oldest are blocked.

None of this is stored. A record is blocked until a scan in the order of offsets has seen its key, and a new dispatcher
scans the unfinished records again. A key remembers only so many of its later offsets, and then where to read on.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from skidway.coordinator.queues.bitmaps import BIT, lowest, offsets_of, span
from skidway.coordinator.queues.chunks import Chunk
from skidway.coordinator.queues.pages import Page, State

if TYPE_CHECKING:
    from skidway.coordinator.queues.partition import QueuePartition

NO_HEAD = -1

_ALWAYS_REMEMBERED = 2


@dataclass(slots=True, eq=False)
class Followers:
    """The records of one key after its oldest."""

    offsets: array[int] = field(default_factory=lambda: array("q"))
    count: int = 0
    resume: int | None = None
    """If set, those from here up to `last` are not in `offsets`."""
    last: int = 0


class KeyOrder:
    def __init__(self, partition: QueuePartition) -> None:
        self._partition = partition
        self._usage = partition.backlog.usage
        self._size = partition.backlog.budgets.page_offsets
        self.scanned = 0
        """The keys of all unfinished records below it are known."""
        self.heads: dict[bytes, int] = {}
        """The offset of each key's oldest unfinished record, or NO_HEAD while that has to be read again."""
        self.keys: dict[int, bytes] = {}
        """The other way round."""
        self.followers: dict[bytes, Followers] = {}
        self._remembered = 0
        self._resuming: dict[int, dict[bytes, None]] = {}
        """By the base of the page where they resume."""
        self._exhausted: dict[bytes, None] = {}
        """They have followers, and remember none."""

    def close(self) -> None:
        self._usage.keys.add(-len(self.heads))
        self._usage.followers.add(-self._remembered)

    def is_leased(self, key: bytes) -> bool:
        head = self.heads.get(key, NO_HEAD)
        return head != NO_HEAD and self._partition.has(head, State.LEASED)

    def next_to_scan(self) -> int | None:
        """None once the scan has reached the cursor."""
        if self.scanned < self._partition.cursor:
            offset = self._partition.next_blocked(self.scanned)
            self.scanned = self._partition.cursor if offset is None else offset
            return offset
        return None

    def waits_for_lease(self) -> bool:
        """A leased record that is gone from the log may have any key, so nothing after it can be leased."""
        offset = self.next_to_scan()
        return offset is not None and bool(self._partition.page_at(offset).missing & BIT[offset % self._size])

    def next_to_refill(self) -> int | None:
        while self._exhausted:
            key = next(iter(self._exhausted))
            followers = self.followers[key]
            self._resume_at(key, followers, self._partition.next_blocked(followers.resume or 0))
            if followers.resume is not None:
                self._exhausted[key] = self._exhausted.pop(key)  # So that each gets its turn.
                return followers.resume
            self._settle(key, followers, {})
        return None

    def see(self, page: Page, chunk: Chunk, touched: dict[Page, None]) -> None:
        """`touched` gains the other pages in which a record was unblocked."""
        if chunk.base in self._resuming:
            self._refill(page, chunk, touched)
        start = self.next_to_scan()
        if start is None or not max(chunk.start, chunk.base) <= start < chunk.end or self._usage.keys.room() <= 0:
            return
        unseen = page.blocked & span(start - page.base, chunk.end - page.base)
        absent = unseen & ~chunk.mask
        self.scanned = page.base + lowest(absent) if absent else chunk.end
        self._scan(page, chunk, unseen & span(0, self.scanned - page.base))

    def _scan(self, page: Page, chunk: Chunk, mask: int) -> None:
        heads, keys, all_followers, base = self.heads, self.keys, self.followers, page.base
        most, before = self._most_remembered(), len(heads)
        blocked = remembered = 0
        for offset, key in _keys_of(chunk, mask):
            if key is None:
                continue
            if key not in heads:
                heads[key], keys[offset] = offset, key
                continue
            blocked |= BIT[offset - base]
            followers = all_followers.get(key)
            if followers is None:
                followers = all_followers[key] = Followers()
            followers.count += 1
            followers.last = offset
            if followers.resume is None:
                if len(followers.offsets) < most:
                    followers.offsets.append(offset)
                    remembered += 1
                else:
                    self._resume_at(key, followers, offset)
        page.blocked = page.blocked & ~mask | blocked
        self._usage.keys.add(len(heads) - before)
        self._remember(remembered)

    def _refill(self, page: Page, chunk: Chunk, touched: dict[Page, None]) -> None:
        """One read serves every key that resumes in it."""
        everyone = ((key, self.followers[key]) for key in self._resuming[chunk.base])
        resuming = {key: each for key, each in everyone if chunk.start <= (each.resume or 0) < chunk.end}
        if not resuming:
            return
        most, stops = self._most_remembered(), dict[bytes, int]()
        for offset, key in _keys_of(chunk, page.blocked & chunk.mask):
            if key in resuming and (resuming[key].resume or 0) <= offset <= resuming[key].last and key not in stops:
                if len(resuming[key].offsets) < most:
                    resuming[key].offsets.append(offset)
                    self._remember(1)
                else:
                    stops[key] = offset
        after = self._partition.next_blocked(chunk.end)
        for key, followers in resuming.items():
            self._resume_at(key, followers, stops.get(key, after))
            self._settle(key, followers, touched)

    def finished(self, offsets: Iterable[int], touched: dict[Page, None]) -> None:
        heads, keys, all_followers = self.heads, self.keys, self.followers
        pop_key, find_followers, find_page, size = keys.pop, all_followers.get, self._partition.pages.get, self._size
        freed = promoted = 0
        for offset in offsets:
            if (key := pop_key(offset, None)) is None:
                continue
            if (followers := find_followers(key)) is None:
                del heads[key]
                freed += 1
                continue
            # The usual case of `_settle`, which would take twice as long.
            if followers.resume is None:
                head = followers.offsets[0]
                page, bit = find_page(head - head % size), BIT[head % size]
                if page is not None and page.blocked & bit:
                    page.blocked ^= bit
                    heads[key], keys[head], touched[page] = head, key, None
                    del followers.offsets[0]
                    followers.count -= 1
                    promoted += 1
                    if not followers.offsets:
                        del all_followers[key]
                    continue
            heads[key] = NO_HEAD
            self._settle(key, followers, touched)
        self._usage.keys.add(-freed)
        self._remember(-promoted)

    def _settle(self, key: bytes, followers: Followers, touched: dict[Page, None]) -> None:
        """Gives a key a head if it lacks one, and forgets what it no longer needs."""
        offsets, pages, size = followers.offsets, self._partition.pages, self._size
        while offsets and self.heads[key] == NO_HEAD:
            offset = offsets.pop(0)
            followers.count -= 1
            self._remember(-1)
            page, bit = pages.get(offset - offset % size), BIT[offset % size]
            if page is not None and page.blocked & bit:  # Or it was removed from the log.
                page.blocked ^= bit
                self.heads[key], self.keys[offset] = offset, key
                touched[page] = None
        if not offsets and followers.resume is not None:
            self._exhausted[key] = None
            return
        self._exhausted.pop(key, None)
        if not offsets:
            del self.followers[key]
            if self.heads[key] == NO_HEAD:
                del self.heads[key]
                self._usage.keys.add(-1)

    def _resume_at(self, key: bytes, followers: Followers, offset: int | None) -> None:
        if followers.resume is not None:
            base = followers.resume - followers.resume % self._size
            del self._resuming[base][key]
            if not self._resuming[base]:
                del self._resuming[base]
        followers.resume = None
        if offset is not None and offset <= followers.last:
            followers.resume = offset
            self._resuming.setdefault(offset - offset % self._size, {})[key] = None

    def _most_remembered(self) -> int:
        return self._usage.budgets.followers_per_key if self._usage.followers.room() > 0 else _ALWAYS_REMEMBERED

    def _remember(self, count: int) -> None:
        self._remembered += count
        self._usage.followers.add(count)


def _keys_of(chunk: Chunk, mask: int) -> Iterator[tuple[int, bytes | None]]:
    keys: Sequence[bytes | None] = chunk.keys or ()
    if mask.bit_count() == len(keys):
        return zip(chunk.offsets, keys, strict=True)
    by_offset = dict(zip(chunk.offsets, keys, strict=True))
    return ((offset, by_offset[offset]) for offset in offsets_of(mask, chunk.base))
