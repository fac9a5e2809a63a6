"""Text as people save it: any Unicode encoding, with or without a byte-order mark, and any line ends.

Streams are read a block at a time, and a finished line is handed on without waiting for the next block.
"""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from skidway.client.cli.errors import UsageError

MAX_LINE_BYTES = 200 * 1024 * 1024  # The largest record, with every byte escaped as JSON.

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_OLD_MAC_EVIDENCE_BYTES = 1024 * 1024


def read_text(path: str | os.PathLike[str]) -> str:
    """A small file's text, with `\\n` line ends. What is not Unicode is read as Windows-1252."""
    data = Path(path).read_bytes()
    encoding, mark = _detect(data)
    try:
        text = data[mark:].decode(encoding)
    except UnicodeDecodeError:
        if encoding != "utf-8":
            raise UsageError(f"{path} is not valid {encoding.upper()}: save it again as UTF-8") from None
        text = data[mark:].decode("cp1252", errors="replace")
        for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
            # Western words have an accent here and there. A run of them is another script, in a code page unknown.
            if re.search(r"[^\x00-\x7f]{3}|\ufffd", line.partition("#")[0]):
                raise UsageError(f"{path}, line {number}: the encoding is unknown: save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def line_batches(
    blocks: Iterable[bytes], encoding: str | None = None, *, keep_cr: bool = False
) -> Iterator[list[bytes]]:
    """The lines that each block completes, without their ends. UTF-16 and the like become UTF-8; other bytes stay.

    A lone carriage return ends a line only in input that has no line feed. With `keep_cr`, that of a CRLF stays.
    """
    pending = bytearray()
    count = 0
    old_mac = False
    try:
        for block in _as_utf8(iter(blocks), encoding):
            pending += block
            if not count and len(pending) >= _OLD_MAC_EVIDENCE_BYTES and b"\n" not in pending:
                old_mac = b"\r" in pending[:-1]
            if old_mac:
                # A final CR waits, in case it is half of a CRLF.
                end = max(pending.rfind(b"\r", 0, -1), pending.rfind(b"\n")) + 1
                lines = bytes(pending[:end]).splitlines()
            else:
                end = pending.rfind(b"\n", len(pending) - len(block)) + 1
                whole = bytes(pending[:end])
                lines = (whole if keep_cr else whole.replace(b"\r\n", b"\n")).split(b"\n")[:-1]
            del pending[:end]
            if lines:
                count += len(lines)
                yield lines
            if len(pending) > MAX_LINE_BYTES:
                raise UsageError(f"line {count + 1} is far longer than a record can be: is this a file of lines?")
    except UnicodeError as error:
        raise UsageError(
            f"line {count + 1} is not valid {getattr(error, 'encoding', encoding)}: "
            "name the file's encoding with --encoding"
        ) from None
    if pending:
        yield bytes(pending).splitlines() if old_mac or not count else [bytes(pending)]


def is_wide_unicode(head: bytes) -> bool:
    return _detect(head)[0] != "utf-8"


def _as_utf8(blocks: Iterator[bytes], encoding: str | None) -> Iterator[bytes]:
    head = b""
    for block in blocks:
        head += block
        if len(head) >= 4 or head == b"\n" or (head.endswith(b"\n") and b"\0" not in head and head[0] < 0xFE):
            break
    detected, mark = _detect(head)
    named = _codec_name(encoding) if encoding else None
    if named is None or (mark and detected.startswith(named)):
        named, head = detected, head[mark:]
    elif named in ("utf-16", "utf-32"):
        named = detected if detected.startswith(named) else named + "-le"
    if named == "utf-8":
        yield from chain([head], blocks)
        return
    decoder = codecs.getincrementaldecoder(named)()
    for block in chain([head], blocks):
        state = decoder.getstate()
        try:
            yield decoder.decode(block).encode()
        except UnicodeDecodeError as error:
            # Hand on what precedes the fault, so that the error names the right line.
            decoder.setstate(state)
            yield decoder.decode(block[: max(0, error.start - len(state[0]))]).encode()
            raise
    yield decoder.decode(b"", final=True).encode()


def _codec_name(encoding: str) -> str:
    try:
        "a".encode(encoding)  # Unlike a look-up, this refuses codecs such as base64.
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except (LookupError, ValueError):
        raise UsageError(f"unknown encoding {encoding!r}: use a name like utf-8, cp1252 or shift_jis") from None


def _detect(head: bytes) -> tuple[str, int]:
    """The encoding, and the length of its mark."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding, len(mark)
    sample = head[: min(len(head), 1024) & ~1]
    if len(sample) >= 4 and b"\0" in sample:
        for encoding in ("utf-16-le", "utf-16-be"):
            text = sample.decode(encoding, errors="ignore")
            plain = sum(character.isascii() for character in text)
            has_line = "\n" in text or "\r" in text
            if plain * (8 if has_line else 2) > len(text) and not re.search(r"[\x00-\x08\x0e-\x1a]", text):
                # Bytes that merely contain NULs have line feeds that are not whole UTF-16 characters.
                stray_feeds = sum(0x0A in divmod(ord(character), 256) for character in text if character != "\n")
                if stray_feeds < max(1, text.count("\n")):
                    return encoding, 0
    return "utf-8", 0
