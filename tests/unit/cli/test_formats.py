import json
import tracemalloc
from itertools import chain, repeat
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skidway.client.cli import exported
from skidway.client.cli.errors import UsageError
from skidway.client.cli.formats import Options, guess_format, read_chunks
from skidway.client.cli.text import line_batches

CSV = 'id,name,city\n1,Zoë,"Köln, DE"\n2,Bob,Paris\n3,Ann,\n'
ROWS = [
    (b"1", {"id": "1", "name": "Zoë", "city": "Köln, DE"}),
    (b"2", {"id": "2", "name": "Bob", "city": "Paris"}),
    (b"3", {"id": "3", "name": "Ann", "city": ""}),
]
SEMICOLONS = "id;name;city\n1;Zoë;Köln, DE\n2;Bob;Paris\n3;Ann;\n"
SAVED = {
    "clean": CSV,
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "mixed line ends": CSV.replace("\n", "\r\n", 2),
    "no final line end": CSV[:-1],
    "bom": "\ufeff" + CSV,
    "utf-16 with tabs": SEMICOLONS.replace(";", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": CSV.encode("utf-16-le"),
    "semicolons": SEMICOLONS,
    "bars": SEMICOLONS.replace(";", "|"),
    "sep line": "sep=;\n" + SEMICOLONS,
    "empty rows": "\n\n" + CSV.replace("\n2", "\n\n   \n,,\n2") + ",,\n\n",
    "title": "Customers\n" + CSV,
    "padded title and empty row": "Customers,,\n,,\n" + CSV,
    "quoted title": '"Customers, 2024"\n\n' + CSV,
    "title with a comma": "Customers, 2024\n" + SEMICOLONS,
    "export details": "Exported,2024-01-31\nBy,Ann\n\n" + CSV,
    "code fence": "```csv\n" + CSV + "```\n",
    "spaces": 'id , name , city \n1, Zoë , "Köln, DE"\n 2, Bob, Paris \n3, Ann, \n',
    "all quoted": '"id","name","city"\n"1","Zoë","Köln, DE"\n"2","Bob","Paris"\n"3","Ann",""\n',
    "trailing separator": CSV.replace("\n", ",\n"),
    "empty column": 'id,,name,city\n1,,Zoë,"Köln, DE"\n2,,Bob,Paris\n3,,Ann,\n',
}


def read(data, format, notes=None, **options):
    data = data.encode() if isinstance(data, str) else data
    chunks = read_chunks(line_batches([data]), Options(format, **options), ([] if notes is None else notes).append)
    return [pair for chunk in chunks for pair in zip(chunk.keys or repeat(None), chunk.values, strict=False)]


def table(data, notes=None, **options):
    return [(key, json.loads(value)) for key, value in read(data, "csv", notes, **options)]


@pytest.mark.parametrize("how", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(how):
    assert table(SAVED[how], key_field="id") == ROWS
    assert table(SAVED[how]) == [(None, row) for _, row in ROWS]


def test_the_key_column_may_be_in_another_letter_case():
    assert [key for key, _ in table(CSV.replace("id", "ID"), key_field="Id")] == [b"1", b"2", b"3"]
    assert table("id,ID\n1,2\n", key_field="ID")[0][0] == b"2"


@pytest.mark.parametrize(
    ("text", "options", "rows"),
    [
        ("a;b\n1,5;2,5\n", {}, [{"a": "1,5", "b": "2,5"}]),
        ('a,b\n" x ","1\r\n\r\n""2"""\n', {}, [{"a": " x ", "b": '1\n\n"2"'}]),
        ('a,b\n007,5" nail\n', {}, [{"a": "007", "b": '5" nail'}]),
        ("a\tb\tc\n\t\tx\n", {}, [{"a": "", "b": "", "c": "x"}]),
        (",a\n0,x\n", {}, [{"index": "0", "a": "x"}]),
        ("name\nAnn\nBob\n", {}, [{"name": "Ann"}, {"name": "Bob"}]),
        ('name\n"Lee, A"\nx;y\nz\n', {}, [{"name": "Lee, A"}, {"name": "x;y"}, {"name": "z"}]),
        ("People\nname\nAnn\n", {"key_field": "name"}, [{"name": "Ann"}]),
        ("x,y\na,b\n1,2\n", {"header_line": 2}, [{"a": "1", "b": "2"}]),
        ("a,b;c\n1,2;3\n", {"delimiter": ";"}, [{"a,b": "1,2", "c": "3"}]),
        ("1;x\n", {"columns": ("a", "b")}, [{"a": "1", "b": "x"}]),
        ("2024,2025\n1,2\n", {"header_line": 1}, [{"2024": "1", "2025": "2"}]),
        ("a,b\n", {}, []),
        (",,\n\n", {}, []),
        ("", {}, []),
    ],
)
def test_cells_keep_their_text(text, options, rows):
    assert [row for _, row in table(text, **options)] == rows


def test_lines_that_may_not_be_data_are_pointed_out():
    notes = []
    assert len(table("Sales\nid,amount,day\n,EUR,\n1,5,x\nTotal,5,\n", notes, key_field="id")) == 3
    assert [note.split(";")[0] for note in notes] == [
        "line 1 is above the header and is left out: Sales",
        "line 3 is the first row and has no key, like a row of units",
        "line 5 looks like a row of totals",
    ]


@pytest.mark.parametrize(
    ("format", "data", "options", "message"),
    [
        ("csv", "a,b\n1,2\n1,2,3\n", {}, "line 3 has '3' in column 3"),
        ("csv", "a,b\n1,2,3\n4,5,6\n", {}, "line 2 has '3' in column 3"),
        ("csv", "a,b,c\n1,2,3\n1,2\n", {}, "line 3 has 2 of the 3 cells"),
        ("csv", "Who,,Where\nid,name,city\n1,a,b\n", {}, "line 2 has 'name' in column 2.*--header-line"),
        ("csv", 'a,b\n1,2\n3,"x\n5,6\n', {}, "line 3: a quote is never closed"),
        ("csv", 'a,b\n1,"5" nail\n', {}, "line 2: text follows a closing quote"),
        ("csv", "1,Ann\n2,Bob\n", {}, "line 1 begins with '1'.*--columns"),
        ("csv", "1,Ann\n", {"columns": ("id",)}, "line 1 has 'Ann' in column 2, which --columns"),
        ("csv", "a,a\n1,2\n", {}, "line 1: the header has 'a' twice"),
        ("csv", "a,b;c\n1,2;3\n", {}, "line 1: .*--delimiter"),
        ("csv", CSV, {"key_field": "user"}, "line 1 has no field 'user' .it has 'id', 'name', 'city'"),
        ("csv", "Id,ID\n1,2\n", {"key_field": "id"}, "could be 'Id' or 'ID'"),
        ("csv", CSV, {"header_line": 9}, "line 9 .*--header-line"),
        ("csv", CSV.encode("cp1252"), {}, "line 2 is not UTF-8.*--encoding"),
        ("jsonl", '{}\n{"a":1,}\n', {}, "line 2 is not JSON.*column 8"),
        ("jsonl", '[\n{"a":1}\n]\n', {}, "line 1 is not JSON.*jq -c"),
        ("jsonl", '[{"a":1},{"a":2}]\n', {}, "line 1 is one JSON array"),
        ("jsonl", '{"a":1} {"a":2}\n', {}, "line 1 is not JSON.*follows the value"),
        ("jsonl", "// hello\n{}\n", {}, "line 1 .*comment"),
        ("jsonl", "[" * 100_000, {}, "nested too deeply"),
        ("jsonl", '{"id":1}\n\n{"a":1}\n', {"key_field": "id"}, "line 3 has no field 'id'"),
        ("jsonl", '{"id":[1]}\n', {"key_field": "id"}, "not text or a number"),
        ("jsonl", '{"id":"\\ud800"}\n', {"key_field": "id"}, "surrogate"),
        ("lines", "k=v\nv\n", {"key_separator": b"="}, "line 2 has no '='"),
        ("records", '{"id":1}\n', {}, "line 1 .*'id' is not a field.*--format jsonl"),
        ("records", '{"key":"k"}\n', {}, "no value"),
        ("records", '{"value":{}}\n', {}, "neither text nor null"),
        ("records", '{"value_base64":"a b"}\n', {}, "not Base64"),
        ("records", '{"value":"a","value_base64":"YQ=="}\n', {}, "both"),
        ("records", '{"value":"a","headers":{"a":"b"}}\n', {}, "headers is not a list"),
        ("records", '{"value":"a","timestamp_ms":1.5}\n', {}, "timestamp_ms"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else None,
)
def test_what_cannot_be_read_names_the_line_and_the_cause(format, data, options, message):
    with pytest.raises(UsageError, match=message):
        read(data, format, **options)


def test_json_lines_are_sent_as_written_with_keys_as_spelled():
    lines = ['{"id": 1.50, "x": "é"}', '{"ID":"a"}', '{"id":null}', '{"id":true}', '{"id":' + "9" * 5000 + "}"]
    keys = [b"1.50", b"a", None, b"true", b"9" * 5000]
    saved = "\r\n  \r\n\ufeff".join(lines).encode("utf-16")
    assert read(saved, "jsonl", key_field="id") == [(k, line.encode()) for k, line in zip(keys, lines, strict=True)]


def test_a_dotted_key_field_reaches_into_objects():
    records = read('{"User":{"id":7}}\n{"user.id":8}\n', "jsonl", key_field="user.id")
    assert [key for key, _ in records] == [b"7", b"8"]


def test_arrays_are_values_when_there_are_several():
    assert [value for _, value in read("[{}]\n[{}]\n", "jsonl")] == [b"[{}]", b"[{}]"]


def test_plain_lines_keep_blanks_and_spaces_unless_told():
    assert read(" a \r\n\n\t\n", "lines") == [(None, b" a "), (None, b""), (None, b"\t")]
    assert read(" a \r\n\n\t\n", "lines", skip_blank=True) == [(None, b" a ")]
    assert read("k=v=w\n\n=\n", "lines", key_separator=b"=") == [(b"k", b"v=w"), (b"", b"")]


def test_the_extension_gives_the_format():
    names = ["a.CSV", "a.tsv", "a.JSONL", "a.ndjson", "a.json", "a.txt", "csv", "-"]
    assert [guess_format(name) for name in names] == ["csv"] * 2 + ["jsonl"] * 3 + ["lines"] * 3


STREAMS = [("lines", [], b"x"), ("jsonl", [], b"{}"), ("records", [], b'{"value":""}'), ("csv", [[b"a,b"]], b"1,2")]


@pytest.mark.parametrize(("format", "header", "line"), STREAMS)
def test_a_record_is_handed_on_before_the_next_line_is_awaited(format, header, line):
    def typed():
        yield from header
        yield [line]
        raise AssertionError("read too far")

    assert len(next(read_chunks(typed(), Options(format), print)).values) == 1


@pytest.mark.parametrize(("format", "header", "line"), STREAMS[1:])
def test_records_before_a_fault_are_handed_on(format, header, line):
    chunks = read_chunks([*header, [line, line, b"\xff"]], Options(format), print)
    assert list(next(chunks).lines) == [len(header) + 1, len(header) + 2]
    with pytest.raises(UsageError):
        next(chunks)


@pytest.mark.parametrize(("format", "header", "line"), STREAMS)
def test_memory_does_not_grow_with_the_input(format, header, line):
    blocks = chain([batch[0] + b"\n" for batch in header], repeat((line + b"\n") * 100, 150))
    tracemalloc.start()
    try:
        total = sum(len(chunk.values) for chunk in read_chunks(line_batches(blocks), Options(format), print))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == 15_000
    assert peak < 400_000


@given(
    st.text('ab1,;\t"\r\n =', max_size=40),
    st.sampled_from([None, "a"]),
    st.sampled_from([None, None, 1, 2]),
)
def test_any_table_gives_rows_or_an_error_with_a_line(text, key_field, header_line):
    try:
        assert all(
            isinstance(row, dict) and row for _, row in table(text, key_field=key_field, header_line=header_line)
        )
    except UsageError as error:
        assert str(error).startswith("line ")


BYTES = st.none() | st.binary() | st.text().map(str.encode)


@given(BYTES, BYTES, st.lists(st.tuples(st.just("h") | st.text(), BYTES)), st.integers(-1, 2**63 - 1))
def test_an_exported_record_reads_back_exactly(key, value, headers, timestamp_ms):
    fields = {"key": key, "value": value, "headers": headers, "timestamp_ms": timestamp_ms}
    line = exported.render(SimpleNamespace(topic="t", partition=3, offset=9, **fields))
    assert line.decode().isprintable()
    (chunk,) = read_chunks(line_batches([line + b"\n"]), Options("records"), print)
    assert (chunk.keys, chunk.values, chunk.extras) == ((key,), (value,), ((headers, timestamp_ms, 3),))
    notes = []
    read(line, "jsonl", notes)
    assert "--format records" in notes[0]
