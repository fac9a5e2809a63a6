"""The audit log on real brokers, and the permissions in which the Kafka port once differed from gRPC."""

import json

import grpc

from skidway.coordinator.groups.consumer_protocol import subscribed_topics
from skidway.v1 import access_pb2, admin_pb2, group_pb2, transaction_pb2
from tests.integration.security.support import SECRET, basic, permission, produce
from tests.integration.security.test_kafka import GROUP, connect
from tests.waiting import wait_for


def lines(cluster, user, event="changed by a caller"):
    logged = [json.loads(line) for broker in cluster.nodes.values() for line in broker.log().splitlines()]
    return [line for line in logged if line["event"] == event and line["user"] == user]


def to_coordinator(cluster, user, group):
    with connect(cluster, 1, user) as connection:
        return connect(cluster, connection.call("FindCoordinator", 2, key=group).node_id, user)


def test_each_change_leaves_one_line_that_says_who_made_it(cluster, stubs, name):
    user, group = stubs.user("admin cluster"), f'{name}", "user": "forged'
    grant = {"user": name, "permissions": [permission(f"read topic {name}")]}
    for request in (
        admin_pb2.CreateTopicRequest(name=name, config={"retention.ms": "600000"}),
        admin_pb2.CreateTopicRequest(name=name, if_missing=True),
        admin_pb2.AlterTopicRequest(name=name, partitions=2),
        produce(f"{name}-new", b"v"),
        produce(f"{name}-new", b"v"),
        group_pb2.CommitRequest(group=group, offsets=[{"topic": name}]),
        group_pb2.CommitRequest(group=group, offsets=[{"topic": name}]),
        admin_pb2.SeekGroupRequest(name=group, topic=name, offset=0, dry_run=True),
        admin_pb2.SeekGroupRequest(name=group, topic=name, offset=0),
        admin_pb2.DeleteGroupRequest(name=group),
        access_pb2.CreateUserRequest(name=name, secret=SECRET),
        access_pb2.GrantRequest(**grant),
        access_pb2.RevokeRequest(**grant),
        access_pb2.AlterUserRequest(name=name, certificate=True),
        access_pb2.DeleteUserRequest(name=name),
        admin_pb2.CancelMovesRequest(),
    ):
        stubs.call(basic(user), request)
    assert stubs.status(basic(user), admin_pb2.CreateTopicRequest(name=name)) is grpc.StatusCode.ALREADY_EXISTS
    with connect(cluster, 1, user) as connection:
        assert connection.call("DeleteTopics", 3, topic_names=[name]).responses[0].error_code == 0

    found = lines(cluster, user)
    assert {(line["login"], line["client"], line["outcome"]) for line in found} == {("secret", "127.0.0.1", "done")}
    assert [
        (line["api"], line["operation"], line.get("group", line.get("topic", line.get("name")))) for line in found
    ] == [
        ("grpc", "create topic", name),
        ("grpc", "alter topic", name),
        ("grpc", "create topic", f"{name}-new"),
        *(("grpc", operation, group) for operation in ("commit from outside", "seek group", "delete group")),
        *(("grpc", operation, name) for operation in ("create user", "grant", "revoke", "alter user", "delete user")),
        ("grpc", "cancel moves", None),
        ("kafka", "delete topic", name),
    ]
    assert found[0]["settings"] == {"retention.ms": "600000"}
    assert found[4]["offsets"] == [f"{name}:0=0", f"{name}:1=0"]
    assert found[7]["permissions"] == [f"read on topic {name!r}"]


def test_a_commit_from_outside_is_logged_when_a_transaction_carries_it(cluster, stubs, name):
    user = stubs.user("admin cluster")
    stubs.call(basic(user), admin_pb2.CreateTopicRequest(name=name))
    first = stubs.call(basic(user), transaction_pb2.InitTransactionsRequest(transactional_id=name)).transaction
    commit = {"group": name, "offsets": [{"topic": name}]}
    following = stubs.call(basic(user), transaction_pb2.CommitTransactionRequest(transaction=first, commits=[commit]))
    with to_coordinator(cluster, user, f"{name}-kafka") as connection:
        reply = connection.call(
            "TxnOffsetCommit",
            5,
            transactional_id=name,
            group_id=f"{name}-kafka",
            producer_id=following.next.producer_id,
            producer_epoch=following.next.epoch,
            topics=[{"name": name, "partitions": [{"partition_index": 0, "committed_offset": 0}]}],
        )
        assert reply.topics[0].partitions[0].error_code == 0
    found = [line for line in lines(cluster, user) if line["operation"] == "commit from outside"]
    assert sorted((line["api"], line["group"], line["offsets"]) for line in found) == [
        ("grpc", name, [f"{name}:0=0"]),
        ("kafka", f"{name}-kafka", [f"{name}:0=0"]),
    ]


def test_a_refusal_says_who_was_refused_what_and_its_text_stays_text(cluster, stubs, name):
    user, topic = stubs.user(), name + '\n{"event": "forged"}\x1b[2J'

    def refusals():  # Other tests' refusals may have used up this second's lines.
        stubs.status(basic(user), admin_pb2.DeleteTopicRequest(name=topic))
        stubs.status(basic(user, "a wrong secret"), admin_pb2.ListTopicsRequest())
        found = {line["code"]: line for line in lines(cluster, user, "refused a caller")}
        return len(found) == 2 and found

    found = wait_for(refusals, "both refusals in the log")
    assert f"lacks admin on topic {topic!r}" in found["PERMISSION_DENIED"]["reason"]
    assert [(line["api"], line["client"]) for line in found.values()] == [("grpc", "127.0.0.1")] * 2
    assert "\x1b" not in cluster.nodes[1].log()


def test_refusals_on_the_kafka_port_are_counted_rather_than_all_logged(cluster, stubs, name):
    broker, attempts = cluster.nodes[1], 300
    before = len(broker.log())
    with connect(cluster, 1, stubs.user()) as connection:
        for number in range(attempts):
            assert connection.call("JoinGroup", 5, group_id=f"{name}-{number}").error_code == GROUP
    for summary in ("refused more callers", "refused more Kafka requests"):
        wait_for(lambda summary=summary: summary in broker.log()[before:], summary)
    assert sum(name in line for line in broker.log()[before:].splitlines()) < attempts


def test_a_commit_of_minus_one_deletes_a_commit_so_it_takes_admin_on_the_group(cluster, stubs, name):
    stubs.topic(name, b"v")
    reader = (f"read topic {name}", f"read group {name}")
    member, owner = stubs.user(*reader), stubs.user(*reader, f"admin group {name}")

    def commit(user, offset):
        topics = [{"name": name, "partitions": [{"partition_index": 0, "committed_offset": offset}]}]
        with to_coordinator(cluster, user, name) as connection:
            reply = connection.call("OffsetCommit", 7, group_id=name, generation_id_or_member_epoch=-1, topics=topics)
        kept = stubs.call(stubs.admin, group_pb2.ListCommitsRequest(group=name)).offsets
        return reply.topics[0].partitions[0].error_code, [commit.offset for commit in kept]

    assert [commit(member, 1), commit(member, -1), commit(owner, -1)] == [(0, [1]), (GROUP, [1]), (0, [])]
    assert [(line["operation"], line["partitions"]) for line in lines(cluster, owner)] == [
        ("delete commits", [f"{name}:0"])
    ]


def test_a_commit_is_logged_with_only_the_offsets_that_were_stored(cluster, stubs, name):
    stubs.topic(name)
    user = stubs.user("admin cluster")
    offsets = [{"topic": name, "partition": partition} for partition in (0, 9)]
    stubs.call(basic(user), group_pb2.CommitRequest(group=f"{name}-grpc", offsets=offsets))
    with to_coordinator(cluster, user, name) as connection:
        for commits in ({9: 0}, {9: -1}, {0: 0, 9: 0}):
            partitions = [{"partition_index": p, "committed_offset": offset} for p, offset in commits.items()]
            topics = [{"name": name, "partitions": partitions}]
            connection.call("OffsetCommit", 7, group_id=name, generation_id_or_member_epoch=-1, topics=topics)
    assert [line.get("offsets") for line in lines(cluster, user)] == [[f"{name}:0=0"]] * 2


def test_describe_groups_leaves_out_the_topics_that_the_caller_may_not_see(cluster, stubs, name):
    shown, hidden = f"{name}-shown", f"{name}-hidden"
    for topic in (shown, hidden):
        stubs.topic(topic)
    stubs.call(stubs.admin, group_pb2.HeartbeatRequest(group=name, member_id="m", topics=[hidden, shown]))

    def member_as_seen_with(*permissions):
        with to_coordinator(cluster, stubs.user(*permissions), name) as connection:
            (member,) = connection.call("DescribeGroups", 4, groups=[name]).groups[0].members
        return bytes(member.member_metadata), bytes(member.member_assignment)

    subscription, assignment = member_as_seen_with(f"read group {name}", f"write topic {shown}")
    assert subscribed_topics(subscription) == [shown]
    assert shown.encode() in assignment and hidden.encode() not in assignment
    assert all(hidden.encode() in part for part in member_as_seen_with("read cluster"))
