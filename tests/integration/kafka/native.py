"""What the gRPC API shows of the records and commits that Kafka clients made, and the other way round."""

from skidway.v1 import broker_pb2
from skidway.wire.batch import iter_batches
from tests.integration.broker.serving import Stubs
from tests.integration.kafka.clients import Row


def _optional(message, field):
    return getattr(message, field) if message.HasField(field) else None


def read(cluster, topic, partitions=1):
    with Stubs(cluster.nodes[1].address) as stubs:
        return [
            Row(
                partition,
                _optional(record, "key"),
                _optional(record, "value"),
                tuple((header.name, _optional(header, "value")) for header in record.headers),
                record.timestamp_ms,
            )
            for partition in range(partitions)
            for record in stubs.read_all(topic, partition)
        ]


def write(cluster, topic, rows):
    """Returns each row's partition."""
    records = [
        broker_pb2.NewRecord(
            partition=row.partition,
            key=row.key,
            value=row.value,
            headers=[broker_pb2.Header(name=name, value=value) for name, value in row.headers],
            timestamp_ms=row.timestamp_ms,
        )
        for row in rows
    ]
    with Stubs(cluster.nodes[1].address) as stubs:
        results = stubs.broker.Produce(broker_pb2.ProduceRequest(topic=topic, records=records), timeout=60).results
    assert not [result.error for result in results if result.HasField("error")]
    return [result.partition for result in results]


def commits(admin, group):
    partitions = admin.describe_group(group).partitions
    return {p.partition: p.committed_offset for p in partitions if p.committed_offset is not None}


def segments(broker, topic):
    return sorted(broker.data_dir.glob(f"logs/{topic}/*/*.log"))


def stored_batches(broker, topic):
    """The headers of all that the broker holds of the topic."""
    return [header for path in segments(broker, topic) for _, header in iter_batches(path.read_bytes())]
