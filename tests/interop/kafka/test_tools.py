"""Apache Kafka's own tools against Skidway."""

import json
import re
from functools import partial

import pytest

from skidway.broker.testing import Cluster
from skidway.client import Admin
from skidway.wire.compression import Codec
from tests.integration.kafka import native
from tests.integration.kafka.clients import NOW_MS, Row
from tests.integration.kafka.reader import Reader
from tests.integration.kafka.wire import Wire, batch
from tests.interop.kafka.apache import java, write_properties
from tests.interop.kafka.tools import kafka_tools
from tests.interop.programs import running
from tests.waiting import wait_for, wait_until_in_sync

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def jvm():
    with kafka_tools() as run:
        yield run


@pytest.fixture
def tool(jvm, cluster):
    return partial(through, jvm, cluster)


def through(jvm, cluster, name, *arguments, **options):
    return jvm(name, "--bootstrap-server", cluster.kafka_address, *arguments, **options)


def layout(admin, name):
    return [partition.replicas for partition in admin.describe_topic(name).partitions]


def json_file(path, **document):
    path.write_text(json.dumps({"version": 1, **document}))
    return path


def test_the_verifiable_clients_lose_and_repeat_nothing_while_a_leader_is_killed(skidway_cluster, tmp_path):
    cluster, count = skidway_cluster, 6000
    common = ["--bootstrap-server", cluster.kafka_address, "--topic", "t"]
    (tmp_path / "producer").write_text("retries=2147483647\nenable.idempotence=true\n")
    produce = ["--max-messages", count, "--throughput", 1000, "--acks", -1, "--command-config", tmp_path / "producer"]
    consume = ["--group-id", "g", "--group-protocol", "classic", "--reset-policy", "earliest", "--verbose"]

    def events(program, name):
        return [json.loads(line) for line in program.lines if f'"name":"{name}"' in line]

    with Admin(cluster.address) as admin:
        admin.create_topic("t", partitions=3)
        with running(*java("VerifiableConsumer", *common, *consume)) as consumer:
            wait_for(lambda: events(consumer, "partitions_assigned"), "the consumer to join")
            victim = admin.describe_group("g").coordinator
            assert victim in [partition.leader for partition in admin.describe_topic("t").partitions]
            with running(*java("VerifiableProducer", *common, *produce)) as producer:
                wait_for(lambda: len(producer.lines) > 500, "the first acknowledgements")
                cluster.nodes[victim].kill()
                assert not events(producer, "tool_data"), "the producer finished before the kill"
                wait_for(lambda: events(producer, "tool_data"), "the producer to finish")
            wait_for(lambda: sum(native.commits(admin, "g").values()) >= count, "the consumer to commit everything")
            consumer.interrupt()

    def places(program, name):
        return sorted((int(event["value"]), event["partition"], event["offset"]) for event in events(program, name))

    acknowledged = places(producer, "producer_send_success")
    assert [value for value, _, _ in acknowledged] == list(range(count))
    assert places(consumer, "record_data") == acknowledged
    assert len(events(consumer, "partitions_assigned")) == 1


def test_the_topic_and_settings_tools_work(tool, cluster, admin, name):
    topics, configs = partial(tool, "kafka-topics"), partial(tool, "kafka-configs")
    topics("--create", "--topic", name, "--partitions", 2, "--replication-factor", 3, "--config", "retention.ms=5000")
    topics("--alter", "--topic", name, "--partitions", 3)
    configs("--topic", name, "--alter", "--add-config", "flush.messages=1,segment.index.bytes=4096")
    configs("--topic", name, "--alter", "--delete-config", "segment.index.bytes")
    assert re.findall(r"^  (\S+)", configs("--topic", name, "--describe"), re.M) == [
        "flush.messages=1",
        "retention.ms=5000",
    ]
    assert "no tiered storage" in configs(
        "--topic", name, "--alter", "--add-config", "remote.storage.enable=true", fails=True
    )
    of_broker = configs("--broker", 2, "--describe", "--all").split()
    assert {"num.partitions=1", f"advertised.listeners=PLAINTEXT://{cluster.nodes[2].kafka_address}"} <= set(of_broker)
    described = topics("--describe", "--topic", name)
    assert re.search(r"PartitionCount: 3\s+ReplicationFactor: 3\s+Configs: \S*flush.messages=1", described)
    assert "retention.ms=5000" in described
    leaders = [str(partition.leader) for partition in admin.describe_topic(name).partitions]
    assert re.findall(r"Leader: (\d)", described) == leaders
    assert name in topics("--list").split()
    topics("--delete", "--topic", name)
    assert name not in [topic.name for topic in admin.list_topics()]


def test_replicas_are_assigned_and_moved_with_a_throttle_and_a_move_is_cancelled(tool, cluster, admin, name, tmp_path):
    reassign = partial(tool, "kafka-reassign-partitions")

    def plan(*replicas):
        partitions = [{"topic": name, "partition": 0, "replicas": replicas}]
        return "--reassignment-json-file", json_file(tmp_path / "plan", partitions=partitions)

    tool("kafka-topics", "--create", "--topic", name, "--replica-assignment", "2:1")
    tool("kafka-topics", "--alter", "--topic", name, "--partitions", 2, "--replica-assignment", "2:1,3:2")
    assert layout(admin, name) == [[2, 1], [3, 2]]
    refused = tool("kafka-topics", "--create", "--topic", "refused", "--replica-assignment", "1:9", fails=True)
    assert "names broker 9" in refused
    for _ in range(8):
        native.write(cluster, name, [Row(0, None, b"v" * 500_000)])

    reassign("--execute", *plan(3, 1), "--throttle", 1024)
    assert f"{name}-0: replicas: 3,1,2. adding: 3. removing: 2." in reassign("--list")
    assert [(move.topic, move.to_replicas) for move in admin.list_moves()] == [(name, [3, 1])]
    assert "still in progress" in reassign("--verify", *plan(3, 1))
    assert "throttled.rate=1024" in tool("kafka-configs", "--broker", 1, "--describe")
    reassign("--cancel", *plan(3, 1))
    assert layout(admin, name)[0] == [2, 1]
    assert "throttled.rate" not in tool("kafka-configs", "--broker", 1, "--describe")

    topics = json_file(tmp_path / "topics", topics=[{"topic": name}])
    proposed = reassign("--generate", "--topics-to-move-json-file", topics, "--broker-list", "1,3").splitlines()[-1]
    (tmp_path / "proposed").write_text(proposed)
    reassign("--execute", "--reassignment-json-file", tmp_path / "proposed")
    wait_for(lambda: not admin.list_moves(), "the moves")
    assert reassign("--verify", "--reassignment-json-file", tmp_path / "proposed").count("is completed") == 2
    assert layout(admin, name) == [partition["replicas"] for partition in json.loads(proposed)["partitions"]]


def test_the_election_tool_says_what_it_cannot_do_and_forces_an_election(jvm, skidway_cluster):
    cluster = skidway_cluster
    elect = partial(through, jvm, cluster, "kafka-leader-election", "--topic", "t", "--partition", 0, "--election-type")

    def partition():
        return admin.describe_topic("t").partitions[0]

    with Admin(cluster.address) as admin:
        through(jvm, cluster, "kafka-topics", "--create", "--topic", "t", "--replica-assignment", "1:2")
        assert "Valid replica already elected" in elect("preferred")
        cluster.nodes[1].stop()
        wait_for(lambda: (partition().leader, partition().isr) == (2, [2]), "the other replica to lead")
        assert "the preferred leader of partition 0 of 't', is down" in elect("preferred", fails=True)
        cluster.nodes[2].stop()
        cluster.nodes[1].start()
        wait_for(lambda: partition().leader is None, "the partition to be without a leader")
        assert "Successfully completed leader election (UNCLEAN)" in elect("unclean")
        assert partition().leader == 1


def test_the_tools_for_offsets_and_log_directories_work(tool, cluster, admin, name, tmp_path):
    def offset(time):
        return tool("kafka-get-offsets", "--topic", name, "--time", time).strip().removeprefix(f"{name}:0:")

    admin.create_topic(name)
    native.write(cluster, name, [Row(0, None, b"v", (), NOW_MS + delta) for delta in (0, 10, 30, 20)])
    before = json_file(tmp_path / "before", partitions=[{"topic": name, "partition": 0, "offset": 1}])
    assert "low_watermark: 1" in tool("kafka-delete-records", "--offset-json-file", before)
    expected = {"earliest": "1", "latest": "4", "max-timestamp": "2", "earliest-local": "1", NOW_MS + 11: "2"}
    expected |= {"latest-tiered": "", "earliest-pending-upload": ""}
    assert {time: offset(time) for time in expected} == expected

    brokers = json.loads(tool("kafka-log-dirs", "--describe", "--topic-list", name).splitlines()[-1])["brokers"]
    shown = {b["broker"]: [(d["logDir"], p["size"]) for d in b["logDirs"] for p in d["partitions"]] for b in brokers}
    size = admin.describe_topic(name).partitions[0].size_bytes
    assert shown == {number: [(str(node.data_dir), size)] for number, node in cluster.nodes.items()}


def test_the_tools_that_describe_the_cluster_work(jvm, tool, cluster, admin):
    def ask(command):
        return jvm("kafka-cluster", command, "--bootstrap-server", cluster.kafka_address)

    assert ask("cluster-id") == f"Cluster ID: {admin.describe_cluster().cluster_id}\n"
    endpoints = re.findall(r"^(\d) +(\S+) +(\d+)", ask("list-endpoints"), re.M)
    assert sorted(endpoints) == [(str(n), *node.kafka_address.split(":")) for n, node in cluster.nodes.items()]
    assert re.search(r"skidway.feature.level.*FinalizedVersionLevel: 2", tool("kafka-features", "describe"))
    assert tool("kafka-broker-api-versions").count("ConsumerGroupHeartbeat(68): 0 to 1") == 3


def test_a_user_gets_a_credential_and_acls_from_the_tools_and_loses_them(jvm, tmp_path):
    def logged_in(user, mechanism, module, secret):
        login = f'username="{user}" password="{secret}"'
        settings = {
            "security.protocol": "SASL_SSL",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": cluster.credentials_dir / "ca.crt",
            "sasl.mechanism": mechanism,
            "sasl.jaas.config": f"org.apache.kafka.common.security.{module} required {login};",
        }
        file = write_properties(tmp_path / user, settings)
        return lambda name, *arguments, **options: through(
            jvm, cluster, name, "--command-config", file, *arguments, **options
        )

    with Cluster(tmp_path, brokers=1, secure=True) as cluster:
        admin = logged_in(
            "admin", "PLAIN", "plain.PlainLoginModule", (cluster.credentials_dir / "admin.secret").read_text().strip()
        )
        shop = logged_in("shop", "SCRAM-SHA-512", "scram.ScramLoginModule", "a long random secret")
        for topic in ("orders", "payroll"):
            admin("kafka-topics", "--create", "--topic", topic)
        admin(
            "kafka-configs",
            "--alter",
            "--user",
            "shop",
            "--add-config",
            "SCRAM-SHA-512=[password=a long random secret]",
        )
        assert "SCRAM-SHA-512=iterations=4096" in admin("kafka-configs", "--describe", "--user", "shop")
        rule = ["--allow-principal", "User:shop", "--producer", "--consumer", "--topic", "orders", "--group", "shop"]
        admin("kafka-acls", "--add", *rule)
        listed = re.findall(r"operation=(\w+)", admin("kafka-acls", "--list", "--topic", "orders"))
        assert sorted(listed) == ["CREATE", "DESCRIBE", "READ", "WRITE"]
        assert shop("kafka-topics", "--list").split() == ["orders"]
        denial = ["--deny-principal", "User:shop", "--operation", "Read", "--topic", "payroll"]
        assert "no rules that deny" in admin("kafka-acls", "--add", *denial, fails=True)

        admin("kafka-acls", "--remove", "--force", *rule)
        assert shop("kafka-topics", "--list").split() == []
        admin("kafka-configs", "--alter", "--user", "shop", "--delete-config", "SCRAM-SHA-512")
        assert "the user name or the secret is wrong" in shop("kafka-topics", "--list", fails=True)


def test_the_group_tools_work(tool, cluster, admin, name):
    groups = partial(tool, "kafka-consumer-groups")
    admin.create_topic(name, partitions=1)
    native.write(cluster, name, [Row(0, None, b"v")] * 5)
    groups("--reset-offsets", "--group", name, "--topic", name, "--to-offset", 3, "--execute")
    assert native.commits(admin, name) == {0: 3}
    with Reader(cluster.kafka_address, name, client="billing") as reader:
        wait_for(lambda: reader.poll() or len(reader.rows) == 2, "the records after the commit")
        assert re.search(rf"{name} +Stable", groups("--list", "--state"))
        assert re.search(
            rf"{name} +{name} +0 +3 +5 +2 +billing-\S+ +/127.0.0.1 +billing", groups("--describe", "--group", name)
        )
    with Reader(cluster.kafka_address, name, client="newer", protocol="consumer") as reader:
        wait_for(lambda: reader.poll() or len(reader.rows) == 2, "the records after the commit")
        assert re.search(rf"{name} +{name} +0 +3 +5 +2 +\S+ +/127.0.0.1 +newer", groups("--describe", "--group", name))
        assert re.search(rf"{name} +Consumer +consumer", tool("kafka-groups", "--list"))
    groups("--delete", "--group", name)
    assert name not in [group.name for group in admin.list_groups()]


def test_the_dump_tool_reads_our_segments_compacted_ones_too(jvm, cluster, admin, name):
    compacted = name + "-compacted"
    admin.create_topic(name, partitions=1)
    admin.create_topic(compacted, config={"cleanup.policy": "compact", "segment.bytes": 1024, "segment.ms": 100})
    leader = cluster.nodes[admin.describe_topic(name).partitions[0].leader]
    with Wire(leader.kafka_address) as wire:
        for codec in Codec:
            assert (
                wire.produce(name, batch(codec.name.encode(), key=b"k", codec=codec, timestamp=NOW_MS)).error_code == 0
            )
    native.write(cluster, name, [Row(0, b"grpc", b"native", (("h", b"1"),))])
    for key, value in [(b"kept", b"first"), *[(b"same", b"%d" % n * 600) for n in range(6)], (b"same", b"last")]:
        native.write(cluster, compacted, [Row(0, key, value)])
    wait_until_in_sync(admin, compacted)
    wait_for(lambda: sum(header.count for header in native.stored_batches(leader, compacted)) == 2, "compaction")

    files = ",".join(str(path) for topic in (name, compacted) for path in native.segments(leader, topic))
    dump = jvm("kafka-dump-log", "--files", files, "--print-data-log")
    payloads = [*(codec.name for codec in Codec), "native", "first", "last"]
    offsets = [0, 1, 2, 3, 4, 5, 0, 7]
    assert re.findall(r"\| offset: (\d+) .* payload: (\S+)", dump) == list(
        zip(map(str, offsets), payloads, strict=True)
    )
    assert set(re.findall(r"isvalid: (\w+)", dump)) == {"true"}
    assert "invalid bytes" not in dump
