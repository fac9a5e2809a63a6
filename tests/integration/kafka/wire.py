"""A Kafka client that sends exactly what it is told to: any request, in any version, right or wrong."""

import dataclasses
import itertools
import socket
import struct
import time

from skidway.wire.batch import seal_batch
from skidway.wire.kafka.frames import Request, read_response, write_request
from skidway.wire.kafka.messages import APIS
from skidway.wire.kafka.schema import layouts
from skidway.wire.records import encode_record

PATIENCE = 30
BY_NAME = {api.name: api for api in APIS.values()}


def batch(*values, key=None, timestamp=None, keys=None, deltas=None, **header):
    """One record for each value, a millisecond apart. By default from now, so that retention leaves them alone."""
    timestamp = time.time_ns() // 1_000_000 if timestamp is None else timestamp
    keys, deltas = keys or [key] * len(values), deltas or range(len(values))
    body = b"".join(encode_record(index, deltas[index], keys[index], value) for index, value in enumerate(values))
    return seal_batch(body, len(values), timestamp, timestamp + max(deltas), **header)


def frame(api, version, correlation_id=1, **fields):
    """Nested structures are dicts; what is left out takes the schema's default."""
    body = build(api, **fields)
    return b"".join(write_request(Request(BY_NAME[api].key, version, correlation_id, "wire", body)))


def build(api, **fields):
    return _build(BY_NAME[api].request_type(), fields)


def error_codes(reply):
    """All of them, however deep, in what `as_dict` gives."""
    if isinstance(reply, list):
        return {code for item in reply for code in error_codes(item)}
    if isinstance(reply, dict):
        return {0, *(code for name, code in reply.items() if name.endswith("error_code"))} | error_codes(
            list(reply.values())
        )
    return set()


def as_dict(value):
    """A reply or a part of one, as JSON could hold it but for its bytes."""
    if dataclasses.is_dataclass(value):
        return {name: as_dict(getattr(value, name)) for name in layouts(type(value))}
    return [as_dict(item) for item in value] if isinstance(value, list) else value


def _build(kind, fields):
    def convert(name, value):
        if isinstance(value, list):
            return [convert(name, item) for item in value]
        return _build(layouts(kind)[name].kind, value) if isinstance(value, dict) else value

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
            key, kind = BY_NAME[api].key, BY_NAME[api].response_type()
            answered, reply = read_response(key, version, kind, memoryview(self.read_frame()), max_items=10**7)
            assert answered == correlation_id
            for topic in reply.responses if api == "Fetch" else ():
                for partition in topic.partitions:
                    partition.records = partition.records if partition.records is None else bytes(partition.records)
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
        data = [
            self.naming(topic, "name", version >= 13) | {"partition_data": [{"index": partition, "records": records}]}
        ]
        receive = self.send("Produce", version, acks=acks, timeout_ms=timeout_ms, topic_data=data)
        return lambda: receive().responses[0].partition_responses[0]

    def fetch(self, topic, offset, partition=0, version=11, **fields):
        return self.send_fetch(topic, offset, partition, version, **fields)()

    def send_fetch(self, topic, offset, partition=0, version=11, room=2**20, epoch=-1, last_epoch=-1, **fields):
        asked = {
            "last_fetched_epoch": last_epoch,
            "partition": partition,
            "fetch_offset": offset,
            "partition_max_bytes": room,
            "current_leader_epoch": epoch,
        }
        topics = [self.naming(topic, "topic", version >= 13) | {"partitions": [asked]}]
        receive = self.send("Fetch", version, topics=topics, **fields)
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

    def naming(self, topic, field, by_id):
        """The field that names a topic, which is given as its name or as its id."""
        if isinstance(topic, bytes):
            return {"topic_id": topic}
        return {"topic_id": self.topic(topic, 12).topic_id} if by_id else {field: topic}

    def _read(self, size):
        data = bytearray()
        while len(data) < size:
            more = self.socket.recv(size - len(data))
            if not more:
                raise ConnectionResetError("the broker closed the connection")
            data += more
        return bytes(data)
