"""The script's requests for what the newer versions add."""

import base64

from skidway.wire.compression import Codec
from skidway.wire.kafka.schema import NO_ID
from skidway.wire.records import decode_records
from tests.integration.kafka.member import Member, await_coordinator, fetch_commits
from tests.integration.kafka.script_admin import create
from tests.integration.kafka.wire import Wire, as_dict, batch
from tests.waiting import wait_for

NOBODYS_ID = bytes(range(16))
DIFFERENCES = {
    "the id of a topic that is only validated": False,
    "the leader epoch of a topic that is made again": 1,
}


def run(wire, address):
    for part in (_handshake, _topic_ids, _records, _sessions, _groups):
        with Wire(address) as fresh:
            yield from part(fresh, address)


def _handshake(wire, address):
    def ask(**fields):
        return wire.call("ApiVersions", 5, client_software_name="w", client_software_version="1", **fields).error_code

    cluster = wire.call("Metadata", 10, topics=[], include_cluster_authorized_operations=True)
    yield "ApiVersions for the right broker", [ask(), ask(cluster_id=cluster.cluster_id, node_id=1)]
    yield "ApiVersions for another broker", ask(cluster_id=cluster.cluster_id, node_id=2)
    yield "ApiVersions for another cluster", ask(cluster_id=base64.b64encode(NOBODYS_ID).decode()[:22], node_id=1)
    yield "ApiVersions for half a broker", [ask(cluster_id=cluster.cluster_id), ask(node_id=1)]
    yield "the authorised operations of the cluster", cluster.cluster_authorized_operations

    def init(**fields):
        reply = wire.call("InitProducerId", 5, transactional_id=None, transaction_timeout_ms=1000, **fields)
        return reply.error_code != 14 and reply

    first = wait_for(init, "a producer id")
    again = init(producer_id=first.producer_id, producer_epoch=0)
    yield (
        "InitProducerId with the old id",
        (again.error_code, again.producer_epoch, again.producer_id > first.producer_id),
    )
    yield "InitProducerId with an id and no epoch", init(producer_id=first.producer_id).error_code


def _topic_ids(wire, address):
    def described(result):
        settings = [as_dict(c) for c in result.configs or () if c.name in ("retention.ms", "cleanup.policy")]
        shape = result.num_partitions, result.replication_factor, sorted(settings, key=lambda c: c["name"])
        return result.error_code, *shape

    def find(*topics, version=13, **fields):
        found = wire.call("Metadata", version, topics=list(topics), allow_auto_topic_creation=False, **fields).topics
        return [(t.error_code, t.name, t.topic_id == topic_id, len(t.partitions)) for t in found]

    def delete(*topics):
        results = wire.call("DeleteTopics", 6, topics=list(topics), timeout_ms=10_000).responses
        return [(result.error_code, result.name) for result in results]

    made = wire.create("ids", 2, version=7, settings={"retention.ms": "5000"})
    topic_id = made.topic_id
    wait_for(lambda: not wire.list_offset("ids", -1).error_code, "the topic")
    yield "CreateTopics with a description", described(made)
    yield (
        "CreateTopics with a description, only validated",
        described(wire.create("no", 3, version=7, validate_only=True)),
    )
    yield "the id of a topic that is only validated", wire.create("no", version=7, validate_only=True).topic_id != NO_ID
    yield "CreateTopics with a description, refused", described(wire.create("ids", version=7))
    yield "Metadata by name, with the id", find({"name": "ids"})
    yield "Metadata by id", find({"name": None, "topic_id": topic_id})
    yield "Metadata by an unknown id", find({"name": None, "topic_id": NOBODYS_ID})
    yield "Metadata by id and by name", find({"name": None, "topic_id": topic_id}, {"name": "other"})
    yield "Metadata by id in version 11", find({"name": "ids", "topic_id": topic_id}, version=11)
    (shown,) = wire.call("Metadata", 13, topics=[{"name": "ids"}], include_topic_authorized_operations=True).topics
    yield "the authorised operations of a topic", shown.topic_authorized_operations

    yield "Produce by id", wire.produce(topic_id, batch(b"a"), version=13).error_code
    yield "Produce by an unknown id", wire.produce(NOBODYS_ID, batch(b"a"), version=13).error_code
    yield "Produce by id to an unknown partition", wire.produce(topic_id, batch(b"a"), 5, version=13).error_code
    yield "Fetch by id", _fetched(wire.fetch(topic_id, 0, version=18))
    yield "Fetch by an unknown id", _fetched(wire.fetch(NOBODYS_ID, 0, version=18))
    yield "Fetch by id from an unknown partition", _fetched(wire.fetch(topic_id, 0, 5, version=18))

    yield "DeleteTopics by an unknown id", delete({"topic_id": NOBODYS_ID})
    yield "DeleteTopics by both name and id", delete({"name": "ids", "topic_id": topic_id})
    yield "DeleteTopics by neither", delete({})
    yield "DeleteTopics by id", delete({"topic_id": topic_id})
    wait_for(lambda: wire.topic("ids").error_code == 3, "the topic to go")
    create(wire, "ids")
    yield "Produce by the id of the topic before", wire.produce(topic_id, batch(b"a"), version=13).error_code
    yield "Fetch by the id of the topic before", _fetched(wire.fetch(topic_id, 0, version=18))
    yield "DeleteTopics by the id of the topic before", delete({"topic_id": topic_id})
    yield "the leader epoch of a topic that is made again", wire.topic("ids").partitions[0].leader_epoch
    carried_on = batch(b"a", producer_id=7, producer_epoch=0, base_sequence=40)
    yield "a first batch not from 0 in a topic that is made again", wire.produce("ids", carried_on).error_code


def _fetched(result):
    values = [record.value for record in decode_records(result.records or b"")]
    return result.error_code, result.high_watermark, values, as_dict(result.diverging_epoch)


def _records(wire, address):
    def bad_records(topic, records):
        result = wire.produce(topic, records, version=12)
        return result.error_code, [(e.batch_index, bool(e.batch_index_error_message)) for e in result.record_errors]

    create(wire, "keyed", settings={"cleanup.policy": "compact"})
    create(wire, "epochs")
    for codec in (Codec.NONE, Codec.GZIP):
        keyless = batch(b"a", b"b", b"c", b"d", keys=[b"k", None, b"k", None], codec=codec)
        yield f"the records without a key, with {codec.name.lower()}", bad_records("keyed", keyless)
    yield "the records from the future", bad_records("epochs", batch(b"a", b"b", b"c", deltas=[0, 2**30, 1]))

    wire.produce("epochs", batch(b"a", b"b"))
    yield "Fetch after the same epoch", _fetched(wire.fetch("epochs", 1, version=12, last_epoch=0))
    yield "Fetch after records that the log lacks", _fetched(wire.fetch("epochs", 5, version=12, last_epoch=0))
    yield "Fetch after an epoch that the log lacks", _fetched(wire.fetch("epochs", 1, version=12, last_epoch=3))


def _sessions(wire, address):
    def fetch(epoch, offsets=None, forget=(), version=12, **fields):
        asked = [{"partition": p, "fetch_offset": o, "partition_max_bytes": 1000} for p, o in (offsets or {}).items()]
        naming = wire.naming("s", "topic", version >= 13)
        reply = wire.call(
            "Fetch",
            version,
            session_id=state["id"],
            session_epoch=epoch,
            topics=[naming | {"partitions": asked}] if asked else [],
            forgotten_topics_data=[naming | {"partitions": list(forget)}] if forget else [],
            **fields,
        )
        state["id"] = reply.session_id or state["id"]
        results = [(p.partition_index, *_fetched(p)[:3]) for topic in reply.responses for p in topic.partitions]
        return reply.error_code, reply.session_id != 0, results

    state = {"id": 0}
    create(wire, "s", 3)
    yield "a session of nothing", fetch(0)
    yield "a session's first fetch", fetch(0, {0: 0, 1: 0})
    yield "a session with nothing new", fetch(1)
    wire.produce("s", batch(b"one"), 1)
    yield "a session with a new record", fetch(2)
    yield "a session that has not moved on", fetch(3)
    yield "a session that has moved on", fetch(4, {1: 1})
    yield "a session with another partition", fetch(5, {2: 0})
    wire.produce("s", batch(b"two"), 2)
    yield "a session that forgets one", fetch(6, forget=[2])
    yield "a session with a partition that fails", [fetch(7, {7: 0}), fetch(8), fetch(9, forget=[7])]
    wire.produce("s", batch(b"first"), 0)
    wire.produce("s", batch(b"second"), 1)
    yield "a session with room for one takes turns", [fetch(epoch, max_bytes=1) for epoch in (10, 11, 12)]
    yield "a session's epoch repeated", fetch(12)
    yield "a session that changes to ids", fetch(13, {0: 0}, version=13)
    yield "a session by id", [fetch(0, {0: 1}, version=18), fetch(1, version=18)]
    yield "a session that is closed", [fetch(-1, {0: 1}), fetch(2)]


def _groups(wire, address):
    def joined(reply):
        leads = reply.leader == reply.member_id
        return (
            reply.error_code,
            reply.protocol_type,
            reply.protocol_name,
            leads,
            reply.skip_assignment,
            len(reply.members),
        )

    def synced(member, **fields):
        reply = member.send_sync({member.id: b"all"}, 5, **fields)()
        return reply.error_code, reply.protocol_type, reply.protocol_name, reply.assignment

    def listed(*types):
        groups = wire.call("ListGroups", 5, types_filter=list(types)).groups
        return [group.group_type.lower() for group in groups if group.group_id == "new"]

    def delete(group):
        return wire.call("DeleteGroups", 3, groups_names=[group]).results[0].error_code

    create(wire, "n")
    for group in ("new", "passing", "none"):
        await_coordinator(wire, group)
    found = wire.call("FindCoordinator", 6, coordinator_keys=["new", "none"]).coordinators
    yield "FindCoordinator of two", [(c.key, c.error_code, c.node_id) for c in found]

    old, new = Member(wire, "new", "n", "box"), Member(wire, "new", "n", "box")
    yield "JoinGroup with its protocol's type", joined(old.join(9))
    yield "SyncGroup with another protocol", synced(old, protocol_type="consumer", protocol_name="sticky")
    yield "SyncGroup with another protocol type", synced(old, protocol_type="connect", protocol_name="range")
    yield "SyncGroup with its protocol", synced(old, protocol_type="consumer", protocol_name="range")
    yield "JoinGroup of a static leader's replacement", joined(new.join(9))
    yield "JoinGroup that is refused, in version 9", joined(Member(wire, "new", "n").join(9, member_id="nobody"))
    yield "ListGroups by type", [listed(), listed("Classic"), listed("consumer")]
    described = wire.call("DescribeGroups", 6, groups=["new", "none"], include_authorized_operations=True).groups
    yield (
        "DescribeGroups in version 6",
        sorted((g.error_code, g.group_state, g.authorized_operations) for g in described),
    )

    yield "OffsetCommit by id", [new.commit(1, version=10), new.commit(1, version=10, topic=NOBODYS_ID)]
    yield "OffsetFetch by id", fetch_commits(wire, "new", "n", version=10)
    unknown = [{"group_id": "new", "topics": [{"topic_id": NOBODYS_ID, "partition_indexes": [0]}]}]
    yield (
        "OffsetFetch by an unknown id",
        as_dict(wire.call("OffsetFetch", 10, groups=unknown).groups[0].topics[0].partitions),
    )
    both = wire.call("OffsetFetch", 10, groups=[{"group_id": name, "topics": None} for name in ("new", "none")]).groups
    topic_id = wire.topic("n", 12).topic_id
    yield "OffsetFetch of two groups", sorted((g.group_id, [t.topic_id == topic_id for t in g.topics]) for g in both)

    passing = Member(wire, "passing", "n")
    passing.join(3)
    passing.leave(5)
    yield "DeleteGroups of one that became empty without a commit", [delete("passing"), delete("passing")]
