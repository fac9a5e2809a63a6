"""Sets of offsets within one page, as integers. Bit 0 stands for the page's first offset, which is called its base."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import compress

MAX_PAGE_OFFSETS = 1024
BIT = [1 << slot for slot in range(MAX_PAGE_OFFSETS)]

_SPARSE = 5
_ONES = re.compile("1+")
_TO_FLAGS = bytes.maketrans(b"01", b"\x00\x01")


def span(first: int, end: int) -> int:
    """The bits from `first` up to `end`. Either may lie outside a page."""
    first, end = max(first, 0), min(end, MAX_PAGE_OFFSETS)
    return (1 << end) - (1 << first) if first < end else 0


def lowest(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def offsets_of(mask: int, base: int) -> Sequence[int]:
    if not mask:
        return ()
    shift = lowest(mask)
    mask >>= shift
    covered = range(base + shift, base + shift + mask.bit_length())
    if not mask & (mask + 1):
        return covered
    if mask.bit_count() * _SPARSE < len(covered):
        found = []
        while mask:
            slot = mask.bit_length() - 1
            found.append(covered.start + slot)
            mask ^= BIT[slot]
        return found[::-1]
    return list(compress(covered, bin(mask)[:1:-1].encode().translate(_TO_FLAGS)))


def ranges_of(mask: int, base: int) -> Iterator[tuple[int, int]]:
    """The first and the end of each unbroken stretch of offsets."""
    if mask:
        shift = lowest(mask)
        for found in _ONES.finditer(bin(mask >> shift)[:1:-1]):
            yield base + shift + found.start(), base + shift + found.end()


def first_bits(mask: int, count: int) -> int:
    return mask if mask.bit_count() <= count else mask & BIT[offsets_of(mask, 0)[count]] - 1


def masks_of(offsets: Sequence[int], page_offsets: int) -> dict[int, int]:
    """By the base of each page. There must be at least one offset."""
    first, last = min(offsets), max(offsets)
    base = first - first % page_offsets
    if last - base < page_offsets:
        if last - first < len(offsets) == len(set(offsets)):
            return {base: span(first - base, last + 1 - base)}
        mask = 0
        for offset in offsets:
            mask |= BIT[offset - base]
        return {base: mask}
    masks: dict[int, int] = {}
    for offset in offsets:
        slot = offset % page_offsets
        masks[offset - slot] = masks.get(offset - slot, 0) | BIT[slot]
    return masks


def to_bytes(mask: int) -> bytes:
    return mask.to_bytes((mask.bit_length() + 7) // 8, "little")


def from_bytes(bitmap: bytes) -> int:
    return int.from_bytes(bitmap, "little")
