"""What a file's first bytes say that it is: compressed, Parquet, some other binary file, or text."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, BinaryIO, cast

from skidway.client.cli.errors import UsageError
from skidway.client.cli.text import is_wide_unicode

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
PARQUET = b"PAR1\x15"

_BLOCK_BYTES = 256 * 1024
_ZSTD_SLICE_BYTES = 1024  # Its decoder takes no limit, and this much expands to 32 MiB at most.
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_GZIP = re.compile(rb"\x1f\x8b\x08")
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
_XZ = re.compile(rb"\xfd7zXZ\x00")
_UNPACK, _EXPORT = "unpack it first", "export it as CSV, JSON Lines or Parquet"
_REFUSED = [
    (rb"PK\x03\x04|PK\x05\x06", "a zip archive or a workbook", "unpack it, or save it as CSV"),
    (rb"\xd0\xcf\x11\xe0", "a workbook", "save it as CSV"),
    (rb".{257}ustar(\x0000|  \x00)", "a tar archive", _UNPACK),
    (rb"7z\xbc\xaf|Rar!\x1a", "an archive", _UNPACK),
    (rb"\x04\x22\x4d\x18|\xff\x06\x00\x00sNaPpY", "compressed with lz4 or snappy", _UNPACK),
    (rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd", "compressed twice", _UNPACK),
    (rb"PAR1\x15", "Parquet, which is read from its end", "name the file itself, neither piped nor compressed"),
    (rb"Obj\x01|ARROW1\x00|SQLite format 3\x00", "an Avro, Arrow or SQLite file", _EXPORT),
    (rb"%PDF-[12]\.|\x89PNG|\xff\xd8\xff|\x7fELF", "a document, a picture or a program", "give a file of text"),
]


def is_parquet(name: str) -> bool:
    with open(name, "rb") as file:
        return file.read(len(PARQUET)) == PARQUET


def text_blocks(blocks: Iterator[bytes], *, refuse_any_binary: bool) -> Iterator[bytes]:
    """Decompressed if need be. Binary formats that are known by their first bytes are always refused."""
    head = next(blocks, b"")
    if (unpacked := _decompressed(head, chain([head], blocks))) is not None:
        blocks = unpacked
        head = next(blocks, b"")
    for signature, kind, remedy in _REFUSED:
        if re.match(signature, head, re.DOTALL):
            raise UsageError(f"it is {kind}: {remedy}")
    if refuse_any_binary and b"\0" in head[:8192] and not is_wide_unicode(head):
        raise UsageError(
            "it is a binary file, with zero bytes in it: give a file of text, or --format lines to split it at line "
            "feeds all the same"
        )
    yield head
    yield from blocks


def _decompressed(head: bytes, blocks: Iterator[bytes]) -> Iterator[bytes] | None:
    if _ZSTD.match(head):
        return _zstd(blocks)
    if _BZIP2.match(head):
        return _streams("bzip2", bz2.BZ2Decompressor, blocks)
    if _XZ.match(head):
        return _streams("xz", lzma.LZMADecompressor, blocks)
    return _gzip(blocks) if _GZIP.match(head) else None


def _gzip(blocks: Iterator[bytes]) -> Iterator[bytes]:
    try:
        with gzip.GzipFile(fileobj=cast(BinaryIO, _Stream(blocks))) as reader:
            while block := reader.read1(_BLOCK_BYTES):
                yield block
    except EOFError:
        raise _cut_short("gzip") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise _damaged("gzip", error) from None


def _streams(
    name: str, new_decoder: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor], blocks: Iterator[bytes]
) -> Iterator[bytes]:
    """The readers of these two take a damaged stream after the first for the end of the file."""
    decoder = None
    for data in blocks:
        while (data or not decoder.needs_input) if decoder else (data := data.lstrip(b"\0")):
            decoder = decoder or new_decoder()
            try:
                text = decoder.decompress(data, _BLOCK_BYTES)
            except (OSError, lzma.LZMAError) as error:
                raise _damaged(name, error) from None
            if text:
                yield text
            data, decoder = (decoder.unused_data, None) if decoder.eof else (b"", decoder)
    if decoder is not None:
        raise _cut_short(name)


def _zstd(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Its own stream reader takes a file that is cut short for a whole one."""
    import zstandard

    frame = None
    try:
        for block in blocks:
            for start in range(0, len(block), _ZSTD_SLICE_BYTES):
                data = block[start : start + _ZSTD_SLICE_BYTES]
                while data:
                    frame = frame or zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
                    text = frame.decompress(data)
                    yield from (text[at : at + _BLOCK_BYTES] for at in range(0, len(text), _BLOCK_BYTES))
                    data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    except zstandard.ZstdError as error:
        raise _damaged("zstd", error) from None
    if frame is not None:
        raise _cut_short("zstd")


def _cut_short(name: str) -> UsageError:
    return UsageError(f"its {name} data is cut short: copy or compress the file again")


def _damaged(name: str, error: Exception) -> UsageError:
    return UsageError(f"its {name} data is damaged ({error}): copy or compress the file again")


class _Stream(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        room = memoryview(buffer)
        piece, self._rest = self._rest[: len(room)], self._rest[len(room) :]
        room[: len(piece)] = piece
        return len(piece)
