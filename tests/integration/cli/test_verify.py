import json
import signal

from skidway.client import Admin, Producer
from tests.waiting import wait_for


def ends(admin, topic):
    return [partition.high_watermark or 0 for partition in admin.describe_topic(topic).partitions]


def test_a_healthy_broker_passes_and_keeps_no_topic(skidway, admin):
    before = admin.list_topics()
    report = skidway.json("verify", "--records", 5003, "--rate", 50_000)
    assert report["verdict"] == "passed"
    assert [report[count] for count in ("sent", "acknowledged", "read_live", "read_final")] == [5003] * 4
    assert admin.list_topics() == before


def test_a_killed_leader_loses_nothing(skidway, skidway_cluster):
    skidway.address = skidway_cluster.address
    process = skidway.start("verify", "--topic", "v", "--duration", "10m", "--rate", 1000, "--json")
    with Admin(skidway_cluster.address) as admin:
        wait_for(lambda: min(ends(admin, "v")) > 20, "records in every partition")
        victim = admin.describe_topic("v").partitions[0].leader
        skidway_cluster.nodes[victim].kill()
        wait_for(lambda: admin.describe_topic("v").partitions[0].leader not in (None, victim), "a new leader")
        after_failover = wait_for(lambda: ends(admin, "v")[0], "the new leader's offsets")
        wait_for(lambda: ends(admin, "v")[0] > after_failover + 50, "writes to go on")
        process.send_signal(signal.SIGTERM)
        report = json.loads(skidway.finish(process)[0])
        assert report["verdict"] == "passed"
        assert report["acknowledged"] == report["read_final"] == sum(ends(admin, "v"))
        assert report["longest_stall_seconds"] > 0
    rows = [line.split() for line in skidway("cluster", "status")[0].decode().splitlines()[4:]]
    assert {int(row[0]): row[2] for row in rows} == {node: "fenced" if node == victim else "live" for node in (1, 2, 3)}


def test_a_record_that_is_really_written_twice_fails_the_run(skidway, admin, new_topic):
    topic = new_topic()
    process = skidway.start("verify", "--topic", topic, "--duration", "10m", "--rate", 200)
    value = skidway("consume", topic, "--max", 1)[0].removesuffix(b"\n")
    with Producer(skidway.address) as producer:
        producer.send_many(topic, [b"somebody else's", value])
    process.send_signal(signal.SIGINT)
    report = skidway.finish(process, code=1)[0].decode()
    assert "duplicated: partition 0, record 0 " in report
    assert "corrupt:" not in report


def test_a_run_in_which_nothing_is_written_does_not_pass(skidway):
    report = skidway.json("verify", "--records", 10, "--size", "2KiB", "--config", "max.message.bytes=1000", code=1)
    assert (report["verdict"], report["not_written"], report["read_final"]) == ("inconclusive", 10, 0)
