import pytest
from hypothesis import given
from hypothesis import strategies as st

from skidway.client.cli import text
from skidway.client.cli.errors import UsageError
from skidway.client.cli.text import line_batches, read_text

CLEAN = 'name = "Zoë"\n\n# 日本 👩\nport = 1\n'
SAVED = [
    (mark + CLEAN.replace("\n", end)).encode(encoding)
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
    for mark in ("\ufeff", "")
    for end in ("\n", "\r\n", "\r")
    if mark or "32" not in encoding
]


def lines(data, size=65536, encoding=None):
    blocks = [data[i : i + size] for i in range(0, len(data), size)]
    return [line for batch in line_batches(blocks, encoding) for line in batch]


@pytest.mark.parametrize("data", SAVED)
def test_every_way_of_saving_reads_the_same(data, tmp_path):
    (tmp_path / "f").write_bytes(data)
    assert read_text(tmp_path / "f") == CLEAN
    for size in (1, 3, 7, 65536):
        assert lines(data, size) == CLEAN.encode().splitlines()


def test_a_small_file_may_be_in_a_windows_code_page(tmp_path):
    path = tmp_path / "f"
    path.write_bytes('dir = "Zoë"\r\n'.encode("cp1252") + "# Привет\r\n".encode("cp1251"))
    assert read_text(path).startswith('dir = "Zoë"\n#')
    path.write_bytes('\ndir = "Привет"\n'.encode("cp1251"))
    with pytest.raises(UsageError, match=r"line 2.*UTF-8"):
        read_text(path)


@given(st.lists(st.binary().map(lambda b: b.replace(b"\n", b"").rstrip(b"\r"))), st.integers(1, 50))
def test_bytes_within_lines_are_kept(values, size):
    values = [b"first", *values]
    assert lines(b"".join(value + b"\n" for value in values), size, "utf-8") == values


@pytest.mark.parametrize("data", [b"a\0b\nc\0d\n", b"\x01\0\x02\0\x03\0\n", b"caf\xe9\n", b"10%\r20%\n", b"a\0\nb\0\n"])
def test_binary_lines_are_not_taken_for_another_encoding(data):
    assert lines(data) == data.split(b"\n")[:-1]


def test_a_line_is_handed_on_before_more_is_read():
    def typed():
        yield b"a\n"
        raise AssertionError("read too far")

    assert next(line_batches(typed())) == [b"a"]


def test_a_long_file_with_old_mac_line_ends_streams():
    batches = list(line_batches([b"123456789\r" * 20_000] * 10))
    assert len(batches) > 2
    assert [line for batch in batches for line in batch] == [b"123456789"] * 200_000


def test_a_named_encoding_is_converted():
    assert lines("表\nZ\n".encode("shift_jis"), 1, "shift_jis") == ["表".encode(), b"Z"]
    assert lines("é\n".encode("utf-16"), 1, "UTF16") == ["é".encode()]
    for name in ("nonsense", "base64"):
        with pytest.raises(UsageError, match="unknown encoding"):
            lines(b"a", encoding=name)


@pytest.mark.parametrize("size", [1, 5, 100])
def test_broken_text_names_its_line(size):
    with pytest.raises(UsageError, match="line 3 is not valid utf-16"):
        lines("\ufeffa\nb\nc".encode("utf-16-le") + b"\x00\xdcx\x00", size)


def test_an_endless_line_is_refused(monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_BYTES", 100)
    with pytest.raises(UsageError, match="line 2 is far longer"):
        lines(b"a\n" + b"x" * 200, 10)
