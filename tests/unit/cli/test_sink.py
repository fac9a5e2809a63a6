import os
import select

import pytest

from skidway.client.cli.sink import Sink

LINES = [b"%0999d" % number for number in range(2000)]


@pytest.fixture
def pipe():
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as reader, open(writing, "wb", buffering=0) as writer:
        yield reader, writer


def test_a_stop_finishes_the_line_that_is_half_out(pipe):
    reader, writer = pipe
    sink = Sink(writer.fileno(), lambda: bool(select.select([reader], [], [], 0)[0]))
    written = sink.write(LINES)
    writer.close()
    assert 0 < written < len(LINES)
    assert reader.readall() == b"".join(line + b"\n" for line in LINES[:written])


def test_a_pipe_closed_midway_counts_only_whole_lines(pipe):
    reader, writer = pipe
    taken = []

    def take_some_and_close():
        if not reader.closed and select.select([reader], [], [], 0)[0]:
            taken.append(reader.read(1 << 20))
            reader.close()
        return False

    sink = Sink(writer.fileno(), take_some_and_close)
    assert sink.write(LINES) == taken[0].count(b"\n")
    assert isinstance(sink.error, BrokenPipeError)


def test_a_reader_that_has_gone_is_noticed_without_writing(pipe):
    reader, writer = pipe
    sink = Sink(writer.fileno(), lambda: False)
    sink.look_for_reader()
    assert sink.error is None
    reader.close()
    sink.look_for_reader()
    assert isinstance(sink.error, BrokenPipeError)
