"""A malformed message from a peer stops no node. `fuzz.py` runs for longer."""

import pytest

from skidway.broker.config import NodeConfig
from skidway.broker.node.lease import Lease
from skidway.broker.testing import Cluster
from skidway.client import Admin
from skidway.coordinator.controller.sessions import Sessions
from skidway.coordinator.metadata.image import Broker, Image
from skidway.coordinator.metadata.levels import LATEST_LEVEL
from skidway.internal.v1 import metadata_pb2, peer_pb2
from tests.integration.limits.fuzz import LINK, check_unharmed, deliver, fuzz
from tests.waiting import wait_for


@pytest.mark.slow
def test_random_messages_and_batches_harm_nothing(tmp_path):
    fuzz(tmp_path, seed=1, rounds=2)


def test_messages_that_would_stop_a_node_or_enter_the_metadata_are_dropped(tmp_path):
    with Cluster(tmp_path, brokers=2) as cluster, Admin(cluster.address) as admin:
        cluster_id = admin.describe_cluster().cluster_id
        no_such_state = metadata_pb2.Change(cluster_id=cluster_id, version=1000, brokers=[{"state": 9}])
        bodies = [
            {"snapshot": b"\xff"},
            {"snapshot": metadata_pb2.Change(version=1000).SerializeToString()},
            {"snapshot": no_such_state.SerializeToString()},
            {"status": {"sequence": 1, "version": 1, "address": ":"}},
            {"request": {"id": "a", "create_topic": {"name": "../escape", "partitions": 1}}},
            {"request": {"id": "b", "allocate_producer_ids": {"count": -1000}}},
            {"request": {"id": "c", "create_topic": {"name": "sound", "partitions": 1}}},
        ]
        for node, broker in cluster.nodes.items():
            envelope = {"cluster_id": cluster_id, "sender": 7, "incarnation": "test", "receiver": node}
            envelope["known_level"] = LATEST_LEVEL
            deliver(broker, LINK, [peer_pb2.LinkRequest(**envelope, **body).SerializeToString() for body in bodies])
        assert [topic.name for topic in wait_for(admin.list_topics, "the one sound request")] == ["sound"]
        assert [broker.node_id for broker in admin.describe_cluster().brokers] == [1, 2]
        check_unharmed(cluster, cluster.nodes)
        assert all(broker.log().count("dropping a malformed message") == 1 for broker in cluster.nodes.values())


@pytest.mark.parametrize("withdrawn", [True, False])
def test_a_metadata_version_that_never_arrives_stops_reads_only_while_a_voter_claims_it(withdrawn):
    sessions = Sessions(1, now=0)
    lease = Lease(NodeConfig(1, "a:1", {1: "a:1", 2: "b:1", 3: "c:1"}), sessions)
    image = Image(version=5, brokers={node: Broker(node, "", incarnation="process") for node in (2, 3)})
    for now in range(1, 11):
        for node, version in [(2, 5), (3, 5 if withdrawn and now > 1 else 2**62)]:
            sessions.admit(node, "process", now)
            sessions.record(node, peer_pb2.Status(sequence=now, version=version, echoes={1: now}), now)
        lease.renew(image, now)
        if now == 3:
            assert lease.expires_at < now
    assert (lease.expires_at > now) == withdrawn
