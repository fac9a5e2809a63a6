"""A Kafka client that sends exactly what it is told to: any request, in any version, right or wrong."""

import itertools
import socket
import struct
import time

from kafka.protocol import admin, consumer, metadata, producer, sasl

from skidway.wire.batch import seal_batch
from skidway.wire.records import encode_record

PATIENCE = 30
MESSAGES = {
    name: getattr(module, name) for module in (admin, consumer, metadata, producer, sasl) for name in dir(module)
}


def batch(*values, key=None, timestamp=None, **header):
    """One record for each value, a millisecond apart. By default from now, so that retention leaves them alone."""
    timestamp = time.time_ns() // 1_000_000 if timestamp is None else timestamp
    body = b"".join(encode_record(index, index, key, value) for index, value in enumerate(values))
    return seal_batch(body, len(values), timestamp, timestamp + len(values) - 1, **header)


def frame(api, version, correlation_id=1, **fields):
    """Nested structures are dicts; what is left out takes the schema's default."""
    request = _build(MESSAGES[api + "Request"], fields)
    request.API_VERSION = version
    request.with_header(correlation_id, "wire")
    return request.encode(header=True, framed=True)


def _build(kind, fields):
    def convert(name, value):
        nested = isinstance(value, list) and value and isinstance(value[0], dict)
        return [_build(kind.fields[name].data_class, item) for item in value] if nested else value

    return kind(**{name: convert(name, value) for name, value in fields.items()})


class Wire:
    def __init__(self, address):
        host, port = address.rsplit(":", 1)
        self.socket = socket.create_connection((host, int(port)), timeout=PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._ids = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()

    def call(self, api, version, **fields):
        return self.send(api, version, **fields)()

    def send(self, api, version, **fields):
        """Returns a function that waits for the reply. Replies must be taken in order."""
        correlation_id = next(self._ids)
        self.socket.sendall(frame(api, version, correlation_id, **fields))

        def receive():
            data = self.read_frame()
            reply = MESSAGES[api + "Response"].decode(data, version=version, header=True)
            assert reply.header.correlation_id == correlation_id
            return reply

        return receive

    def read_frame(self):
        return self._read(struct.unpack(">i", self._read(4))[0])

    def is_closed(self):
        """Waits for the broker to close the connection or to send something."""
        try:
            return not self.socket.recv(1)
        except ConnectionResetError:
            return True

    def produce(self, topic, records, partition=0, version=8, **fields):
        return self.send_produce(topic, records, partition, version, **fields)()

    def send_produce(self, topic, records, partition=0, version=8, acks=-1, timeout_ms=30_000):
        data = [{"name": topic, "partition_data": [{"index": partition, "records": records}]}]
        receive = self.send("Produce", version, acks=acks, timeout_ms=timeout_ms, topic_data=data)
        return lambda: receive().responses[0].partition_responses[0]

    def fetch(self, topic, offset, partition=0, version=11, **fields):
        return self.send_fetch(topic, offset, partition, version, **fields)()

    def send_fetch(self, topic, offset, partition=0, version=11, room=2**20, epoch=-1, **fields):
        asked = {
            "partition": partition,
            "fetch_offset": offset,
            "partition_max_bytes": room,
            "current_leader_epoch": epoch,
        }
        receive = self.send("Fetch", version, topics=[{"topic": topic, "partitions": [asked]}], **fields)
        return lambda: receive().responses[0].partitions[0]

    def list_offset(self, topic, timestamp, partition=0, version=5, epoch=-1):
        asked = {"partition_index": partition, "timestamp": timestamp, "current_leader_epoch": epoch}
        reply = self.call("ListOffsets", version, replica_id=-1, topics=[{"name": topic, "partitions": [asked]}])
        return reply.topics[0].partitions[0]

    def create(self, name, partitions=1, replicas=-1, version=4, settings=None, validate_only=False, **fields):
        configs = [{"name": setting, "value": value} for setting, value in (settings or {}).items()]
        topic = {"name": name, "num_partitions": partitions, "replication_factor": replicas, "configs": configs}
        return self.call("CreateTopics", version, topics=[topic | fields], validate_only=validate_only).topics[0]

    def topic(self, name, version=9, create=False):
        return self.call("Metadata", version, topics=[{"name": name}], allow_auto_topic_creation=create).topics[0]

    def _read(self, size):
        data = bytearray()
        while len(data) < size:
            more = self.socket.recv(size - len(data))
            if not more:
                raise ConnectionResetError("the broker closed the connection")
            data += more
        return bytes(data)
