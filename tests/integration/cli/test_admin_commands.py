import socket

from skidway.client import Admin, Producer
from tests.waiting import wait_for


def test_a_topic_from_creation_to_deletion(skidway, admin):
    settings = ("--config", "retention.ms=3d", "--config", "retention.bytes=1GiB")
    assert skidway("topic", "create", "life", "--partitions", 2, *settings) == (
        b"",
        "Created topic life: 2 partitions, 1 replica.\n",
    )
    assert admin.describe_topic("life").config["retention.bytes"] == "1073741824"
    assert skidway.json("topic", "create", "life", "--if-missing")["created"] is False

    altered = skidway.json("topic", "alter", "life", "--partitions", 3, "--reset", "retention.bytes")
    assert (len(altered["partitions"]), altered["overridden"]) == (3, ["retention.ms"])
    rows = [line.split() for line in skidway("topic", "describe", "life")[0].decode().splitlines()]
    assert ["retention.ms", "259200000", "(3d)", "set"] in rows
    assert ["2", "1", "1", "1", "0", "0", "0", "0B"] in rows
    assert [b"life", b"3", b"1", b"0", b"0"] in [line.split() for line in skidway("topic", "list")[0].splitlines()]

    skidway("topic", "delete", "life")
    assert skidway.json("topic", "delete", "life", "--if-exists") == {"name": "life", "deleted": False}


def test_a_refusal_is_one_line_and_changes_nothing(skidway, admin, new_topic):
    topic = new_topic()
    before = admin.list_topics()
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{unanswered.getsockname()[1]}"
        cases = {
            "replica": ("topic", "create", "big", "--replicas", 2),
            "did you mean retention.ms": ("topic", "create", "big", "--config", "retension.ms=1d"),
            "[b]\\x1b": ("topic", "create", "[b]\x1b"),
            "absent": ("produce", "absent"),
            "missing": ("consume", "missing"),
            "nothing to force": ("topic", "force-election", topic, 0, "--accept-data-loss"),
            nowhere: ("cluster", "status", "--bootstrap", nowhere),
        }
        running = {cause: skidway.start(*words) for cause, words in cases.items()}
        for cause, process in running.items():
            out, err = skidway.finish(process, code=1)
            assert (out, err.count("\n")) == (b"", 1)
            assert cause in err
    assert admin.list_topics() == before


def test_a_group_is_described_rewound_and_deleted(skidway, admin, new_topic):
    topic, group = new_topic(config={"retention.ms": -1}), "[red]audit"
    with Producer(skidway.address) as producer:
        for number in range(10):
            producer.send(topic, str(number), timestamp_ms=1_600_000_000_000 + number * 1000)
    admin.seek_group(group, topic, 7)

    assert group.encode() in skidway("group", "list")[0]
    row = skidway("group", "describe", group)[0].decode().splitlines()[3].split()
    assert row[:-1] == [topic, "0", "-", "-", "7", "10", "10", "3"]
    assert float(row[-1]) > 0

    planned = skidway.json("group", "seek", group, "--to", "@1600000002", "--dry-run")
    assert planned["partitions"] == [{"partition": 0, "old_offset": 7, "new_offset": 2}]
    assert admin.describe_group(group).partitions[0].committed_offset == 7
    skidway("group", "seek", group, topic, "--to", 4)
    assert admin.describe_group(group).partitions[0].committed_offset == 4

    skidway("group", "delete", group)
    assert group not in [each.name for each in admin.list_groups()]


def test_a_forced_election_revives_a_partition(skidway, skidway_cluster):
    skidway.address, nodes = skidway_cluster.address, skidway_cluster.nodes
    with Admin(skidway.address) as admin:

        def partition():
            return admin.describe_topic("t").partitions[0]

        admin.create_topic("t", replicas=2)
        leader, follower = partition().replicas
        nodes[follower].kill()
        wait_for(lambda: partition().isr == [leader], "the follower to fall out of sync")
        nodes[leader].kill()
        nodes[follower].start()
        wait_for(lambda: partition().leader is None, "the partition to lose its leader")
        elected = skidway.json("topic", "force-election", "t", 0, "--accept-data-loss")
        assert elected == {"topic": "t", "partition": 0, "leader": follower}
        wait_for(lambda: partition().leader == follower, "the follower to lead")
