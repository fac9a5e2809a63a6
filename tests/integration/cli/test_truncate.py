from datetime import UTC, datetime

import pytest

from skidway.broker.testing import Cluster
from skidway.client import Admin, OffsetOutOfRangeError, Producer, Truncation
from tests.waiting import wait_until_in_sync

START_MS = 1_600_000_000_000


def fill(address, topic, *counts):
    with Producer(address) as producer:
        for partition, count in enumerate(counts):
            times = [START_MS + 1000 * n for n in range(count)]
            producer.send_many(topic, [str(n) for n in range(count)], partition=partition, timestamps_ms=times)


def starts(admin, topic):
    return [partition.log_start_offset for partition in admin.describe_topic(topic).partitions]


def test_a_topic_is_truncated_at_an_offset_a_time_or_its_end(skidway, admin, new_topic):
    topic = new_topic(2)
    fill(skidway.address, topic, 6, 3)
    assert "nothing was deleted" in skidway("topic", "truncate", topic, "--before", 4, code=1)[1]
    plan = skidway.json("topic", "truncate", topic, "--before", "latest", "--dry-run")
    assert ([each["new_start"] for each in plan["partitions"]], starts(admin, topic)) == ([6, 3], [0, 0])

    out, err = skidway("topic", "truncate", topic, "--before", 1, "--partition", 1)
    assert (out.splitlines()[1].split(), "Deleted 1 offset " in err) == ([b"1", b"0", b"1", b"1"], True)
    moment = datetime.fromtimestamp(START_MS / 1000 + 4, UTC)
    assert admin.truncate_topic(topic, moment) == [Truncation(0, 0, 4), Truncation(1, 1, 3)]
    assert admin.truncate_topic(topic, 2) == [Truncation(0, 4, 4), Truncation(1, 3, 3)]
    assert skidway("consume", topic, "--to-end")[0] == b"4\n5\n"


def test_what_cannot_be_truncated_says_why(skidway, admin, new_topic):
    topic = new_topic(config={"cleanup.policy": "compact"})
    assert "cleanup.policy" in skidway("topic", "truncate", topic, "--before", "latest", code=1)[1]
    assert "partition 7" in skidway("topic", "truncate", topic, "--before", 0, "--partition", 7, code=1)[1]
    with pytest.raises(OffsetOutOfRangeError):
        admin.truncate_topic(topic, 1)


@pytest.mark.slow
def test_truncation_reaches_every_leader_and_outlasts_a_failover(tmp_path):
    with Cluster(tmp_path, brokers=3) as cluster, Admin(cluster.address) as admin:
        admin.create_topic("t", partitions=3)
        fill(cluster.address, "t", 5, 5, 5)
        wait_until_in_sync(admin, "t")
        assert [each.new_start for each in admin.truncate_topic("t", 2)] == [2, 2, 2]
        cluster.nodes[3].kill()
        assert admin.truncate_topic("t", 4) == [Truncation(partition, 2, 4) for partition in range(3)]
