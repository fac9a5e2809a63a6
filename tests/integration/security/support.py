"""A secured cluster as a client with only the generated stubs sees it."""

import base64
import queue
import uuid

import grpc
from google.protobuf import message_factory

from skidway.v1 import (
    access_pb2,
    admin_pb2,
    broker_pb2,
    group_pb2,
    mirror_pb2,
    queue_pb2,
    replication_pb2,
    search_pb2,
    transaction_pb2,
)

SECRET = "a secret of the tests"
PATIENCE = 30
METHODS = {
    method.input_type.full_name: method
    for module in (
        access_pb2,
        admin_pb2,
        broker_pb2,
        group_pb2,
        mirror_pb2,
        queue_pb2,
        replication_pb2,
        search_pb2,
        transaction_pb2,
    )
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


def basic(name, secret=SECRET):
    return "Basic " + base64.b64encode(f"{name}:{secret}".encode()).decode()


def path_of(method):
    return f"/{method.containing_service.full_name}/{method.name}"


def permission(text):
    """From "read topic orders" or "admin cluster"."""
    action, resource, pattern = (*text.split(), "")[:3]
    return access_pb2.Permission(
        action=f"ACTION_{action.upper()}", resource=f"RESOURCE_{resource.upper()}", pattern=pattern
    )


class Stubs:
    def __init__(self, cluster):
        self.files = cluster.credentials_dir
        self.admin_secret = (self.files / "admin.secret").read_text().strip()
        self.admin = basic("admin", self.admin_secret)
        trust = grpc.ssl_channel_credentials((self.files / "ca.crt").read_bytes())
        self.channels = {node: grpc.secure_channel(broker.address, trust) for node, broker in cluster.nodes.items()}

    def close(self):
        for channel in self.channels.values():
            channel.close()

    def open(self, header, first, node=1, method=None):
        """Any call as a stream. Returns a function that sends a further request (None ends them), and the replies."""
        method = method or METHODS[first.DESCRIPTOR.full_name]
        reply = message_factory.GetMessageClass(method.output_type)
        invoke = self.channels[node].stream_stream(path_of(method), type(first).SerializeToString, reply.FromString)
        requests = queue.SimpleQueue()
        requests.put(first)
        metadata = [("authorization", header)] if header else []
        replies = invoke(iter(requests.get, None), metadata=metadata, timeout=PATIENCE)
        if not method.client_streaming or not replies.add_callback(lambda: requests.put(None)):
            requests.put(None)
        return requests.put, replies

    def call(self, header, request, node=1, method=None):
        """The first reply."""
        _, replies = self.open(header, request, node, method)
        try:
            return next(replies)
        finally:
            replies.cancel()

    def status(self, header, request, node=1, method=None):
        try:
            self.call(header, request, node, method)
        except grpc.RpcError as error:
            return error.code()
        return grpc.StatusCode.OK

    def user(self, *permissions, name=None, certificate=False):
        name = name or f"u-{uuid.uuid4().hex[:8]}"
        self.call(self.admin, access_pb2.CreateUserRequest(name=name, secret=SECRET, certificate=certificate))
        if permissions:
            self.call(self.admin, access_pb2.GrantRequest(user=name, permissions=map(permission, permissions)))
        return name

    def revoke(self, name, text, node=1):
        self.call(self.admin, access_pb2.RevokeRequest(user=name, permissions=[permission(text)]), node)

    def topic(self, name, *values):
        """Creates it, and returns its leader."""
        self.call(self.admin, admin_pb2.CreateTopicRequest(name=name, if_missing=True))
        if values:
            self.call(self.admin, produce(name, *values))
        return self.call(self.admin, broker_pb2.MetadataRequest(topics=[name])).topics[0].partitions[0].leader

    def values(self, topic):
        return [record.value for record in self.call(self.admin, broker_pb2.FetchRequest(topic=topic)).records]


def produce(topic, *values):
    return broker_pb2.ProduceRequest(topic=topic, records=[broker_pb2.NewRecord(value=value) for value in values])
