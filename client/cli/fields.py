"""What CSV and JSON input share: decoding a line, and finding a field by the name that a person typed."""

from __future__ import annotations

import unicodedata
from collections.abc import Collection
from functools import lru_cache

from skidway.client.cli.errors import UsageError


def decode_line(line: bytes, number: int) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError as error:
        raise UsageError(
            f"line {number} is not UTF-8 (byte 0x{line[error.start]:02x} at column {error.start + 1}): name the "
            "encoding, as in --encoding cp1252 for a file from Excel in western Europe or the Americas"
        ) from None


@lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """A name without the differences that people do not see or mean: case, outer spaces, Unicode forms."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_field(names: Collection[str], wanted: str, number: int, *, required: bool = True) -> str | None:
    if wanted in names:
        return wanted
    matches = [name for name in names if fold(name) == fold(wanted)]
    if len(matches) > 1:
        raise UsageError(f"line {number}: {wanted!r} could be {matches[0]!r} or {matches[1]!r}: spell it exactly")
    if not matches and required:
        known = ", ".join(repr(name[:40]) for name in list(names)[:20]) or "none"
        raise UsageError(f"line {number} has no field {wanted!r} (it has {known}): check --key-field")
    return matches[0] if matches else None
