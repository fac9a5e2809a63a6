"""`skidway dump`, on copies of a stored directory."""

import json
import random
import shutil
import subprocess

import pytest
from cyclopts import App

from skidway.broker.commands.dump import dump
from skidway.broker.testing import Cluster
from skidway.client.cli.app import run
from tests.integration.broker.serving import SKIDWAY, clean_environment
from tests.integration.formats import fixtures
from tests.integration.formats.fixtures import contents, unpack
from tests.integration.formats.test_formats import LATER, NEWER


@pytest.fixture
def directory(tmp_path):
    return unpack(tmp_path)


@pytest.fixture
def dumped(capsys):
    """Runs the command in this process, and returns its exit code, stdout and stderr."""
    app = App()
    app.command(dump)
    return lambda *arguments: (run(app, ["dump", *map(str, arguments)]), *capsys.readouterr())


def first_segment(directory):
    return min(directory.glob("logs/orders/*-0-*/*.log"))


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def offsets(lines):
    return [json.loads(line)["offset"] for line in lines.splitlines()]


def test_a_sound_directory_is_described_and_left_as_it_was(directory, dumped):
    expected, before = fixtures.expected()["seen"], contents(directory)
    done = subprocess.run([SKIDWAY, "dump", directory], capture_output=True, text=True, env=clean_environment())
    assert (done.returncode, done.stderr) == (0, "")
    assert f"Node 1 of cluster {expected['cluster_id']}" in done.stdout and "found no damage" in done.stdout

    report = json.loads(dumped(directory, "--json")[1])
    assert (report["sound"], report["clean_stop"], report["problems"], report["repairs"]) == (True, True, [], [])
    assert report["raft"]["snapshot_index"] < report["raft"]["last_index"]
    topics = {topic["name"]: topic for topic in report["metadata"]["topics"]}
    logs = {(log["topic"], log["partition"]): log for log in report["logs"]}
    for name, topic in expected["topics"].items():
        assert (topics[name]["topic_id"], topics[name]["config"]) == (topic["id"], topic["config"])
        for index, partition in enumerate(topic["partitions"]):
            found = [logs[name, index][field] for field in ("log_start_offset", "log_end_offset", "records")]
            assert found == [partition["start"], partition["end"], len(partition["records"])]
    assert contents(directory) == before


def test_records_are_printed_as_text_whatever_they_hold(directory, dumped):
    code, out, _ = dumped(directory, "--topic", "orders", "--partition", 1, "--records", "--from", 16)
    assert (code, offsets(out)) == (0, [16, 17])
    assert all(line.isprintable() for line in out.splitlines())
    last = json.loads(out.splitlines()[-1])
    assert (last["key_base64"], last["value"], last["headers"][2]) == (
        "/wA=",
        "é\x1b[2J\n",
        {"name": "null", "value": None},
    )


def test_a_transactions_marker_is_not_printed_as_a_record(tmp_path, dumped):
    code, out, _ = dumped(unpack(tmp_path, "format-2"), "--topic", "transacted", "--records")
    assert (code, offsets(out)) == (0, [0, 1, 3])


def test_a_flipped_bit_is_located_and_the_records_round_it_are_rescued(directory, dumped):
    segment = first_segment(directory)
    flip(segment, segment.read_bytes().index(b"0202"))
    before = contents(directory)
    for target in (directory, segment):
        code, out, err = dumped(target)
        assert code == 1 and "offsets 17 to 17 cannot be read" in out and "found 1 problem" in err
    code, out, err = dumped(directory, "--topic", "orders", "--partition", 0, "--records")
    assert (code, offsets(out)) == (1, [n for n in range(27) if n != 17]) and "offsets 17 to 17" in err
    assert dumped(directory, "--topic", "profiles")[0] == 0
    assert contents(directory) == before


def test_a_segment_is_read_alone_under_any_name(directory, dumped, tmp_path):
    copy = shutil.copy(first_segment(directory), tmp_path / "copy.bin")
    code, out, _ = dumped(copy, "--json")
    assert code == 0
    assert [batch["compression"] for batch in json.loads(out)["batches"]][:5] == [
        "none",
        "gzip",
        "snappy",
        "lz4",
        "zstd",
    ]
    assert offsets(dumped(copy, "--records")[1])[:16] == list(range(16))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda d: flip(d / "identity", 30), "identity in the data directory is damaged"),
        (lambda d: (d / "identity").unlink(), "identity file is missing"),
        (lambda d: (d / "raft/raft.db").write_bytes(b"\xff" * 8192), "Raft store"),
        (lambda d: shutil.rmtree(d / "raft"), "Raft store is missing"),
        (lambda d: first_segment(d).unlink(), "offsets 0 to"),
        (lambda d: shutil.rmtree(first_segment(d).parent), "partition 0 of topic 'orders'"),
    ],
)
def test_damage_is_named_and_fails_the_command(directory, dumped, spoil, words):
    spoil(directory)
    before = contents(directory)
    code, out, _ = dumped(directory)
    assert code == 1 and any(line.startswith("Damage:") and words in line for line in out.splitlines()), out
    assert contents(directory) == before


def test_a_torn_tail_is_a_repair_and_not_damage(directory, dumped):
    with max(directory.glob("logs/orders/*-0-*/*.log")).open("ab") as segment:
        segment.write(bytes(30))
    code, out, _ = dumped(directory)
    assert code == 0 and "The next start repairs this: partition 0 of topic 'orders'" in out


@pytest.mark.parametrize("part", NEWER)
def test_a_newer_format_is_not_guessed_at(directory, dumped, part):
    NEWER[part](directory)
    code, out, err = dumped(directory)
    assert (code, out) == (1, "") and f"has format {LATER}" in err


def test_mistakes_are_named(directory, dumped, tmp_path):
    for arguments, words in [
        ([tmp_path / "nowhere"], "No such file"),
        ([tmp_path], "is not a data directory"),
        ([directory / "identity"], "is not a segment"),
        ([directory, "--topic", "../x"], "holds no log of topic '../x'"),
        ([directory, "--topic", "orders", "--partition", 2], "holds no log of partition 2"),
        ([directory, "--partition", 0], "--partition needs --topic"),
    ]:
        code, out, err = dumped(*arguments)
        assert code in (1, 2) and out == "" and words in err
    with Cluster(tmp_path, brokers=1):
        assert "in use by a broker: stop it" in dumped(directory)[2]


def test_random_damage_to_any_file_never_yields_a_wrong_record_or_a_silent_loss(directory, dumped):
    rng, whole = random.Random(1), dumped(directory, "--records")[1].splitlines()
    files = sorted(path for path in directory.rglob("*") if path.is_file() and path.stat().st_size)
    for _ in range(100):
        path = rng.choice(files)
        original = path.read_bytes()
        at, size = rng.randrange(len(original)), rng.choice([1, 1, 8, 512, len(original)])
        path.write_bytes(original[:at] + rng.choice([rng.randbytes(size), bytes(size), b""]) + original[at + size :])
        code, found = dumped(directory)[0], dumped(directory, "--records")[1].splitlines()
        assert set(found) <= set(whole), (path, at, size)
        assert code == 1 or found == whole, (path, at, size)
        path.write_bytes(original)
