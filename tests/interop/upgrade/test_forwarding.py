"""Every request that one broker forwards to another passes between this version and the previous one, both ways."""

import itertools
import queue
from contextlib import ExitStack

import grpc
import pytest

from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.v1 import admin_pb2, admin_pb2_grpc, broker_pb2, broker_pb2_grpc, group_pb2, group_pb2_grpc
from skidway.wire.partitioner import partition_for_key
from tests.integration.groups.stubs import refused
from tests.integration.security.support import basic
from tests.interop.upgrade.release import NEW, MixedCluster, install
from tests.waiting import wait_for

pytestmark = pytest.mark.timeout(600)


class Api:
    """One broker, as the administrator."""

    def __init__(self, stack, cluster, node):
        address = cluster.nodes[node].address
        if files := cluster.credentials_dir:
            login = [("authorization", basic("admin", (files / "admin.secret").read_text().strip()))]
            credentials = grpc.composite_channel_credentials(
                grpc.ssl_channel_credentials((files / "ca.crt").read_bytes()),
                grpc.metadata_call_credentials(lambda _, answer: answer(login, None)),
            )
            channel = stack.enter_context(grpc.secure_channel(address, credentials))
        else:
            channel = stack.enter_context(grpc.insecure_channel(address))
        self.broker = broker_pb2_grpc.BrokerServiceStub(channel)
        self.groups = group_pb2_grpc.GroupServiceStub(channel)
        self.admin = admin_pb2_grpc.AdminServiceStub(channel)

    def leaders(self, topic):
        (found,) = self.broker.Metadata(broker_pb2.MetadataRequest(topics=[topic])).topics
        return [partition.leader for partition in found.partitions]


def read_and_acknowledge(api, group, topic):
    """The values of the first delivery."""
    requests = queue.SimpleQueue()
    requests.put(group_pb2.SubscribeRequest(subscription={"group": group, "topics": [topic]}))
    values = []
    for reply in api.groups.Subscribe(iter(requests.get, None), timeout=60):
        requests.put(group_pb2.SubscribeRequest(ack=reply.sequence))
        if reply.HasField("delivery"):
            values += [record.value for record in reply.delivery.records]
            requests.put(None)
    return values


def forward_everything(api, target):
    """To the broker `target`, which leads the partition and coordinates the group."""
    topic = f"led-by-{target}"
    api.admin.CreateTopic(admin_pb2.CreateTopicRequest(name=topic, partitions=3))
    partition, coordinators = api.leaders(topic).index(target), api.leaders(COMMITS_TOPIC)
    names = (f"g{number}" for number in itertools.count())
    group = next(name for name in names if coordinators[partition_for_key(name.encode(), len(coordinators))] == target)

    records = [broker_pb2.NewRecord(partition=partition, value=value) for value in (b"a", b"b")]
    written = api.broker.Produce(broker_pb2.ProduceRequest(topic=topic, records=records))
    assert [result.offset for result in written.results] == [0, 1]
    with refused("OFFSET_OUT_OF_RANGE"):
        api.broker.Fetch(broker_pb2.FetchRequest(topic=topic, partition=partition, offset=9))
    assert read_and_acknowledge(api, group, topic) == [b"a", b"b"]
    assert [o.offset for o in api.groups.ListCommits(group_pb2.ListCommitsRequest(group=group)).offsets] == [2]

    api.admin.SeekGroup(admin_pb2.SeekGroupRequest(name=group, topic=topic, partitions=[partition], offset=1))
    assert api.admin.DescribeGroup(admin_pb2.DescribeGroupRequest(name=group)).partitions[partition].lag == 1
    assert api.admin.DescribeTopic(admin_pb2.DescribeTopicRequest(name=topic)).offsets[partition].high_watermark == 2
    listed = api.admin.ListGroups(admin_pb2.ListGroupsRequest()).groups
    assert [(summary.name, summary.coordinator) for summary in listed] == [(group, target)]
    api.admin.DeleteGroup(admin_pb2.DeleteGroupRequest(name=group))
    with refused("UNKNOWN_GROUP"):
        api.admin.DescribeGroup(admin_pb2.DescribeGroupRequest(name=group))


@pytest.mark.parametrize("secure", [False, True])
def test_brokers_of_both_versions_forward_to_each_other(tmp_path, secure):
    install()
    with MixedCluster(tmp_path, auto_create_topics=False, secure=secure) as cluster, ExitStack() as stack:
        cluster.nodes[1].restart_as(NEW)
        new, old = Api(stack, cluster, 1), Api(stack, cluster, 2)

        def all_live():
            brokers = new.admin.DescribeCluster(admin_pb2.DescribeClusterRequest()).brokers
            return [broker.state for broker in brokers] == [broker_pb2.BROKER_STATE_LIVE] * 3

        wait_for(all_live, "every broker to be live")
        old.groups.ListCommits(group_pb2.ListCommitsRequest(group="makes-the-commits-topic"))
        forward_everything(new, target=2)
        forward_everything(old, target=1)
    assert not [node for node, broker in cluster.nodes.items() if "Traceback" in broker.log()]
