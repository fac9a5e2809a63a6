import json
import signal

import pytest

from skidway.broker.testing import Cluster
from skidway.client import Producer
from tests.integration.cli.test_produce_and_consume import committed, fill, read_all
from tests.waiting import wait_for


def test_parquet_holds_whole_records_and_the_group_commits_them(skidway, admin, new_topic, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    topic, path = new_topic(), tmp_path / "out.parquet"
    with Producer(skidway.address) as producer:
        producer.send(topic, b"\xff", b"", headers=[("h", b"1"), ("h", None)])
        producer.send(topic, None)
    path.write_text("old")
    path.chmod(0o600)
    assert "Wrote 2 records" in skidway("consume", topic, "--to-end", "--group", topic, "--output", path)[1]
    expected = [
        record._asdict() | {"headers": [{"key": name, "value": value} for name, value in record.headers]}
        for record in read_all(skidway, admin, topic)
    ]
    assert parquet.read_table(path).to_pylist() == expected
    assert (committed(admin, topic), path.stat().st_mode & 0o777) == (2, 0o600)

    skidway("consume", topic, "--to-end", "--group", topic, "--format", "parquet", "--output", path)
    assert (parquet.read_table(path).num_rows, list(tmp_path.iterdir())) == (0, [path])


@pytest.mark.parametrize("ending", [("--max", 5), ()], ids=["cut short", "following"])
def test_a_stop_keeps_the_old_file_unless_it_is_how_the_command_ends(ending, skidway, admin, new_topic, tmp_path):
    topic, path = new_topic(), tmp_path / "out.jsonl"
    fill(skidway, topic, ["a", "b"])
    path.write_text("old")
    process = skidway.start("consume", topic, "--group", topic, "--output", path, *ending)
    wait_for(lambda: [p.read_text().count("\n") for p in tmp_path.glob(".*")] == [2], "both records to be read")
    assert (path.read_text(), committed(admin, topic)) == ("old", 0)
    process.send_signal(signal.SIGTERM)
    _, err = skidway.finish(process, code=143)
    assert list(tmp_path.iterdir()) == [path]
    if ending:
        assert (path.read_text(), "was not written" in err) == ("old", True)
        assert skidway("consume", topic, "--group", topic, "--to-end")[0] == b"a\nb\n"
    else:
        assert [json.loads(line)["value"] for line in path.read_text().splitlines()] == ["a", "b"]
        assert committed(admin, topic) == 2


def test_a_failure_leaves_no_file(skidway, new_topic, tmp_path):
    topic = new_topic()
    skidway("consume", topic, "--from", 9, "--to-end", "--output", tmp_path / "out", code=1)
    assert f"{tmp_path}/no/out: No such" in skidway("consume", topic, "--output", tmp_path / "no" / "out", code=1)[1]
    assert "--output" in skidway("consume", topic, "--format", "parquet", code=2)[1]
    assert list(tmp_path.iterdir()) == []


def test_a_mistyped_topic_is_pointed_out(skidway, new_topic, tmp_path):
    topic = new_topic()
    assert f"Did you mean {topic}?" in skidway("consume", topic + "s", code=1)[1]
    with Cluster(tmp_path, brokers=1) as making:
        said = skidway("produce", "orders", "--bootstrap", making.address, input=b"a\n")[1]
        assert said.startswith("Topic orders did not exist, so the broker made it.\n")
        said = skidway("consume", "ordres", "--to-end", "--bootstrap", making.address)[1]
        assert said == "Topic ordres did not exist, so the broker made it. Did you mean orders?\n"
