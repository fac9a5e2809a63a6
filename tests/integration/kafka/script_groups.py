"""The script's requests about groups and commits."""

from tests.integration.kafka.member import Member, await_coordinator, fetch_commits
from tests.integration.kafka.script_admin import create
from tests.integration.kafka.wire import Wire
from tests.waiting import wait_for

DIFFERENCES = {
    "OffsetCommit of -2": [0, -1],
    "DescribeGroups of one with only commits": [0, "Empty", "consumer", "", []],
    "JoinGroup with a session of 1000 ms": 79,
    "the generation after the group was empty": 1,
    "DescribeGroups once empty, without commits": [0, "Dead", "", "", []],
}


def run(wire, address):
    create(wire, "g", 2)
    create(wire, "other")
    for group in ("solo", "pair", "static", "absent", "brief", "below"):
        await_coordinator(wire, group)
    with Wire(address) as second:
        yield from _outside(wire)
        yield from _pair(wire, second)
        yield from _static(wire, second)
    yield "FindCoordinator of a transaction", wire.call("FindCoordinator", 2, key="t", key_type=1).error_code in (0, 15)


def _describe(wire, group):
    found = wire.call("DescribeGroups", 4, groups=[group]).groups[0]
    members = [(m.group_instance_id or "", m.client_id, m.client_host, m.member_assignment) for m in found.members]
    return found.error_code, found.group_state, found.protocol_type, found.protocol_data, sorted(members)


def _list(wire, *states):
    groups = wire.call("ListGroups", 4, states_filter=list(states)).groups
    return sorted((group.group_id, group.group_state) for group in groups if group.group_id in ("solo", "pair"))


def _delete(wire, group):
    return wire.call("DeleteGroups", 1, groups_names=[group]).results[0].error_code


def _delete_commit(wire, group, topic):
    reply = wire.call("OffsetDelete", 0, group_id=group, topics=[{"name": topic, "partitions": [{}]}])
    return reply.error_code, [p.error_code for topic in reply.topics for p in topic.partitions]


def _joined(reply):
    leads = reply.error_code == 0 and reply.leader == reply.member_id
    return reply.error_code, reply.generation_id, reply.protocol_name, leads, len(reply.members)


def _outside(wire):
    solo, absent = Member(wire, "solo", "g"), Member(wire, "absent", "g")
    found = wire.call("FindCoordinator", 2, key="solo")
    yield "FindCoordinator", (found.error_code, found.node_id)
    yield "OffsetFetch of an unknown group", [fetch_commits(wire, "absent", "g"), fetch_commits(wire, "absent")]
    yield "OffsetCommit from outside", solo.commit(5, metadata="note")
    yield "OffsetFetch", fetch_commits(wire, "solo", "g", (0, 1, 9))
    yield "OffsetCommit backwards, with null metadata", solo.commit(2, metadata=None)
    yield "OffsetCommit to an unknown topic", solo.commit(1, topic="absent")
    yield "OffsetCommit to an unknown partition", solo.commit(1, partition=2)
    yield "OffsetCommit with long metadata", solo.commit(1, metadata="x" * 4097)
    yield "OffsetCommit with a generation, to an empty group", solo.commit(1, generation=1, member_id="nobody")
    yield "OffsetCommit with a generation, to an unknown group", absent.commit(1, generation=1, member_id="nobody")
    yield "OffsetFetch of all", fetch_commits(wire, "solo")
    yield "OffsetCommit of -2", (Member(wire, "below", "g").commit(-2), fetch_commits(wire, "below", "g")[1][0][2])
    yield "DescribeGroups of one with only commits", _describe(wire, "solo")
    yield "DescribeGroups of an unknown group", _describe(wire, "absent")
    yield "Heartbeat to an unknown group", absent.heartbeat(member_id="nobody", generation_id=1)
    yield "SyncGroup to an unknown group", absent.sync(member_id="nobody", generation_id=1)
    yield "LeaveGroup of an unknown group", absent.leave(version=2)
    yield "JoinGroup with an unknown member id", absent.join(member_id="nobody").error_code
    yield "OffsetDelete of an unknown group", _delete_commit(wire, "absent", "g")
    yield "DeleteGroups of an unknown group", _delete(wire, "absent")
    yield "JoinGroup without a group", Member(wire, "", "g").join().error_code
    brief = Member(wire, "brief", "g")
    yield "JoinGroup without protocols", brief.join(protocols=()).error_code
    yield "JoinGroup without a protocol type", brief.join(protocol_type="").error_code
    for timeout in (100, 2_000_000, 1000):
        yield f"JoinGroup with a session of {timeout} ms", brief.join(session_timeout_ms=timeout).error_code


def _pair(wire, second):
    one, two = Member(wire, "pair", "g"), Member(second, "pair", "g")
    yield "JoinGroup without an id", _joined(one.join())
    yield "JoinGroup", _joined(one.join())
    yield "DescribeGroups before the sync", _describe(wire, "pair")
    yield "Heartbeat before the sync", one.heartbeat()
    yield "OffsetCommit before the sync", one.commit(1)
    yield "SyncGroup", one.sync({one.id: b"all"})
    yield "SyncGroup again", one.sync()
    yield "DescribeGroups", _describe(wire, "pair")
    yield "ListGroups", [_list(wire), _list(wire, "Stable"), _list(wire, "empty")]
    for name, fields in (("another generation", {"generation_id": 7}), ("an unknown id", {"member_id": "nobody"})):
        yield f"Heartbeat with {name}", one.heartbeat(**fields)
        yield f"SyncGroup with {name}", one.sync(**fields)
    yield "OffsetCommit", [one.commit(3), one.commit(4, topic="other")]
    yield "OffsetCommit with another generation", one.commit(1, generation=7)
    yield "OffsetCommit with an unknown id", one.commit(1, member_id="nobody")
    yield "OffsetCommit from outside a live group", two.commit(1)
    yield "DeleteGroups of a live group", _delete(wire, "pair")
    yield "OffsetDelete of a topic in use", _delete_commit(wire, "pair", "g")
    yield "OffsetDelete", _delete_commit(wire, "pair", "other")
    yield "OffsetDelete of an unknown topic", _delete_commit(wire, "pair", "absent")
    yield "JoinGroup with another protocol", two.join(protocols=("sticky",)).error_code
    yield "JoinGroup with another protocol type", two.join(protocol_type="connect").error_code

    joined = two.send_join(version=3, protocols=("sticky", "range"))
    wait_for(lambda: one.heartbeat() == 27, "the rebalance")
    yield "DescribeGroups in a rebalance", _describe(wire, "pair")
    yield "OffsetCommit in a rebalance", one.commit(6)
    yield "SyncGroup in a rebalance", one.sync()
    yield "JoinGroup of two", [_joined(one.join()), _joined(joined())]
    yield "JoinGroup again before the sync", _joined(two.join(protocols=("sticky", "range")))
    synced = two.send_sync()
    yield "SyncGroup of two", [one.sync({two.id: b"yours", "nobody": b"?"}), synced().assignment]
    yield "JoinGroup again, unchanged", (_joined(two.join(protocols=("sticky", "range"))), one.heartbeat())
    yield "LeaveGroup", (two.leave(), one.heartbeat())
    yield "LeaveGroup again", [two.leave(), two.leave(version=2)]
    yield "LeaveGroup of the last", one.leave(version=1)
    yield "DescribeGroups once empty", _describe(wire, "pair")
    yield "OffsetFetch once empty", fetch_commits(wire, "pair")
    yield "the generation after the group was empty", two.join(version=3, member_id="").generation_id
    two.leave()
    yield "DeleteGroups", (_delete(wire, "pair"), fetch_commits(wire, "pair"), _list(wire))


def _static(wire, second):
    old, new = Member(wire, "static", "g", "box"), Member(second, "static", "g", "box")
    yield "JoinGroup of a static member", _joined(old.join())
    old.sync({old.id: b"kept"})
    yield "JoinGroup of its replacement", _joined(new.join())
    yield "SyncGroup of the replacement", new.sync()
    yield "requests of the replaced", [old.heartbeat(), old.commit(1), old.sync(), old.join().error_code, old.leave()]
    yield "Heartbeat with an unknown instance", new.heartbeat(group_instance_id="other")
    yield "DescribeGroups of a static member", _describe(wire, "static")
    yield "LeaveGroup by instance id", Member(wire, "static", "g", "box").leave()
    yield "Heartbeat of the removed", new.heartbeat()
    yield "DescribeGroups once empty, without commits", _describe(wire, "static")
