"""Compressed files, Parquet and binary files as the input of `produce`."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tarfile
import zipfile
from datetime import date
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from skidway.client import Record, RecordBatch
from skidway.client.cli.errors import UsageError
from skidway.client.cli.formats import Options, guess_format
from skidway.client.cli.source import Source

TEXT = b"".join(b'{"n":%d}\n' % n for n in range(50_000))
COMPRESSORS = {"gzip": gzip.compress, "zstd": zstandard.compress, "bzip2": bz2.compress, "xz": lzma.compress}


@pytest.fixture(scope="module")
def chunks(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "input"

    def read(data, format="lines", **options):
        path.write_bytes(data)
        with path.open("rb") as file:
            return list(Source(file.fileno(), "input").chunks(Options(format, **options), print, print))

    return read


def values(chunks):
    return [value for chunk in chunks for value in chunk.values]


def parquet(table):
    pyarrow.parquet.write_table(pyarrow.table(table), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("name", COMPRESSORS)
def test_a_compressed_file_gives_its_lines_or_says_that_it_is_not_whole(chunks, name):
    packed = COMPRESSORS[name](TEXT[:1001]) + COMPRESSORS[name](TEXT[1001:])
    assert values(chunks(packed)) == TEXT.splitlines()
    with pytest.raises(UsageError, match=f"its {name} data is cut short"):
        chunks(packed[:-5])
    with pytest.raises(UsageError, match=f"its {name} data is (damaged|cut short)"):
        chunks(packed[:14] + bytes(20) + packed[34:])
    with pytest.raises(UsageError, match=f"its {name} data is (damaged|cut short)"):
        chunks(packed + b"?" + COMPRESSORS[name](b"more")[1:])


def test_text_that_only_resembles_a_binary_file_is_read(chunks):
    assert len(values(chunks(b"a" * 256 + b"gustar mucho\n"))) == 1


def test_a_typed_row_is_understood_and_a_stray_space_in_the_header_changes_no_cell(chunks):
    found = values(chunks(b'id,name \n1, "Smith, John"\n2,ann, \n3,  two  \n', "csv"))
    assert [json.loads(value)["name"] for value in found] == ["Smith, John", "ann", "  two  "]


def test_the_extension_under_that_of_the_compression_gives_the_format():
    names = ["a.jsonl.gz", "a.CSV.ZST", "a.gz", "a.parquet"]
    assert list(map(guess_format, names)) == ["jsonl", "csv", "lines", "parquet"]


def test_a_binary_file_is_refused_with_the_cause(chunks):
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", TEXT)
    with tarfile.open(fileobj=(tarred := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    noise = random.Random(1).randbytes(5000)
    for cause, data in {
        "a zip archive": zipped.getvalue(),
        "a tar archive": tarred.getvalue(),
        "give --format parquet": parquet({"a": [1]}),
        "neither piped nor compressed": gzip.compress(parquet({"a": [1]})),
        "zero bytes": noise,
    }.items():
        with pytest.raises(UsageError, match=cause):
            chunks(data, refuse_any_binary=True)
    assert len(values(chunks(noise))) > 1
    assert values(chunks("a\nb\n".encode("utf-16"), refuse_any_binary=True)) == [b"a", b"b"]


def test_a_row_of_parquet_becomes_json_without_losing_a_digit(chunks):
    table = {
        "Id": [2**62 + 1, None],
        "price": [Decimal("0.00000010"), None],
        "share": pyarrow.array([0.1, float("nan")], pyarrow.float32()),
        "at": pyarrow.array([1_000_000_001, None], pyarrow.timestamp("ns")),
        "day": [date(2025, 1, 31), None],
        "raw": [b"\xff", None],
        "nested": [{"names": ["Zoë"]}, None],
    }
    (chunk,) = chunks(parquet(table), "parquet", key_field="id")
    assert chunk.keys == [b"4611686018427387905", None]
    assert chunk.values[0].decode() == (
        '{"Id":4611686018427387905,"price":"0.00000010","share":0.1,"at":"1970-01-01T00:00:01.000000001",'
        '"day":"2025-01-31","raw":"/w==","nested":{"names":["Zoë"]}}'
    )
    assert json.loads(chunk.values[1]) == dict.fromkeys(table) | {"share": "NaN"}
    with pytest.raises(UsageError, match="cannot be read as Parquet"):
        chunks(parquet(table)[:-9], "parquet")


def test_exported_parquet_gives_the_records_again(chunks):
    record = Record("t", 3, 9, key=b"\xff", value=None, headers=(("h", None), ("h", b"")), timestamp_ms=5)
    (chunk,) = chunks(parquet(pyarrow.record_batch(RecordBatch([[record]]))), "parquet")
    assert (chunk.keys, chunk.values, chunk.extras) == ([b"\xff"], [None], [(list(record.headers), 5, 3)])


@settings(max_examples=60, deadline=None)
@given(st.lists(st.lists(st.text(' \t\u00a0\r\n",;a0'), min_size=2, max_size=2), min_size=1, max_size=4))
def test_a_csv_cell_arrives_exactly(chunks, rows):
    rows = [[str(number), *cells] for number, cells in enumerate(rows)]
    csv.writer(text := io.StringIO()).writerows([["n", "a", "b"], *rows])
    found = values(chunks(text.getvalue().encode(), "csv", delimiter=",", header_line=1))
    assert [list(json.loads(value).values()) for value in found] == rows
