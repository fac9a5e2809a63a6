"""The script's requests about the connection, metadata and records."""

import struct

from skidway.wire.batch import assemble, read_header
from skidway.wire.compression import Codec
from skidway.wire.records import decode_records
from tests.integration.kafka import script_admin
from tests.integration.kafka.wire import Wire, as_dict, batch, frame
from tests.waiting import wait_for

DIFFERENCES = {
    "Metadata that creates a topic": 0,
    "Produce in version 2": "answered",
    "a first batch not from 0 in a new partition": [45, -1],
}


def run(wire, address):
    for part in (_handshake, _produce, _idempotence, _read):
        with Wire(address) as fresh:
            yield from part(fresh, address)


def _outcome_of(address, data):
    with Wire(address) as wire:
        wire.socket.sendall(data)
        return "closed" if wire.is_closed() else "answered"


def _handshake(wire, address):
    yield "ApiVersions", wire.call("ApiVersions", 3, client_software_name="w", client_software_version="1").error_code
    wire.socket.sendall(struct.pack(">ihhihb", 11, 18, 99, 7, -1, 0))
    yield "ApiVersions too new", struct.unpack_from(">ihih", wire.read_frame())
    yield "unknown API key", _outcome_of(address, struct.pack(">ihhih", 10, 999, 0, 1, -1))
    yield "unknown version", _outcome_of(address, struct.pack(">ihhihb", 11, 3, 99, 1, -1, 0))
    yield "negative frame length", _outcome_of(address, struct.pack(">ihhih", -1, 3, 0, 1, -1))
    yield "false list length", _outcome_of(address, struct.pack(">ihhihi", 14, 3, 1, 1, -1, 2**31 - 1))
    cluster = wire.call("Metadata", 9, topics=[])
    yield "Metadata of no topics", (len(cluster.brokers), cluster.controller_id, cluster.topics)
    yield "Metadata of an unknown topic", wire.topic("absent").error_code
    yield "Metadata of a bad name", wire.topic("no spaces", create=True).error_code
    yield "Metadata that creates a topic", wire.topic("made", create=True).error_code
    script_admin.create(wire, "listed", 2)
    partitions = sorted(wire.topic("listed").partitions, key=lambda partition: partition.partition_index)
    yield "Metadata of a topic", [as_dict(partition) for partition in partitions]
    for name, version, topics in (("null", 9, None), ("empty in version 0", 0, [])):
        listed = wire.call("Metadata", version, topics=topics).topics
        yield f"Metadata of all topics, {name}", "listed" in [topic.name for topic in listed]


def _written(result):
    return result.error_code, result.base_offset


def _altered(data, **fields):
    return assemble(read_header(data)._replace(**fields), data[61:])


def _produce(wire, address):
    script_admin.create(wire, "p", settings={"max.message.bytes": "2000"})
    script_admin.create(wire, "compacted", settings={"cleanup.policy": "compact"})
    good = batch(b"a", b"b")
    yield "Produce", as_dict(wire.produce("p", good))
    yield "Produce with acks=1", _written(wire.produce("p", good, acks=1))
    wire.send_produce("p", good, acks=0)
    yield "Produce after acks=0", _written(wire.produce("p", good))
    for codec in Codec:
        yield f"Produce with {codec.name.lower()}", _written(wire.produce("p", batch(b"c" * 500, codec=codec)))
    wrong = {
        "a bad checksum": good[:-1] + b"\x01",
        "a cut batch": good[:-3],
        "less than a header": good[:30],
        "no bytes": b"",
        "two batches": good + good,
        "too large a batch": batch(b"x" * 3000),
        "a false count": _altered(good, count=3, last_offset_delta=2),
        "a count that its offsets deny": _altered(good, last_offset_delta=5),
        "no records": assemble(read_header(good)._replace(count=0, last_offset_delta=-1), b""),
        "a base offset": _altered(good, base_offset=5),
        "a control batch": _altered(good, attributes=0x20),
        "a timestamp in the future": batch(b"a", timestamp=2**42),
        "a producer id without a sequence": batch(b"a", producer_id=5, producer_epoch=0),
    }
    for name, records in wrong.items():
        yield f"Produce {name}", _written(wire.produce("p", records))
    yield "Produce with acks=2", _written(wire.produce("p", good, acks=2))
    yield "Produce zstd in version 6", _written(wire.produce("p", batch(b"a", codec=Codec.ZSTD), version=6))
    yield "Produce to an unknown topic", _written(wire.produce("absent", good))
    yield "Produce to an unknown partition", _written(wire.produce("p", good, partition=7))
    yield "Produce without a key to a compacted topic", _written(wire.produce("compacted", good))
    data = [{"name": "absent", "partition_data": [{"index": 0, "records": good}]}]
    yield "Produce with acks=0 that fails", _outcome_of(address, frame("Produce", 8, acks=0, topic_data=data))
    yield "Produce in version 2", _outcome_of(address, frame("Produce", 2, acks=1, topic_data=data))
    yield "the end after refused writes", wire.list_offset("p", -1).offset


def _idempotence(wire, address):
    def init():
        reply = wire.call("InitProducerId", 1, transactional_id=None, transaction_timeout_ms=1000)
        return reply if reply.error_code != 14 else None

    def send(sequence, epoch=1, topic="once"):
        records = batch(b"a", b"b", producer_id=first.producer_id, producer_epoch=epoch, base_sequence=sequence)
        return _written(wire.produce(topic, records))

    script_admin.create(wire, "once")
    script_admin.create(wire, "untouched")
    first, second = wait_for(init, "a producer id"), wait_for(init, "a producer id")
    yield "InitProducerId", (first.error_code, first.producer_epoch, first.producer_id != second.producer_id)
    yield "a producer's first batch", send(0)
    yield "its repeat", send(0)
    yield "its next batches", [send(sequence) for sequence in range(2, 12, 2)]
    yield "a repeat of the fifth last", send(2)
    yield "a repeat of the sixth last", send(0)
    yield "a gap in the sequence", send(14)
    yield "an older producer epoch", send(12, epoch=0)
    yield "a newer producer epoch, not from 0", send(12, epoch=2)
    yield "a newer producer epoch from 0", send(0, epoch=2)
    yield "a first batch not from 0 in a new partition", send(4, topic="untouched")


def _fetched(result):
    records = [(record.offset, record.value) for record in decode_records(result.records or b"")]
    return result.error_code, result.high_watermark, result.last_stable_offset, result.log_start_offset, records


def _found(result):
    return result.error_code, result.offset, result.timestamp, result.leader_epoch


def _read(wire, address):
    def end_of(epoch, topic="r", current=-1):
        asked = {"partition": 0, "leader_epoch": epoch, "current_leader_epoch": current}
        reply = wire.call("OffsetForLeaderEpoch", 3, topics=[{"topic": topic, "partitions": [asked]}])
        return as_dict(reply.topics[0].partitions[0])

    def delete(offset, topic="r"):
        asked = [{"name": topic, "partitions": [{"partition_index": 0, "offset": offset}]}]
        result = wire.call("DeleteRecords", 1, topics=asked, timeout_ms=10_000).topics[0].partitions[0]
        return result.error_code, result.low_watermark

    script_admin.create(wire, "r", settings={"retention.ms": "-1"})
    yield "Fetch from an empty topic", _fetched(wire.fetch("r", 0))
    for values, timestamp in (((b"a", b"b"), 1000), ((b"c", None), 3000), ((b"",), 2000)):
        wire.produce("r", batch(*values, timestamp=timestamp))
    yield "Fetch", _fetched(wire.fetch("r", 0))
    yield "Fetch, as bytes", wire.fetch("r", 0).records.hex()
    yield "Fetch from inside a batch", _fetched(wire.fetch("r", 3))
    yield "Fetch at the end", _fetched(wire.fetch("r", 5, min_bytes=1, max_wait_ms=50))
    yield "Fetch with no room in the partition", _fetched(wire.fetch("r", 0, room=1))
    yield "Fetch with no room in the reply", _fetched(wire.fetch("r", 0, max_bytes=1))
    yield "Fetch of committed transactions", _fetched(wire.fetch("r", 4, isolation_level=1))
    yield "Fetch beyond the end", _fetched(wire.fetch("r", 6))
    yield "Fetch from a negative offset", _fetched(wire.fetch("r", -1))
    yield "Fetch from an unknown topic", _fetched(wire.fetch("absent", 0))
    yield "Fetch from an unknown partition", _fetched(wire.fetch("r", 0, partition=3))
    yield "Fetch with a newer leader epoch", _fetched(wire.fetch("r", 0, epoch=4))
    yield "Fetch in an unknown session", wire.call("Fetch", 11, session_id=5, session_epoch=1).error_code
    topics = [{"topic": "r", "partitions": [{"partition": 0, "fetch_offset": 0, "partition_max_bytes": 1}]}]
    yield "Fetch that asks for a session", wire.call("Fetch", 11, session_epoch=0, topics=topics).session_id != 0

    for timestamp in (-1, -2, -3, 0, 1001, 1500, 3001, 3002):
        yield f"ListOffsets for {timestamp}", _found(wire.list_offset("r", timestamp))
    yield "ListOffsets of an unknown topic", _found(wire.list_offset("absent", -1))
    yield "ListOffsets with a newer leader epoch", _found(wire.list_offset("r", -1, epoch=4))
    twice = [{"name": "r", "partitions": [{"partition_index": 0, "timestamp": -1}] * 2}]
    yield "ListOffsets twice", [_found(p) for p in wire.call("ListOffsets", 5, topics=twice).topics[0].partitions]
    yield "OffsetForLeaderEpoch", end_of(0)
    yield "OffsetForLeaderEpoch of a future epoch", end_of(3)
    yield "OffsetForLeaderEpoch with a newer leader epoch", end_of(0, current=3)
    yield "OffsetForLeaderEpoch of an unknown topic", end_of(0, "absent")

    yield "DeleteRecords", delete(3)
    yield "DeleteRecords again, lower", delete(1)
    yield "Fetch of a deleted record", _fetched(wire.fetch("r", 2))
    yield "Fetch from a start inside a batch", _fetched(wire.fetch("r", 3))
    yield "ListOffsets after DeleteRecords", [_found(wire.list_offset("r", timestamp)) for timestamp in (-2, 0)]
    yield "DeleteRecords beyond the end", delete(6)
    yield "DeleteRecords before a negative offset", delete(-2)
    yield "DeleteRecords of an unknown topic", delete(0, "absent")
    yield "DeleteRecords of a compacted topic", delete(0, "compacted")
    yield "DeleteRecords of all", delete(-1)
