"""No request of any front end reaches the node without a permission check.

Each request is made twice, of a broker that reports what is reached: by a user who may do nothing, who must reach
nothing, and by one who may do it, to show that the request would have got through. The requests come from each front
end's own table, so a new one fails here until it has an example.
"""

import contextlib
import json
import re
import ssl
import time
import urllib.parse
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import grpc
import pytest

from skidway.broker.console.server import ConsoleServer
from skidway.broker.direct_api.streams import METHODS as DIRECT_METHODS
from skidway.broker.security.keyring import _member_tokens
from skidway.broker.testing import Cluster
from skidway.internal.v1.peer_pb2 import LinkRequest
from skidway.v1 import group_pb2, queue_pb2, replication_pb2, transaction_pb2
from skidway.wire.errors import Fault
from tests.integration.console.test_http import get
from tests.integration.kafka.wire import batch
from tests.integration.security import test_every_rpc as rpcs
from tests.integration.security import test_kafka as kafka
from tests.integration.security.support import Stubs, basic
from tests.integration.security.test_direct import connect as connect_direct
from tests.integration.security.test_direct import port_of

WAITS = {"node.admin.joined"}
"""Reads nothing and changes nothing."""
LISTINGS = {
    "grpc Metadata": {"node.image"},
    "grpc ListTopics": {"node.image"},
    "grpc ListGroups": {"gateway.groups.list_groups"},
    "grpc ListQueues": {"gateway.queues.list_queues"},
    "grpc ListTransactions": {"gateway.transactions.list_ids"},
    "kafka ListTransactions": {"node.transactions.coordinator.views"},
    "kafka Metadata": {"node.image"},
    "kafka DescribeTopicPartitions": {"node.image"},
    "kafka DescribeCluster": {"node.image"},
    "kafka ListConfigResources": {"node.image"},
    "kafka ListGroups": {"node.groups.classic.outlines"},
    "http /api/ListTopics": {"node.image"},
    "http /api/topics": {"node.image"},
    "http /api/mirrors": {"node.image"},
    "http /api/ListQueues": {"gateway.queues.list_queues"},
    "http /api/ListTransactions": {"gateway.transactions.list_ids"},
    "http /api/ListGroups": {"gateway.groups.list_groups"},
}
"""Every user may make these, and the check comes afterwards: the reply must show nothing of `HIDDEN`."""
HIDDEN = "hidden"
NODES = {"Link": LinkRequest(sender=9, incarnation="i"), "Replicate": replication_pb2.ReplicateRequest()}
NODES |= {m.name: rpcs.empty(m) for m in rpcs.EVERY if m.containing_service.name == "TransactionPeerService"}
MESSAGES = NODES | {
    message.DESCRIPTOR.name.removesuffix("Request"): message
    for message in (*rpcs.LISTINGS, *(r[0] for r in rpcs.NEEDS))
}


def header_for(method_name, stubs, user):
    if method_name in NODES and user == "almighty":
        return f"Bearer {_member_tokens((stubs.files / 'cluster.secret').read_bytes())[0]}"
    return basic(user)


def by_direct(name, cluster, stubs, user):
    request = MESSAGES[name]
    with connect_direct(stubs) as wire:
        try:
            wire.greet(name, header_for(name, stubs, user))
            wire.send(request, *(b"" for _ in getattr(request, "batches", ())))
            return str(wire.receive().message)
        except (Fault, ConnectionError, ssl.SSLError) as refusal:
            return str(refusal)


def by_grpc(method, cluster, stubs, user):
    send, replies = stubs.open(header_for(method.name, stubs, user), MESSAGES[method.name], method=method)
    send(None)
    with contextlib.suppress(grpc.RpcError):
        return str(list(replies))
    return replies.details()


def by_kafka(api, cluster, stubs, user):
    fields = {} if api in kafka.LISTINGS else kafka.NEEDS[api][0]
    if api == "Produce":
        records = batch(b"v", timestamp=time.time_ns() // 1_000_000)
        fields = fields | {"topic_data": [{"name": kafka.T, "partition_data": [{"records": records}]}]}
    with kafka.connect(cluster, user=user) as connection:
        return str(connection.call(api, kafka.NEWEST[api], **fields))


def by_http(path, cluster, stubs, user):
    query = urllib.parse.urlencode({"request": json.dumps(HTTP_REQUESTS.get(path, {}))})
    tls = ssl.create_default_context(cafile=stubs.files / "ca.crt")
    return get(f"{cluster.nodes[1].console_url}{path}?{query}", tls, Authorization=basic(user))[1]


HTTP_REQUESTS = {"/api/ListOffsets": {"queries": [{"topic": "walk"}]}}
HTTP_REQUESTS |= {f"/api/{name}": {"topic": "walk"} for name in ("search", "ListOpenTransactions")}
CONSOLE = ConsoleServer(MagicMock())
REQUESTS = {
    **{f"grpc {method.name}": partial(by_grpc, method) for method in rpcs.EVERY},
    **{f"direct {name}": partial(by_direct, name) for name in DIRECT_METHODS},
    **{f"kafka {api}": partial(by_kafka, api) for api in kafka.NEWEST if api not in kafka.BEFORE_LOGIN},
    **{
        f"http {path}": partial(by_http, path)
        for path in ("/metrics", *(f"/api/{n}" for n in (*CONSOLE.calls, *CONSOLE.reports)))
    },
}


@pytest.fixture(scope="module")
def reach(tmp_path_factory):
    """Makes a request as a user. Returns what it reached, and the reply."""
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(Path(__file__).with_name("recorder")), prepend=":")
            cluster = stack.enter_context(
                Cluster(tmp_path_factory.mktemp("recorded"), brokers=1, secure=True, direct=True)
            )
        stubs = stack.enter_context(contextlib.closing(Stubs(cluster)))
        port_of(stubs)  # Now, since asking for it reaches the node.
        stubs.user(name="nobody")
        stubs.user("admin cluster", name="almighty")
        for name in ("walk", kafka.T, HIDDEN):
            stubs.topic(name, b"v")
            stubs.call(stubs.admin, group_pb2.CommitRequest(group=name, offsets=[{"topic": name}]))
            stubs.call(stubs.admin, queue_pb2.CreateQueueRequest(name=name, settings={"topics": [name]}))
            stubs.call(stubs.admin, transaction_pb2.InitTransactionsRequest(transactional_id=name))

        def reach(request, user):
            before = len(cluster.nodes[1].log())
            reply = REQUESTS[request](cluster, stubs, user)
            return set(re.findall(r"REACHED (\S+)", cluster.nodes[1].log()[before:])) - WAITS, reply

        yield reach


@pytest.mark.parametrize("request_name", REQUESTS)
def test_a_request_reaches_the_node_only_with_permission(reach, request_name):
    reached, reply = reach(request_name, "nobody")
    assert reached == LISTINGS.get(request_name, set())
    assert HIDDEN not in reply
    reached, reply = reach(request_name, "almighty")
    assert reached
    if request_name in LISTINGS and " List" in request_name.replace("/api/", ""):
        assert HIDDEN in reply
