"""Permissions on forwarded calls and open streams, and logging in by certificate."""

import time

import grpc
import pytest

from skidway.broker.security.trial import make_credentials
from skidway.v1 import access_pb2, admin_pb2, broker_pb2, group_pb2, replication_pb2
from skidway.wire.errors import Code
from skidway.wire.proof import Signer
from tests.integration.kafka.wire import batch
from tests.integration.security.support import SECRET, basic, produce

Status = grpc.StatusCode


def writing(*topics):
    data = batch(b"v", timestamp=time.time_ns() // 1_000_000)
    return broker_pb2.ProduceStreamRequest(request_id=7, batches=[{"topic": t, "batch": data} for t in topics])


def codes(reply):
    return [result.error.code for result in reply.results]


def test_a_forwarded_call_is_judged_for_its_caller_part_by_part(stubs, name):
    closed, leader = f"{name}-closed", stubs.topic(name)
    stubs.topic(closed, b"hidden")
    header = basic(stubs.user(f"read topic {name}", f"write topic {name}"))
    for node in (leader, leader % 3 + 1, (leader + 1) % 3 + 1):
        written = stubs.call(header, writing(closed, name), node)
        assert (written.request_id, codes(written)) == (7, [Code.PERMISSION_DENIED, 0])
        read = stubs.call(header, broker_pb2.FetchStreamRequest(positions=[{"topic": closed}, {"topic": name}]), node)
        assert (codes(read), read.results[0].batches) == ([Code.PERMISSION_DENIED, 0], b"")
        assert stubs.status(header, broker_pb2.FetchRequest(topic=closed), node) is Status.PERMISSION_DENIED
    assert (stubs.values(name), stubs.values(closed)) == ([b"v"] * 3, [b"hidden"])


def test_a_topics_id_does_not_stand_in_for_its_name(stubs, name):
    stubs.topic(name)
    stubs.topic(f"{name}-closed", b"hidden")
    closed_id = stubs.call(stubs.admin, broker_pb2.MetadataRequest(topics=[f"{name}-closed"])).topics[0].topic_id
    header = basic(stubs.user(f"read topic {name}", f"read group {name}"))
    assert stubs.status(header, broker_pb2.FetchRequest(topic=name, topic_id=closed_id)) is Status.NOT_FOUND
    commit = group_pb2.CommitRequest(group=name, offsets=[{"topic": name, "topic_id": closed_id}])
    assert stubs.status(header, commit) is Status.NOT_FOUND


def test_creating_a_topic_on_first_use_takes_admin_on_its_name(stubs, name):
    both = (f"{action} topic {name}*" for action in ("read", "write"))
    header = basic(stubs.user(*both, f"read group {name}", f"admin topic {name}-own*"))
    subscribe = group_pb2.SubscribeRequest(subscription={"group": name, "topics": [name]})
    assert stubs.status(header, produce(name, b"v")) is Status.PERMISSION_DENIED
    assert stubs.status(header, subscribe) is Status.PERMISSION_DENIED
    assert stubs.status(header, produce(f"{name}-own1", b"v")) is Status.OK
    reply = stubs.call(header, broker_pb2.MetadataRequest(topics=[name, f"{name}-own2"], auto_create=True))
    assert [(t.name, t.error.code) for t in reply.topics] == [(name, Code.PERMISSION_DENIED), (f"{name}-own2", 0)]
    listed = stubs.call(header, admin_pb2.ListTopicsRequest()).topics
    assert [topic.name for topic in listed] == [f"{name}-own1", f"{name}-own2"]


def test_revoking_reaches_open_streams_and_waiting_fetches(stubs, name):
    node = stubs.topic(name) % 3 + 1
    user = stubs.user(f"read topic {name}", f"write topic {name}", f"read group {name}")
    write, written = stubs.open(basic(user), writing(name), node)
    assert codes(next(written)) == [0]
    stubs.revoke(user, f"write topic {name}")
    write(writing(name))
    assert codes(next(written)) == [Code.PERMISSION_DENIED]

    subscribe = group_pb2.SubscribeRequest(subscription={"group": name, "topics": [name]})
    _, subscribed = stubs.open(basic(user), subscribe, node)
    next(event for event in subscribed if event.HasField("delivery"))
    fetch, fetched = stubs.open(basic(user), broker_pb2.FetchStreamRequest(positions=[{"topic": name}]), node)
    assert next(fetched).results[0].batches
    fetch(broker_pb2.FetchStreamRequest(positions=[{"topic": name, "offset": 1}], min_bytes=1, max_wait_ms=20_000))
    _, polled = stubs.open(basic(user), broker_pb2.FetchRequest(topic=name, offset=1, max_wait_ms=20_000), node)
    stubs.revoke(user, f"read topic {name}")
    with pytest.raises(grpc.RpcError, match="lacks read on topic"):
        next(subscribed)
    stubs.call(stubs.admin, produce(name, b"too late"))
    assert [(result.error.code, result.batches) for result in next(fetched).results] == [(Code.PERMISSION_DENIED, b"")]
    with pytest.raises(grpc.RpcError, match="lacks read on topic"):
        next(polled)
    written.cancel()
    fetched.cancel()


@pytest.mark.parametrize(
    "change",
    [
        lambda user: access_pb2.DeleteUserRequest(name=user),
        lambda user: access_pb2.AlterUserRequest(name=user, secret=SECRET + " anew"),
    ],
    ids=["deleted", "new secret"],
)
def test_an_idle_stream_ends_with_its_login(stubs, name, change):
    stubs.topic(name)
    user = stubs.user(f"write topic {name}")
    assert stubs.status(basic(user, SECRET + " anew"), broker_pb2.MetadataRequest(), 2) is Status.UNAUTHENTICATED
    _, written = stubs.open(basic(user), writing(name), 2)
    next(written)
    stubs.call(stubs.admin, change(user), 3)
    with pytest.raises(grpc.RpcError) as caught:
        next(written)
    assert caught.value.code() is Status.UNAUTHENTICATED
    assert stubs.status(basic(user), broker_pb2.MetadataRequest(), 2) is Status.UNAUTHENTICATED
    anew = Status.OK if isinstance(change(user), access_pb2.AlterUserRequest) else Status.UNAUTHENTICATED
    assert stubs.status(basic(user, SECRET + " anew"), broker_pb2.MetadataRequest(), 2) is anew


def test_a_repeated_request_makes_one_user_through_any_broker(stubs, name):
    request = access_pb2.CreateUserRequest(name=name, secret=SECRET, request_id="once")
    assert [stubs.status(stubs.admin, request, node) for node in (1, 2)] == [Status.OK] * 2
    request.request_id = "twice"
    assert stubs.status(stubs.admin, request) is Status.ALREADY_EXISTS


def test_a_certificate_logs_in_only_its_user_and_only_at_the_host_it_was_shown_to(stubs, name):
    make_credentials(stubs.files, [], [name])
    signer = Signer(*((stubs.files / f"user-{name}.{kind}").read_bytes() for kind in ("crt", "key")))
    here, elsewhere = (f"Bearer {signer.sign(host, time.time())}" for host in ("127.0.0.1", "broker.example"))
    status = admin_pb2.DescribeClusterRequest()
    assert stubs.status(here, status) is Status.UNAUTHENTICATED
    stubs.user("admin cluster", name=name)
    assert stubs.status(here, status) is Status.UNAUTHENTICATED
    stubs.call(stubs.admin, access_pb2.AlterUserRequest(name=name, certificate=True))
    assert stubs.status(here, status) is Status.OK
    assert stubs.status(elsewhere, status) is Status.UNAUTHENTICATED
    assert stubs.status(here, replication_pb2.ReplicateRequest()) is Status.PERMISSION_DENIED
    stubs.call(stubs.admin, access_pb2.DeleteUserRequest(name=name))
    assert stubs.status(here, status) is Status.UNAUTHENTICATED
