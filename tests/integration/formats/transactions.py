"""The transactions of the fixtures: one in every state that is stored."""

from contextlib import closing

from skidway.v1 import transaction_pb2 as pb
from tests.integration.kafka.transactor import V2, Transactor
from tests.integration.kafka.wire import Wire
from tests.integration.transactions.stubs import UNCOMMITTED, Producer, Stubs, offsets

_TOPIC = "transacted"


def fill(broker, admin, timestamp_ms):
    """None stays open, as its timeout would make the directory's age matter."""
    admin.create_topic(_TOPIC, config={"retention.ms": -1, "segment.bytes": 1024})
    with closing(Stubs(broker.address)) as api, Wire(broker.kafka_address) as wire:
        producer = Producer(api, "billing-1", request_id="first")
        for value in (b"aborted" * 100, b"aborted" * 100):
            producer.write(_TOPIC, value, timestamp_ms=timestamp_ms)
        producer.abort()
        producer.write(_TOPIC, b"committed", timestamp_ms=timestamp_ms)
        producer.commit(offsets("transacted", _TOPIC, 4))
        kafka = Transactor(wire, "billing-2", V2.get)
        assert [kafka.init(), kafka.commit_offset("transacted", _TOPIC, 9)] == [0, 0]
        request = pb.ForceAbortRequest(transaction=api.describe_id("billing-2").summary.transaction)
        assert api.transactions.ForceAbort(request).aborted
    return [producer.transaction.producer_id, producer.transaction.epoch]


def check(broker, producer_id, epoch):
    with closing(Stubs(broker.address)) as api:
        summary = api.describe_id("billing-1").summary
        assert (summary.transaction.producer_id, summary.transaction.epoch) == (producer_id, epoch)
        producer = Producer(api, "billing-1")
        assert producer.transaction.epoch > epoch
        producer.write(_TOPIC, b"next")
        producer.commit()
        assert (api.values(_TOPIC), len(api.values(_TOPIC, **UNCOMMITTED))) == ([b"committed", b"next"], 4)
