"""What `test_every_rpc.py` does not show of queues: what a worker may do, what replies hide, and revoking."""

import grpc
import pytest

from skidway.v1 import queue_pb2 as pb
from tests.integration.security.support import basic

DENIED = grpc.StatusCode.PERMISSION_DENIED


def test_a_worker_may_ask_for_its_queue_but_not_make_one_and_loses_its_stream_with_its_permission(stubs, name):
    stubs.topic(name, b"v")
    worker = stubs.user(f"read queue {name}", f"read topic {name}")
    create = pb.CreateQueueRequest(name=name, settings={"topics": [name]}, if_missing=True)
    assert stubs.status(basic(worker), create) is DENIED
    owner = [f"admin queue {name}", f"read topic {name}", f"write topic {name}.dead"]
    assert stubs.status(basic(stubs.user(*owner)), create) is DENIED
    assert stubs.call(basic(stubs.user(*owner, f"create topic {name}.dead")), create).created
    assert stubs.call(basic(worker), create).settings.topics == [name]

    streams = [stubs.open(basic(worker), pb.WorkRequest(worker={"queue": name}), node)[1] for node in stubs.channels]
    assert all(next(replies).dispatcher for replies in streams)
    stubs.revoke(worker, f"read topic {name}")
    for replies in streams:
        with pytest.raises(grpc.RpcError) as caught:
            next(replies)
        assert caught.value.code() is DENIED


def test_a_worker_gets_and_sees_nothing_of_a_topic_that_it_may_not_read(stubs, name):
    secret = f"secret-{name}"
    stubs.topic(name, b"open")
    stubs.topic(secret, b"hidden")
    stubs.call(stubs.admin, pb.CreateQueueRequest(name=name, settings={"topics": [name, secret]}))
    header = basic(stubs.user(f"read queue {name}", f"read topic {name}"))
    for request in (pb.DescribeQueueRequest(name=name), pb.ListQueuesRequest()):
        assert secret in str(stubs.call(stubs.admin, request))
        assert secret not in (shown := str(stubs.call(header, request))) and name in shown

    def take(*only):
        worker = {"queue": name, "only": [{"topic": topic} for topic in only]}
        return pb.TakeRequest(worker=worker, max_records=10, max_wait_ms=10_000)

    assert (stubs.status(header, take()), stubs.status(header, take(secret))) == (DENIED, DENIED)
    assert [record.value for lease in stubs.call(header, take(name)).leases for record in lease.records] == [b"open"]
    verdicts = [{"topic": secret, "lease_id": 1, "offsets": [0], "outcome": pb.OUTCOME_ACKNOWLEDGE}]
    confined = take(name).worker
    for request in (
        pb.SettleRequest(queue=name, verdicts=verdicts),
        pb.SettleRequest(queue=name, worker_id="another", release_all=True),
        pb.TakeRequest(worker=confined, verdicts=verdicts),
        pb.WorkRequest(worker=confined, verdicts=verdicts),
    ):
        assert stubs.status(header, request) is DENIED
    send, replies = stubs.open(header, pb.WorkRequest(worker=confined))
    next(replies)
    send(pb.WorkRequest(sequence=1, verdicts=verdicts))
    with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
        next(replies)


def test_progress_in_the_dead_letter_topic_takes_read_on_that(stubs, name):
    stubs.topic(name)
    owner = [f"admin queue {name}", f"read topic {name}", f"write topic {name}.dead", f"create topic {name}.dead"]
    progress = {"partitions": [{"topic": f"{name}.dead", "redrive_end": 9}]}
    create = pb.CreateQueueRequest(name=name, settings={"topics": [name]}, progress=progress)
    assert stubs.status(basic(stubs.user(*owner)), create) is DENIED
    assert stubs.call(basic(stubs.user(*owner, f"read topic {name}.dead")), create).created


def test_the_stream_of_an_administrator_ends_when_it_is_one_no_longer(stubs, name):
    stubs.topic(name)
    stubs.call(stubs.admin, pb.CreateQueueRequest(name=name, settings={"topics": [name]}))
    user = stubs.user("admin cluster", f"read queue {name}")
    _, replies = stubs.open(basic(user), pb.WorkRequest(worker={"queue": name}))
    next(replies)
    stubs.revoke(user, "admin cluster")
    with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
        next(replies)
