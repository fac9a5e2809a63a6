import json
import os
import signal

import pytest

from skidway.client import Consumer, Producer
from tests.waiting import wait_for


def stored(admin, topic):
    return sum(partition.high_watermark for partition in admin.describe_topic(topic).partitions)


def read_all(skidway, admin, topic):
    records, total = [], stored(admin, topic)
    with Consumer(skidway.address, [topic]) as consumer:
        wait_for(lambda: records.extend(consumer.poll(0.2)) or len(records) >= total, "every record")
    return sorted(records, key=lambda record: (record.partition, record.offset))


def fill(skidway, topic, values):
    with Producer(skidway.address) as producer:
        producer.send_many(topic, values)


def committed(admin, group):
    return sum(partition.committed_offset or 0 for partition in admin.describe_group(group).partitions)


def test_lines_come_back_byte_for_byte(skidway, new_topic):
    topic = new_topic()
    data = b"[bold]a\x1b[0m\n\n caf\xe9 \0\r!\n" + b"".join(b"line %d\n" % number for number in range(60_000))
    out, err = skidway("produce", topic, "-", "--compression", "zstd", input=data)
    assert (out, err.count("\n")) == (b"", 1)
    assert "60,003 records" in err
    assert skidway("consume", topic, "--to-end") == (data, "")


def test_a_spreadsheet_export_is_loaded_by_its_extension(skidway, admin, new_topic, tmp_path):
    topic, path = new_topic(), tmp_path / "my sales.CSV"
    path.write_bytes("Sales;\r\n;\r\nID;Name\r\n1;Zoë\r\n\r\n2;Bob\r\n".encode("utf-16"))
    assert skidway.json("produce", topic, path, "--key-field", "id")["written"] == 2
    assert [(record.key, json.loads(record.value)) for record in read_all(skidway, admin, topic)] == [
        (b"1", {"ID": "1", "Name": "Zoë"}),
        (b"2", {"ID": "2", "Name": "Bob"}),
    ]


@pytest.mark.parametrize("bad", [b"{oops", b'"%s"' % (b"x" * 2000)], ids=["not json", "too large"])
def test_a_file_with_a_bad_line_writes_nothing(bad, skidway, admin, new_topic, tmp_path):
    topic, path = new_topic(config={"max.message.bytes": 1000}), tmp_path / "a.jsonl"
    path.write_bytes(b"{}\n" * 100_000 + bad)
    _, err = skidway("produce", topic, path, code=2)
    assert "a.jsonl: line 100001 " in err
    assert stored(admin, topic) == 0


def test_a_stream_that_fails_says_how_much_was_written(skidway, admin, new_topic):
    topic = new_topic(config={"max.message.bytes": 1000})
    _, err = skidway("produce", topic, "--format", "jsonl", input=b"1\n2\n{\n4\n", code=2)
    assert "line 3 is not JSON" in err
    assert "Wrote 2 records" in err
    _, err = skidway("produce", topic, input=b"a\n" + b"x" * 2000 + b"\nc\n", code=1)
    assert "line 2 failed" in err
    assert f"Wrote 2 records to {topic}; 1 not written, 0 with unknown outcome" in err
    assert stored(admin, topic) == 4


def test_a_slow_pipe_flows_line_by_line_and_both_ends_stop_cleanly(skidway, admin, new_topic):
    topic = new_topic()
    writer, reader = skidway.start("produce", topic), skidway.start("consume", topic, "--group", topic)
    for line in (b"a\n", b"b\n"):
        writer.stdin.write(line)
        writer.stdin.flush()
        assert reader.stdout.readline() == line
    writer.send_signal(signal.SIGINT)
    reader.send_signal(signal.SIGTERM)
    writer.wait(60)
    assert "Wrote 2 records" in skidway.finish(writer, code=130)[1]
    assert skidway.finish(reader, code=143) == (b"", "")
    assert committed(admin, topic) == 2


def test_an_export_restores_every_record_exactly(skidway, admin, new_topic):
    source, copy = (new_topic(3, {"retention.ms": -1}) for _ in range(2))
    headers = [("h", b"1"), ("h", b"\xff"), ("none", None), ("", b"")]
    with Producer(skidway.address) as producer:
        for number, data in enumerate([b"\x00\xff\n", None, b"", "é\u2028".encode(), b"null"]):
            producer.send(source, data, data, headers=headers[:number], partition=number % 3, timestamp_ms=number)
    export, _ = skidway("consume", source, "--to-end", "--format", "jsonl")
    skidway("produce", copy, "--format", "records", "--keep-partitions", input=export)
    originals = read_all(skidway, admin, source)
    assert len(originals) == 5
    assert [record._replace(topic=source) for record in read_all(skidway, admin, copy)] == originals


def test_reading_starts_where_it_is_told(skidway, new_topic):
    topic = new_topic(2, {"retention.ms": -1})
    with Producer(skidway.address) as producer:
        for number in range(6):
            producer.send(topic, str(number), partition=number % 2, timestamp_ms=1_600_000_000_000 + number * 1000)
    cases = {
        b"3 5": ("--from", 1, "--partition", 1),
        b"3 4 5": ("--from", "2020-09-13T12:26:43Z"),
        b"": ("--from", "latest"),
    }
    running = {expected: skidway.start("consume", topic, "--to-end", *words) for expected, words in cases.items()}
    for expected, process in running.items():
        assert sorted(skidway.finish(process)[0].split()) == expected.split()
    assert "offset" in skidway("consume", topic, "--from", 99, "--to-end", code=1)[1]


def test_a_group_commits_exactly_what_it_printed(skidway, admin, new_topic):
    topic = new_topic(3)
    fill(skidway, topic, [str(number) for number in range(1000)])
    first = skidway("consume", topic, "--group", topic, "--max", 401)[0].split()
    assert (len(first), committed(admin, topic)) == (401, 401)
    rest = skidway("consume", topic, "--group", topic, "--to-end")[0].split()
    assert sorted(map(int, first + rest)) == list(range(1000))
    assert committed(admin, topic) == 1000


def test_a_closed_pipe_is_quiet_and_commits_nothing_unwritten(skidway, admin, new_topic):
    topic = new_topic()
    fill(skidway, topic, [b"x" * 999] * 3000)
    admin.seek_group(topic, topic, 0)
    reading, writing = os.pipe()
    os.close(reading)
    process = skidway.start("consume", topic, "--group", topic, stdout=writing)
    os.close(writing)
    assert skidway.finish(process, code=141)[1] == ""
    assert committed(admin, topic) == 0


def test_a_reader_stopped_while_its_pipe_is_full_commits_the_whole_lines(skidway, admin, new_topic):
    topic = new_topic()
    fill(skidway, topic, [b"x" * 999] * 3000)
    process = skidway.start("consume", topic, "--group", topic, bufsize=0)
    head = process.stdout.read(1)
    process.send_signal(signal.SIGINT)
    process.wait(60)
    lines = (head + skidway.finish(process, code=130)[0]).count(b"\n")
    assert 0 < lines < 3000
    assert committed(admin, topic) == lines


def test_a_terminal_gets_a_progress_bar_and_no_control_codes_from_records(skidway, new_topic):
    def on_terminal(stream, *words, input=b""):
        ours, theirs = os.openpty()
        process = skidway.start(*words, **{stream: theirs})
        skidway.finish(process, input)
        shown = os.read(ours, 65536)
        os.close(theirs)
        os.close(ours)
        return shown

    topic = new_topic()
    assert b"Writing" in on_terminal("stderr", "produce", topic, input=b"\x1b[2J[red]\xff\t\xc3\xa9\n")
    assert on_terminal("stdout", "consume", topic, "--to-end") == "\\x1b[2J[red]\\xff\té\r\n".encode()
