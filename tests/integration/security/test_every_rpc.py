"""Walks every RPC of every proto file, so that a new one fails here until it has a row below."""

import functools
import importlib
import pkgutil

import grpc
import pytest
from google.protobuf import message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc

import skidway.internal.v1
import skidway.v1
from skidway.v1 import access_pb2 as access
from skidway.v1 import admin_pb2 as admin
from skidway.v1 import broker_pb2 as broker
from skidway.v1 import group_pb2 as group
from skidway.v1 import mirror_pb2 as mirror
from skidway.v1 import queue_pb2 as queue
from skidway.v1 import search_pb2 as search
from skidway.v1 import transaction_pb2 as transaction
from tests.integration.security.support import METHODS, basic, path_of, permission, produce

EVERY = [
    method
    for package in (skidway.v1, skidway.internal.v1)
    for module in pkgutil.iter_modules(package.__path__, package.__name__ + ".")
    if module.name.endswith("_pb2")
    for service in importlib.import_module(module.name).DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
MEMBERS_ONLY = ["/skidway.v1.ReplicationService/Replicate", "/skidway.internal.v1.PeerService/Link"]
MEMBERS_ONLY += [path_of(method) for method in EVERY if method.containing_service.name == "TransactionPeerService"]

READ, WRITE, MEMBER, OWNER = "read topic walk", "write topic walk", "read group walk", "admin group walk*"
CLUSTER = ["admin cluster"]
WORKER, QUEUE_OWNER = "read queue walk", "admin queue walk*"
TRANSACT, WALK = "write transactional_id walk", {"transactional_id": "walk"}
MIRROR = "mirror topic walk"
NEEDS = [
    (produce("walk", b"v"), [WRITE]),
    (broker.FetchRequest(topic="walk"), [READ]),
    (search.SearchRequest(topic="walk"), [READ]),
    (broker.ProduceStreamRequest(batches=[{"topic": "walk"}], leader_only=True), [WRITE]),
    (broker.FetchStreamRequest(positions=[{"topic": "walk"}], leader_only=True), [READ]),
    (broker.MetadataRequest(topics=["walk"]), [READ]),
    (broker.ListOffsetsRequest(queries=[{"topic": "walk"}], leader_only=True), [READ]),
    (broker.CreateProducerRequest(), [WRITE]),
    (group.HeartbeatRequest(group="walk", topics=["walk"], leader_only=True), [MEMBER, READ]),
    (group.CommitRequest(group="walk", offsets=[{"topic": "walk"}]), [MEMBER, READ]),
    (group.ListCommitsRequest(group="walk", topics=["walk"]), [MEMBER, READ]),
    (group.SubscribeRequest(subscription={"group": "walk", "topics": ["walk"]}), [MEMBER, READ]),
    (transaction.InitTransactionsRequest(**WALK), [TRANSACT]),
    (
        transaction.CommitTransactionRequest(
            transaction=WALK, commits=[{"group": "walk", "offsets": [{"topic": "walk"}]}]
        ),
        [TRANSACT, MEMBER, READ],
    ),
    (transaction.AbortTransactionRequest(transaction=WALK), [TRANSACT]),
    (transaction.DescribeTransactionRequest(**WALK), [TRANSACT]),
    (transaction.ListOpenTransactionsRequest(topic="walk"), [READ]),
    (transaction.ForceAbortRequest(transaction=WALK), ["admin transactional_id walk"]),
    (queue.TakeRequest(worker={"queue": "walk"}), [WORKER, READ]),
    (queue.SettleRequest(queue="walk"), [WORKER]),
    (queue.WorkRequest(worker={"queue": "walk"}), [WORKER, READ]),
    (
        queue.CreateQueueRequest(name="walk-new", settings={"topics": ["walk"], "dead_letters": "walk.dead"}),
        [QUEUE_OWNER, READ, "write topic walk.dead"],
    ),
    (queue.DescribeQueueRequest(name="walk"), [WORKER]),
    (queue.AlterQueueRequest(name="walk", add_topics=["walk"]), [QUEUE_OWNER, READ, "write topic walk.dead"]),
    (queue.RedriveQueueRequest(name="walk"), [QUEUE_OWNER]),
    (queue.DeleteQueueRequest(name="walk-absent"), [QUEUE_OWNER]),
    (queue.ExportQueueRequest(name="walk"), [WORKER, READ, "describe topic walk.dead"]),
    (mirror.MirrorTopicRequest(name="walk", source={"name": "far", "cluster_id": "c"}, partitions=1), [MIRROR]),
    (mirror.MirrorCommitsRequest(group="walk", commits=[{"topic": "walk"}]), [MIRROR]),
    (mirror.PromoteTopicRequest(name="walk"), [MIRROR]),
    (admin.CreateTopicRequest(name="walk"), ["admin topic walk*"]),
    (admin.AlterTopicRequest(name="walk-absent"), ["admin topic walk*"]),
    (admin.DeleteTopicRequest(name="walk-absent"), ["admin topic walk*"]),
    (admin.DeleteRecordsRequest(topic="walk", partitions=[{}]), ["admin topic walk*"]),
    (admin.DescribeTopicRequest(name="walk"), [WRITE]),
    (admin.DescribeClusterRequest(), ["read cluster"]),
    (admin.ForceElectionRequest(topic="walk"), CLUSTER),
    (admin.ForceElectionsRequest(topic="walk"), CLUSTER),
    (admin.RebalanceRequest(dry_run=True), CLUSTER),
    (admin.DrainRequest(node_id=99, dry_run=True), CLUSTER),
    (admin.MoveReplicasRequest(dry_run=True), CLUSTER),
    (admin.ListMovesRequest(), ["read cluster"]),
    (admin.CancelMovesRequest(), CLUSTER),
    (admin.DescribeGroupRequest(name="walk"), [MEMBER]),
    (admin.SeekGroupRequest(name="walk", topic="walk", offset=0, dry_run=True), [OWNER, READ]),
    (admin.DeleteGroupRequest(name="walk-absent"), [OWNER]),
    (access.CreateUserRequest(name="walker", certificate=True), CLUSTER),
    (access.AlterUserRequest(name="absent", certificate=True), CLUSTER),
    (access.DeleteUserRequest(name="absent"), CLUSTER),
    (access.ListUsersRequest(), CLUSTER),
    (access.ExportUsersRequest(), CLUSTER),
    (access.ImportUserRequest(user={"name": "imported"}), CLUSTER),
    (access.GrantRequest(user="absent", permissions=[permission(READ)]), CLUSTER),
    (access.RevokeRequest(user="absent", permissions=[permission(READ)]), CLUSTER),
]
LISTINGS = [
    admin.ListTopicsRequest(include_internal=True),
    admin.ListGroupsRequest(),
    transaction.ListTransactionsRequest(),
]
LISTINGS += [queue.ListQueuesRequest()]
ELSEWHERE = [
    f"{action} {kind} other*" for kind in ("topic", "group", "queue") for action in ("read", "admin")
]  # Everyone has these, and they must help nobody.
ALL_BUT = {
    READ: ["write topic walk", "admin topic walk*", "read cluster"],
    WRITE: [READ, "admin topic walk*", "read cluster"],
    "admin topic walk*": [READ, WRITE, "read cluster"],
    MIRROR: [READ, WRITE, OWNER, "admin topic walk*", "mirror topic other*", "read cluster"],
    MEMBER: [OWNER, READ, "read cluster"],
    OWNER: [MEMBER, READ, "read cluster"],
    WORKER: [QUEUE_OWNER, MEMBER, READ, "read cluster"],
    QUEUE_OWNER: [WORKER, OWNER, READ, "write topic walk.dead", "read cluster"],
    TRANSACT: ["admin transactional_id walk", "write transactional_id other*", WRITE, MEMBER, READ, "read cluster"],
    "admin transactional_id walk": [TRANSACT, "admin topic walk*", "read cluster"],
    "admin cluster": ["admin topic *", "admin group *", "read cluster"],
}
ONLY_DESCRIBE = (
    "Metadata",
    "ListOffsets",
    "ListCommits",
    "DescribeTopic",
    "DescribeGroup",
    "DescribeTransaction",
    "ListOpen",
)
ONLY_DESCRIBE += ("DescribeQueue", "ExportQueue")


@pytest.fixture(scope="module")
def holder(stubs):
    """The header of a user with these permissions."""
    stubs.topic("walk", b"v")
    stubs.call(stubs.admin, group.CommitRequest(group="walk", offsets=[{"topic": "walk"}]))
    stubs.call(stubs.admin, queue.CreateQueueRequest(name="walk", settings={"topics": ["walk"]}, if_missing=True))
    return functools.cache(lambda *permissions: basic(stubs.user(*ELSEWHERE, *permissions)))


def is_denied(stubs, header, request):
    try:
        return "ERROR_CODE_PERMISSION_DENIED" in str(stubs.call(header, request))
    except grpc.RpcError as error:
        assert error.code() not in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.INTERNAL)
        return error.code() is grpc.StatusCode.PERMISSION_DENIED


def empty(method):
    return message_factory.GetMessageClass(method.input_type)()


def test_every_rpc_is_for_members_or_has_a_row():
    rows = [path_of(METHODS[request.DESCRIPTOR.full_name]) for request in [*(row[0] for row in NEEDS), *LISTINGS]]
    assert sorted([*rows, *MEMBERS_ONLY]) == sorted(map(path_of, EVERY))


@pytest.mark.parametrize("method", EVERY, ids=path_of)
def test_no_rpc_answers_without_good_credentials(stubs, method):
    for header in (None, basic("admin"), basic("absent"), "Bearer member." + "0" * 64, "Bearer x", "Basic !", "Other"):
        assert stubs.status(header, empty(method), method=method) is grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("method", [method for method in EVERY if path_of(method) in MEMBERS_ONLY], ids=path_of)
def test_an_rpc_for_members_is_closed_even_to_the_administrator(stubs, method):
    assert stubs.status(stubs.admin, empty(method), method=method) is grpc.StatusCode.PERMISSION_DENIED


@pytest.mark.parametrize(("message", "needs"), NEEDS, ids=[row[0].DESCRIPTOR.name for row in NEEDS])
def test_an_rpc_takes_each_of_its_permissions_and_no_other(stubs, holder, message, needs):
    for missing in needs:
        assert is_denied(stubs, holder(*(need for need in needs if need != missing)), message)
    if needs[0] in ALL_BUT and not message.DESCRIPTOR.name.startswith(ONLY_DESCRIBE):
        assert is_denied(stubs, holder(*ALL_BUT[needs[0]]), message)
    assert not is_denied(stubs, holder(*needs), message)


def test_listings_show_only_what_the_caller_may_see(stubs, holder):
    def seen(header):
        topics, groups = (stubs.call(header, request) for request in LISTINGS[:2])
        return [t.name for t in topics.topics], {g.name: list(g.topics) for g in groups.groups}

    assert seen(holder()) == ([], {})
    assert seen(holder(READ)) == (["walk"], {})
    assert seen(holder(MEMBER)) == ([], {"walk": []})
    assert seen(holder(MEMBER, READ)) == (["walk"], {"walk": ["walk"]})
    assert seen(holder("read cluster"))[0] == seen(stubs.admin)[0] != ["walk"]
    for request in (admin.DescribeGroupRequest(name="walk"), group.ListCommitsRequest(group="walk")):
        assert 'topic: "walk"' in str(stubs.call(holder(MEMBER, READ), request))
        assert "topic" not in str(stubs.call(holder(MEMBER), request))


def test_a_transaction_needs_its_id_to_write_and_shows_only_what_the_caller_may_see(stubs, holder):
    named = stubs.call(stubs.admin, transaction.InitTransactionsRequest(**WALK)).transaction
    write = broker.ProduceRequest(topic="walk", records=[{"value": b"v"}], transaction=named, sequence=1)
    for request in (write, broker.ProduceStreamRequest(batches=[{"topic": "walk"}], **WALK)):
        assert is_denied(stubs, holder(WRITE), request) and is_denied(stubs, holder(TRANSACT), request)
    assert not is_denied(stubs, holder(WRITE, TRANSACT), write)

    def seen(*permissions):
        ids = stubs.call(holder(*permissions), transaction.ListTransactionsRequest()).transactions
        found = stubs.call(holder(*permissions), transaction.ListOpenTransactionsRequest()).transactions
        return [t.transaction.transactional_id for t in ids], [(t.participant.topic, t.transactional_id) for t in found]

    assert [seen(), seen(READ), seen(TRANSACT)] == [([], []), ([], [("walk", "")]), (["walk"], [])]
    assert seen(READ, TRANSACT) == (["walk"], [("walk", "walk")])
    assert not stubs.call(holder(TRANSACT), transaction.DescribeTransactionRequest(**WALK)).participants
    for participant, needed in [({"topic": "walk"}, "admin topic walk*"), ({"group": "walk"}, OWNER)]:
        hanging = transaction.ForceAbortRequest(hanging={"participant": participant})
        assert is_denied(stubs, holder(READ, MEMBER, TRANSACT), hanging) and not is_denied(
            stubs, holder(needed), hanging
        )
    stubs.call(holder(TRANSACT), transaction.AbortTransactionRequest(transaction=named))


def test_health_checks_need_no_credentials(stubs):
    reply = health_pb2_grpc.HealthStub(stubs.channels[1]).Check(health_pb2.HealthCheckRequest(), timeout=30)
    assert reply.status == reply.SERVING


def test_a_mirrors_ranges_need_the_permission_to_mirror_which_allows_no_other_write_or_read(stubs, holder):
    plain = {"batches": [{"topic": "walk"}], "leader_only": True}
    mirrored = broker.ProduceStreamRequest(**plain, mirror_ranges=[{}])
    assert is_denied(stubs, holder(*ALL_BUT[MIRROR]), mirrored)
    assert not is_denied(stubs, holder(MIRROR), mirrored)
    assert is_denied(stubs, holder(MIRROR), broker.ProduceStreamRequest(**plain))
    assert is_denied(stubs, holder(MIRROR), broker.FetchRequest(topic="walk"))
