"""The script's requests of the consumer protocol (KIP-848). Epochs and the choice of partitions are a broker's own."""

from skidway.coordinator.groups.consumer_protocol import write_assignment
from tests.integration.kafka.consumer_member import ConsumerMember, describe
from tests.integration.kafka.member import Member, await_coordinator, fetch_commits
from tests.integration.kafka.script_admin import create

DIFFERENCES = {
    "a consumer's heartbeat to an unknown group": 25,
    "a consumer's commit to an unknown group": 25,
    "a consumer's heartbeat interval": 1000,
    "a consumer's commit of another's partition": 113,
    "DescribeGroups of a consumer group": [0, "Stable", 1],
    "ListGroups once the consumers have left": [["consumer", "Empty", "classic"]],
    "ConsumerGroupDescribe once they have left": [69, "", "", []],
    "a consumer's join of a live classic group": 14,
    "JoinGroup of a live consumer group": 23,
}

_GROUPS = ("c-wrong", "c-absent", "c-pair", "c-static", "c-pattern", "c-moved")


def run(wire, address):
    for topic, partitions in (("c-two", 2), ("c-one", 1), ("c-one-more", 1)):
        create(wire, topic, partitions)
    for group in _GROUPS:
        await_coordinator(wire, group)
    for part in (_wrong, _pair, _static, _pattern, _moved):
        yield from part(wire)


def _describe(wire, group):
    def counts(assignment):
        return sorted((topic.topic_name, len(topic.partitions)) for topic in assignment.topic_partitions)

    found = describe(wire, group)
    members = [
        (
            (m.member_id, m.instance_id, m.rack_id, m.client_id, m.client_host, m.member_type),
            (m.subscribed_topic_names, m.subscribed_topic_regex, counts(m.assignment), counts(m.target_assignment)),
        )
        for m in sorted(found.members, key=lambda member: member.member_id)
    ]
    return found.error_code, found.group_state, found.assignor_name, members


def _list(wire, group, **filters):
    groups = wire.call("ListGroups", 5, **filters).groups
    return [(g.protocol_type, g.group_state, g.group_type) for g in groups if g.group_id == group]


def _wrong(wire):
    member, absent = ConsumerMember(wire, "c-wrong", "c-two", "m"), ConsumerMember(wire, "c-absent", "c-two", "m")
    for name, fields in {
        "without a group": {"group_id": ""},
        "without a member id": {"member_id": ""},
        "without a rebalance timeout": {"rebalance_timeout_ms": -1},
        "without a subscription": {"subscribed_topic_names": None},
        "without a list of partitions": {"topic_partitions": None},
        "with partitions": {"topic_partitions": [{"topic_id": b"\1" * 16, "partitions": [0]}]},
        "with an empty instance id": {"instance_id": ""},
        "with an empty rack": {"rack_id": ""},
        "with an unknown assignor": {"server_assignor": "sticky"},
        "with epoch -3": {"member_epoch": -3},
        "with epoch -2 and no instance id": {"member_epoch": -2},
    }.items():
        yield f"a consumer's join {name}", member.join(**fields)
    for pattern in ("(", "a)", "[a", "*a", "a**", "a{2,1}", "a{1001}", "(?=a)a", r"(a)\1", "[z-a]", "a\\"):
        yield f"a consumer's join with the pattern {pattern}", member.join(subscribed_topic_regex=pattern)
    yield "a consumer's heartbeat to an unknown group", absent.beat(member_epoch=1)
    yield "a consumer's commit to an unknown group", absent.commit(1, epoch=1)
    yield "a consumer's OffsetFetch of an unknown group", absent.fetch(member_epoch=1)
    yield "ConsumerGroupDescribe of an unknown group", _describe(wire, "c-absent")
    yield "ConsumerGroupDescribe without a group", _describe(wire, "")
    yield "a consumer's join in version 0", (member.join(0, member_id=""), member.id not in ("", "m"))
    for name, topics in (("no topics", []), ("an unknown topic", ["c-absent"])):
        other = ConsumerMember(wire, "c-wrong", "", name)
        yield f"a consumer's join with {name}", (other.join(subscribed_topic_names=topics), other.count)


def _pair(wire):
    one, two = (ConsumerMember(wire, "c-pair", "c-two", name) for name in ("one", "two"))
    yield "a consumer's join", (one.join(rack_id="east"), one.id, one.epoch > 0)
    one.await_count(2)
    yield "a consumer's heartbeat without news", (one.beat(), one.reply.assignment)
    yield "a consumer's heartbeat with everything", (one.join(member_epoch=one.epoch), one.reply.assignment is None)
    yield "a consumer's join, repeated", (one.join(), one.count)
    yield "a consumer's heartbeat interval", one.reply.heartbeat_interval_ms
    yield "a consumer's heartbeat with a later epoch", one.beat(member_epoch=one.epoch + 100)
    yield "a consumer's heartbeat with an unknown id", [one.beat(member_id="x", member_epoch=e) for e in (1, -1)]
    yield "ConsumerGroupDescribe", _describe(wire, "c-pair")
    filters = [{}, {"types_filter": ["Consumer"]}, {"types_filter": ["classic"]}, {"states_filter": ["stable"]}]
    yield "ListGroups of a consumer group", [_list(wire, "c-pair", **fields) for fields in filters]
    found = wire.call("DescribeGroups", 5, groups=["c-pair"]).groups[0]
    yield "DescribeGroups of a consumer group", (found.error_code, found.group_state, len(found.members))
    yield "a consumer's commit", [one.commit(3), one.commit(4, 1), one.commit(5, topic="c-one")]
    yield "a consumer's commit with a later epoch", one.commit(1, epoch=one.epoch + 100)
    yield "a consumer's commit with an unknown id", two.commit(1, epoch=one.epoch)
    yield "a commit from outside a consumer group", Member(wire, "c-pair", "c-two").commit(1, version=9)
    yield "a consumer's OffsetFetch", [one.fetch(), one.fetch(member_id=None, member_epoch=-1)]
    yield "a consumer's OffsetFetch with a later epoch", one.fetch(member_epoch=one.epoch + 100)
    yield "a consumer's OffsetFetch with an unknown id", one.fetch(member_id="x")
    yield "DeleteGroups of consumers", wire.call("DeleteGroups", 2, groups_names=["c-pair"]).results[0].error_code

    first = one.epoch
    yield "a second consumer's join", (two.join(), two.count)
    one.await_count(1)
    yield "consumers before the acknowledgement", (one.beat(), two.beat(), two.count, _list(wire, "c-pair"))
    ((kept,),) = one.assigned.values()
    yield "a consumer's commit of what it is giving up", one.commit(6, 1 - kept)
    one.acknowledge()
    two.await_count(1)
    yield "ConsumerGroupDescribe of two", _describe(wire, "c-pair")
    yield "a consumer's commit with an earlier epoch", [one.commit(7, p, first) for p in (kept, 1 - kept)]
    yield "a consumer's commit of another's partition", one.commit(8, 1 - kept)
    yield "a consumer's leave", (two.beat(member_epoch=-1), two.epoch, two.beat(member_epoch=-1))
    yield "a consumer's join after its leave", (two.join(), two.beat(member_epoch=-1), one.beat(member_epoch=-1))
    yield "ListGroups once the consumers have left", _list(wire, "c-pair")
    yield "ConsumerGroupDescribe once they have left", _describe(wire, "c-pair")


def _static(wire):
    old, new = (ConsumerMember(wire, "c-static", "c-two", name, "box") for name in ("old", "new"))
    old.join(server_assignor="range")
    old.await_count(2)
    yield "a static consumer's twin", new.join()
    yield "a consumer's heartbeat with an unknown instance", old.beat(instance_id="other")
    epoch = old.epoch
    yield "a static consumer's leave", (old.beat(member_epoch=-2), old.epoch)
    yield "ConsumerGroupDescribe of one that is away", [m.member_epoch for m in describe(wire, "c-static").members]
    yield "a static consumer's return", (new.join(server_assignor="range"), new.count)
    yield "requests of the replaced consumer", [old.beat(member_epoch=epoch), old.commit(1, epoch=epoch)]
    yield "ConsumerGroupDescribe of a static consumer", _describe(wire, "c-static")
    yield "a static consumer's leave for good", (new.beat(member_epoch=-1), old.join())


def _pattern(wire):
    member = ConsumerMember(wire, "c-pattern", "", "m")
    member.join(subscribed_topic_names=None, subscribed_topic_regex=r"(?i)C-[[:alpha:]]{3}")
    member.await_count(3)
    member.acknowledge()
    yield "ConsumerGroupDescribe of a pattern", _describe(wire, "c-pattern")
    member.beat(subscribed_topic_names=["c-one-more"], subscribed_topic_regex="")
    member.await_count(1)
    member.acknowledge()
    yield "ConsumerGroupDescribe once the pattern is dropped", _describe(wire, "c-pattern")


def _moved(wire):
    classic, member = Member(wire, "c-moved", "c-two"), ConsumerMember(wire, "c-moved", "c-two", "m")
    classic.join(version=3)
    classic.sync({classic.id: write_assignment({"c-two": [0, 1]})})
    classic.commit(9)
    yield "ConsumerGroupDescribe of a classic group", _describe(wire, "c-moved")
    yield "a consumer's join of a live classic group", member.join()
    classic.leave()
    yield "a consumer's join once the classic members have left", (member.join(), fetch_commits(wire, "c-moved"))
    yield "JoinGroup of a live consumer group", Member(wire, "c-moved", "c-two").join(version=3).error_code
