"""The script's requests about the cluster: its brokers, replicas, leaders and log directories, and special offsets."""

import time

from tests.integration.kafka.script_admin import BROKER, DELETE, SET, TOPIC, create
from tests.integration.kafka.wire import as_dict, batch
from tests.waiting import wait_for

DIFFERENCES = {"new partitions with an empty list of assignments": 0}


def run(wire, address):
    create(wire, "placed-a", 3)
    create(wire, "placed-b", 2)
    for part in (_cluster, _pages, _assignments, _reassignments, _throttle, _elections, _directories, _offsets):
        yield from part(wire)


def _codes(topics, partitions="partitions"):
    """Of the form [(topic, partition, error)], from a reply's list of topics."""
    return sorted(
        (next(iter(as_dict(topic).values())), next(iter(as_dict(partition).values())), partition.error_code)
        for topic in topics
        for partition in getattr(topic, partitions)
    )


def _cluster(wire):
    def describe(version=2, **fields):
        reply = wire.call("DescribeCluster", version, **fields)
        brokers = [(broker.broker_id, broker.rack, broker.is_fenced) for broker in reply.brokers]
        return reply.error_code, reply.controller_id, brokers, reply.cluster_authorized_operations

    def resources(*kinds, version=1):
        reply = wire.call("ListConfigResources", version, resource_types=list(kinds))
        found = [(r.resource_type, r.resource_name) for r in reply.config_resources]
        return reply.error_code, sorted(r for r in found if r[0] != TOPIC or r[1].startswith("placed-"))

    yield "DescribeCluster", [describe(0), describe(include_fenced_brokers=True)]
    yield "DescribeCluster with the authorised operations", describe(include_cluster_authorized_operations=True)
    yield "DescribeCluster of the controllers", describe(endpoint_type=2)
    yield "DescribeCluster of an unknown kind of endpoint", describe(endpoint_type=9)
    same = wire.call("DescribeCluster", 2).cluster_id == wire.call("Metadata", 12, topics=[]).cluster_id
    yield "DescribeCluster and Metadata agree on the id", same
    yield "ListConfigResources", resources(TOPIC, BROKER)
    yield "ListConfigResources of client metrics", resources(version=0)
    yield "ListConfigResources of an unknown kind", resources(3)
    yield "DescribeClientQuotas", as_dict(wire.call("DescribeClientQuotas", 1, components=[]).entries)


def _pages(wire):
    def page(*names, limit=2000, cursor=None):
        cursor = cursor and {"topic_name": cursor[0], "partition_index": cursor[1]}
        topics = [{"name": name} for name in names]
        reply = wire.call("DescribeTopicPartitions", 0, topics=topics, response_partition_limit=limit, cursor=cursor)
        shown = [(t.name, t.error_code, [p.partition_index for p in t.partitions]) for t in reply.topics]
        return shown, as_dict(reply.next_cursor)

    both = ("placed-b", "placed-a")
    (whole,) = wire.call("DescribeTopicPartitions", 0, topics=[{"name": "placed-b"}]).topics
    yield "DescribeTopicPartitions", (whole.is_internal, whole.topic_authorized_operations, as_dict(whole.partitions))
    yield "DescribeTopicPartitions of two", page(*both)
    yield "DescribeTopicPartitions of an unknown topic", page("placed-absent")
    yield "DescribeTopicPartitions of a bad name", page("a/b")
    yield "a page that ends within a topic", page(*both, limit=2)
    yield "a page that ends with a topic", page(*both, limit=3)
    yield "a page that ends with the last topic", page(*both, limit=5)
    yield "a page from a cursor", page(*both, limit=2, cursor=("placed-a", 2))
    yield "a page from a cursor past the partitions", page(*both, cursor=("placed-a", 7))
    yield "a page from a cursor of another topic", page(*both, cursor=("other", 0))
    yield "a page from a negative cursor", page(*both, cursor=("placed-a", -1))
    yield "a page of all topics", page(limit=1, cursor=("placed-b", 0))


def _assignments(wire):
    def made(*rows, name="assigned-bad", partitions=-1, indexes=None):
        pairs = zip(indexes or range(len(rows)), rows, strict=True)
        assignments = [{"partition_index": index, "broker_ids": row} for index, row in pairs]
        result = wire.create(name, partitions, version=7, assignments=assignments)
        return result.error_code, result.num_partitions, result.replication_factor

    def grown(count, *rows):
        topics = [{"name": "assigned", "count": count, "assignments": [{"broker_ids": row} for row in rows]}]
        return wire.call("CreatePartitions", 3, topics=topics, timeout_ms=10_000).results[0].error_code

    yield "an assignment", made([1], [1], name="assigned", indexes=[1, 0])
    wait_for(lambda: not wire.topic("assigned").error_code, "the topic")
    yield "an assignment beside a number of partitions", made([1], partitions=1)
    yield "an assignment with a gap", made([1], [1], indexes=[0, 2])
    yield "an assignment of a partition twice", made([1], [1], indexes=[0, 0])
    for what, row in (("an unknown broker", [7]), ("a broker twice", [1, 1]), ("no broker", [])):
        yield f"an assignment to {what}", made(row)
        yield f"a new partition on {what}", grown(3, row)
    yield "new partitions with too few assignments", grown(4, [1])
    yield "new partitions with assignments", grown(4, [1], [1])
    yield "new partitions with an empty list of assignments", grown(5)


def _reassignments(wire):
    def alter(replicas, topic="placed-a", partition=0, **fields):
        topics = [{"name": topic, "partitions": [{"partition_index": partition, "replicas": replicas}]}]
        reply = wire.call("AlterPartitionReassignments", 1, topics=topics, **fields)
        return reply.error_code, _codes(reply.responses)

    def listed(topics):
        reply = wire.call("ListPartitionReassignments", 0, topics=topics)
        return reply.error_code, as_dict(reply.topics)

    yield "a reassignment to where it is", alter([1])
    for what, row in (("an unknown broker", [7]), ("a negative id", [-1]), ("one twice", [1, 1]), ("no broker", [])):
        yield f"a reassignment to {what}", alter(row)
    yield "a reassignment that may not resize", alter([1], allow_replication_factor_change=False)
    yield "a reassignment of an unknown topic", alter([1], "placed-absent")
    yield "a reassignment of an unknown partition", alter([1], partition=9)
    yield "cancelling no reassignment", alter(None)
    yield "ListPartitionReassignments", listed(None)
    asked = [{"name": name, "partition_indexes": [0, 9]} for name in ("placed-a", "placed-absent")]
    yield "ListPartitionReassignments of some", listed(asked)


def _throttle(wire):
    rate = "leader.replication.throttled.rate"

    def alter(operation, value, name="1"):
        configs = [{"name": rate, "config_operation": operation, "value": value}]
        resources = [{"resource_type": BROKER, "resource_name": name, "configs": configs}]
        return wire.call("IncrementalAlterConfigs", 1, resources=resources).responses[0].error_code

    def shown():
        asked = [{"resource_type": BROKER, "resource_name": "1", "configuration_keys": [rate]}]
        entries = wire.call("DescribeConfigs", 4, resources=asked).results[0].configs
        return [(entry.value, entry.config_source) for entry in entries if entry.config_source != 5]

    yield "setting a throttle", (alter(SET, "5000"), wait_for(shown, "the throttle"))
    yield "setting a throttle that is no number", alter(SET, "fast")
    yield "setting another broker's throttle", alter(SET, "5000", "7")
    yield "deleting a throttle", (alter(DELETE, None), wait_for(lambda: not shown(), "the throttle to go"))


def _elections(wire):
    def elect(kind, topics):
        reply = wire.call("ElectLeaders", 2, election_type=kind, topic_partitions=topics)
        return reply.error_code, _codes(reply.replica_election_results, "partition_result")

    asked = [{"topic": "placed-b", "partitions": [0, 9]}, {"topic": "placed-absent", "partitions": [0]}]
    for kind, name in enumerate(["a preferred", "an unclean"]):
        yield f"{name} election", elect(kind, asked)
        yield f"{name} election of all", elect(kind, None)
    yield "an election of nothing", elect(0, [])


def _directories(wire):
    def describe(topics):
        reply = wire.call("DescribeLogDirs", 5, topics=topics)
        (result,) = reply.results
        held = [(t.name, as_dict(p)) for t in result.topics for p in t.partitions if t.name == "placed-b"]
        held.sort(key=lambda item: item[1]["partition_index"])
        return (
            reply.error_code,
            result.error_code,
            0 < result.usable_bytes <= result.total_bytes,
            result.is_cordoned,
            held,
        )

    def move(path, topic="placed-b"):
        asked = [{"path": path, "topics": [{"name": topic, "partitions": [0]}]}]
        return _codes(wire.call("AlterReplicaLogDirs", 2, dirs=asked).results)

    wire.produce("placed-b", batch(b"sized"))
    yield "DescribeLogDirs", describe(None)
    yield (
        "DescribeLogDirs of some",
        describe([{"topic": t, "partitions": [0, 9]} for t in ("placed-b", "placed-absent")]),
    )
    yield "DescribeLogDirs of none", describe([])
    own = wire.call("DescribeLogDirs", 5, topics=[]).results[0].log_dir
    yield "AlterReplicaLogDirs to where it is", move(own)
    yield "AlterReplicaLogDirs to an unknown directory", move(f"{own}-absent")
    yield "AlterReplicaLogDirs of an unknown topic", move(own, "placed-absent")


def _offsets(wire):
    def find(timestamp, version=11, partition=0):
        found = wire.list_offset("placed-a", timestamp, partition, version)
        return found.error_code, found.offset, found.timestamp - began_ms * (found.timestamp > 0), found.leader_epoch

    began_ms = time.time_ns() // 1_000_000
    special = {-3: 7, -4: 8, -5: 9, -6: 11}
    for deltas in ([0, 50, 20], [10, 50], [30]):
        wire.produce("placed-a", batch(*[b"v"] * len(deltas), timestamp=began_ms, deltas=deltas))
    for timestamp, version in special.items():
        yield f"ListOffsets of {timestamp}", find(timestamp, version)
        yield f"ListOffsets of {timestamp} in an empty log", find(timestamp, partition=1)
        yield f"ListOffsets of {timestamp} in too old a version", find(timestamp, version - 1)
        yield f"ListOffsets of {timestamp} in an unknown partition", find(timestamp, partition=9)
    yield "ListOffsets of a negative time without a meaning", find(-7)
