"""The script's requests about topics and settings."""

from tests.waiting import wait_for

TOPIC, BROKER = 2, 4
SET, DELETE, APPEND, SUBTRACT = range(4)

DIFFERENCES = {
    "CreateTopics of a name that differs only in . and _": 0,
    "CreateTopics with min.insync.replicas above its replicas": 40,
    "CreateTopics with a small segment.bytes": 0,
    "DescribeConfigs of the default segments and flush": [
        0,
        [["flush.ms", "1000", 5], ["segment.bytes", "268435456", 5], ["segment.ms", "86400000", 5]],
    ],
    "altering a broker": 42,
}


def create(wire, name, partitions=1, settings=None):
    """Kafka answers before its broker has the topic."""
    assert wire.create(name, partitions, settings=settings).error_code == 0
    wait_for(lambda: not any(wire.list_offset(name, -1, p).error_code for p in range(partitions)), f"topic {name}")


def run(wire, address):
    yield from _topics(wire)
    yield from _settings(wire)


def _topics(wire):
    def grow(name, count, validate_only=False, assignments=None):
        topics = [{"name": name, "count": count, "assignments": assignments}]
        reply = wire.call("CreatePartitions", 1, topics=topics, timeout_ms=10_000, validate_only=validate_only)
        return reply.results[0].error_code

    def delete(*names):
        return [
            r.error_code for r in wire.call("DeleteTopics", 3, topic_names=list(names), timeout_ms=10_000).responses
        ]

    create(wire, "a.b", 2)
    yield "CreateTopics of one that exists", wire.create("a.b").error_code
    yield "CreateTopics with defaults", wire.create("defaults", -1, -1).error_code
    yield "CreateTopics of a name that differs only in . and _", wire.create("a_b").error_code
    for name in ("", ".", "a/b", "x" * 250):
        yield f"CreateTopics of the name {name[:5]!r}", wire.create(name).error_code
    for count in (0, -2):
        yield f"CreateTopics with {count} partitions", wire.create("bad", count).error_code
    for count in (0, 2):
        yield f"CreateTopics with {count} replicas", wire.create("bad", 1, count).error_code
    wrong = {
        "an unknown setting": {"nonsense": "1"},
        "a setting that is no number": {"retention.ms": "soon"},
        "a null setting": {"retention.ms": None},
        "an unknown policy": {"cleanup.policy": "shred"},
        "the usual timestamp type": {"message.timestamp.type": "CreateTime"},
        "LogAppendTime": {"message.timestamp.type": "LogAppendTime"},
        "a codec of its own": {"compression.type": "gzip"},
        "min.compaction.lag.ms": {"min.compaction.lag.ms": "5"},
        "min.insync.replicas above its replicas": {"min.insync.replicas": "2"},
        "a small segment.bytes": {"segment.bytes": "4096"},
    }
    for name, settings in wrong.items():
        yield f"CreateTopics with {name}", wire.create("bad", settings=settings, validate_only=True).error_code
    placed = [{"partition_index": 0, "broker_ids": [1]}]
    yield "CreateTopics with an assignment", wire.create("bad", -1, validate_only=True, assignments=placed).error_code
    twice = [{"name": "bad", "num_partitions": 1, "replication_factor": 1}] * 2
    yield "CreateTopics twice", [topic.error_code for topic in wire.call("CreateTopics", 4, topics=twice).topics]
    yield "what was refused or only validated is absent", wire.topic("bad").error_code

    yield "CreatePartitions, only validated", grow("a.b", 9, validate_only=True)
    yield "CreatePartitions", grow("a.b", 3)
    wait_for(lambda: len(wire.topic("a.b").partitions) == 3, "the new partition")
    yield "CreatePartitions to the same number", grow("a.b", 3)
    yield "CreatePartitions to fewer", grow("a.b", 1)
    yield "CreatePartitions of an unknown topic", grow("absent", 3)
    yield "DeleteTopics twice", delete("a.b", "a.b")
    yield "DeleteTopics", delete("a.b")
    wait_for(lambda: wire.topic("a.b").error_code == 3, "the topic to go")
    yield "DeleteTopics of an unknown topic", delete("absent")


def _settings(wire):
    def describe(*keys, name="tuned", kind=TOPIC):
        asked = [{"resource_type": kind, "resource_name": name, "configuration_keys": list(keys)}]
        result = wire.call("DescribeConfigs", 3, resources=asked).results[0]
        return result.error_code, sorted((c.name, c.value, c.config_source) for c in result.configs)

    def alter(*changes, name="tuned", kind=TOPIC, validate_only=False):
        configs = [{"name": key, "config_operation": operation, "value": value} for key, operation, value in changes]
        asked = [{"resource_type": kind, "resource_name": name, "configs": configs}]
        reply = wire.call("IncrementalAlterConfigs", 0, resources=asked, validate_only=validate_only)
        return reply.responses[0].error_code

    def changed(change):
        before = describe(*keys)
        return change(), wait_for(lambda: (now := describe(*keys)) != before and now, "the change to show")

    def replace():
        asked = [{"resource_type": TOPIC, "resource_name": "tuned", "configs": [{"name": keys[2], "value": "9"}]}]
        return wire.call("AlterConfigs", 1, resources=asked).responses[0].error_code

    keys = ("cleanup.policy", "retention.ms", "retention.bytes", "max.message.bytes", "compression.type", "nonsense")
    create(wire, "tuned", settings={"retention.ms": "5000"})
    yield "DescribeConfigs", describe(*keys)
    yield "DescribeConfigs of the default segments and flush", describe("segment.bytes", "segment.ms", "flush.ms")
    yield "DescribeConfigs of an unknown topic", describe(name="absent")
    yield "DescribeConfigs of a bad name", describe(name="a/b")
    yield "DescribeConfigs of the broker", describe("message.max.bytes", "num.partitions", name="1", kind=BROKER)
    yield "DescribeConfigs of another broker", describe(name="7", kind=BROKER)
    yield "altering, only validated", alter(("max.message.bytes", SET, "999"), validate_only=True)
    yield "setting", changed(lambda: alter(("retention.bytes", SET, "7")))
    yield "resetting", changed(lambda: alter(("retention.ms", DELETE, None)))
    yield "appending", changed(lambda: alter(("cleanup.policy", APPEND, "compact")))[0]
    yield "subtracting", changed(lambda: alter(("cleanup.policy", SUBTRACT, "delete")))
    yield "AlterConfigs", changed(replace)
    yield "setting what is unknown", alter(("nonsense", SET, "1"))
    yield "setting a bad value", alter(("retention.ms", SET, "soon"))
    yield "setting null", alter(("retention.ms", SET, None))
    yield "setting twice", alter(("retention.ms", SET, "1"), ("retention.ms", SET, "2"))
    yield "appending to a number", alter(("retention.ms", APPEND, "1"))
    yield "altering an unknown topic", alter(("retention.ms", SET, "1"), name="absent")
    yield "altering a broker", alter(("log.retention.ms", SET, "1"), name="1", kind=BROKER, validate_only=True)
