"""Transactions from generated stubs, through any one broker."""

import time
import urllib.request
from contextlib import closing

import pytest

from skidway.v1 import broker_pb2, group_pb2
from skidway.v1 import transaction_pb2 as pb
from skidway.wire.batch import CONTROL, TRANSACTIONAL, assemble, iter_batches, read_header
from skidway.wire.errors import Code
from skidway.wire.markers import Marker, marker_batch
from skidway.wire.records import decode_records
from tests.integration.groups.stubs import Member, Subscriber, eventually, refused
from tests.integration.kafka.wire import batch
from tests.integration.transactions.stubs import UNCOMMITTED, Producer, offsets


def in_transaction(transaction, sequence, *values, attributes=TRANSACTIONAL):
    data = batch(*values, producer_id=transaction.producer_id, producer_epoch=transaction.epoch, base_sequence=sequence)
    return assemble(read_header(data)._replace(attributes=attributes), data[61:])


def stream(api, topic, *batches, **fields):
    """Each in a request of its own, without waiting. Returns the offset or the code of each."""
    requests = [
        broker_pb2.ProduceStreamRequest(request_id=n, batches=[{"topic": topic, "batch": data}], **fields)
        for n, data in enumerate(batches)
    ]
    replies = sorted(api.broker.ProduceStream(iter(requests), timeout=30), key=lambda reply: reply.request_id)
    return [Code(r.error.code) if r.HasField("error") else r.base_offset for each in replies for r in each.results]


@pytest.mark.parametrize("through", range(3))
def test_records_and_offsets_take_effect_together_or_not_at_all(brokers, name, through):
    api = brokers[through]
    producer = Producer(api, name)
    for value in (b"aborted", b"committed"):
        for partition in range(3):
            producer.write(name, value, partition=partition)
        assert [api.values(name, partition) for partition in range(3)] == [[]] * 3
        producer.abort() if value == b"aborted" else producer.commit(offsets(name, name, 7))
    assert [api.values(name, partition) for partition in range(3)] == [[b"committed"]] * 3
    assert [api.values(name, partition, **UNCOMMITTED) for partition in range(3)] == [[b"aborted", b"committed"]] * 3
    assert api.commits(name) == {0: 7}


def test_every_kind_of_read_stops_at_an_open_transaction_and_skips_an_aborted_one(brokers, api, name):
    producer, now_ms = Producer(api, name), time.time_ns() // 1_000_000
    producer.write(name, b"aborted", timestamp_ms=now_ms)
    producer.abort()
    api.produce(name, 0, [b"plain"], timestamp_ms=now_ms)
    producer.write(name, b"open")
    api.produce(name, 0, [b"behind"])
    for each in brokers:
        assert [
            (o.high_watermark, o.offset) for o in (each.offsets(name, 0), each.offsets(name, 0, **UNCOMMITTED))
        ] == [
            (3, 2),
            (5, 0),
        ]
        for fields, expected in [({}, [b"plain"]), (UNCOMMITTED, [b"aborted", b"plain", b"open", b"behind"])]:
            request = broker_pb2.FetchStreamRequest(positions=[{"topic": name}], **fields)
            batches = next(each.broker.FetchStream(iter([request]))).results[0].batches
            assert [record.value for record in decode_records(batches)] == expected
            assert not any(header.attributes & CONTROL for _, header in iter_batches(batches))

    def subscribed(group, **fields):
        subscriber = Subscriber(api, group, name, **fields)
        subscriber.expect("assigned")
        values = [record.value for record in subscriber.expect("delivery").records]
        subscriber.stop()
        return values

    assert subscribed(name) == [b"plain"]
    assert subscribed(f"{name}-all", **UNCOMMITTED) == [b"aborted", b"plain", b"open", b"behind"]
    producer.commit()
    assert subscribed(name) == [b"open", b"behind"]


def test_a_group_that_has_read_all_but_a_marker_has_no_lag(api, name):
    producer = Producer(api, name)
    producer.write(name, b"v")
    producer.commit(offsets(name, name, 1))
    assert [(p.high_watermark, p.lag) for p in api.describe(name).partitions] == [(2, 0), (0, 0), (0, 0)]


def test_a_repeated_write_is_stored_once_and_other_records_under_its_sequence_are_refused(api, name):
    producer = Producer(api, name)
    assert [producer.write(name, b"a", b"b", sequence=5) for _ in range(2)] == [[0, 1]] * 2
    for sequence in (5, 4):
        with refused("OUT_OF_ORDER_SEQUENCE"):
            producer.write(name, b"c", b"d", sequence=sequence)
    assert producer.write(name, b"e", sequence=900) == [2]
    producer.commit()
    assert producer.write(name, b"f", sequence=1) == [4]


def test_batches_wait_in_order_for_their_verification(brokers, name):
    producer = Producer(brokers[0], name)
    for number, api in enumerate(brokers):
        batches = [in_transaction(producer.transaction, sequence, b"%d" % sequence) for sequence in range(5)]
        assert stream(api, name, *batches, transactional_id=name) == list(range(6 * number, 6 * number + 5))
        producer.commit()


def test_a_batch_that_does_not_fit_its_request_is_refused(api, name):
    producer = Producer(api, name)
    mine, named = producer.transaction, {"transactional_id": name}
    plain = in_transaction(mine, 1, b"v", attributes=0)
    marker = marker_batch(mine.producer_id, mine.epoch, Marker(True, 1), time.time_ns() // 1_000_000)
    assert stream(api, name, in_transaction(mine, 0, b"v")) == [Code.INVALID_RECORD]
    assert stream(api, name, plain, marker, **named) == [Code.INVALID_RECORD] * 2
    assert stream(api, name, in_transaction(mine, 0, b"v"), acks="ACKS_LEADER", **named) == [Code.INVALID_ARGUMENT]
    assert stream(api, name, in_transaction(mine, 0, b"v"), transactional_id="absent") == [
        Code.UNKNOWN_TRANSACTIONAL_ID
    ]
    assert stream(api, name, in_transaction(mine, 3, b"v"), **named) == [Code.OUT_OF_ORDER_SEQUENCE]
    assert stream(api, name, in_transaction(mine, 0, b"v"), **named) == [0]
    assert stream(api, name, plain) == [Code.INVALID_TRANSACTION_STATE]
    producer.commit()
    assert api.values(name, **UNCOMMITTED) == [b"v"]


def test_a_request_that_makes_no_sense_is_refused_with_the_cause(api, name):
    for fields, code, says in [
        ({"transactional_id": ""}, "INVALID_ARGUMENT", "transactional id is empty"),
        ({"transactional_id": "x" * 256}, "INVALID_ARGUMENT", "256 bytes"),
        ({"transactional_id": name, "transaction_timeout_ms": 900_001}, "INVALID_TRANSACTION_TIMEOUT", "900,000"),
    ]:
        with refused(code, says):
            api.transactions.InitTransactions(pb.InitTransactionsRequest(**fields))
    with refused("UNKNOWN_TRANSACTIONAL_ID"):
        api.describe_id(name)
    producer = Producer(api, name)
    for fields in ({"sequence": 0}, {"sequence": 2**28}, {"producer_id": "p"}, {"acks": "ACKS_LEADER"}):
        with refused("INVALID_ARGUMENT", "a write in a transaction needs"):
            producer.write(name, b"v", **fields)
    with refused("INVALID_ARGUMENT", "epoch 70000"):
        producer.write(name, b"v", transaction={"transactional_id": name, "epoch": 70_000})
    with refused("INVALID_ARGUMENT", "isolation is 7"):
        api.values(name, isolation=7)
    with refused("INVALID_TRANSACTION_STATE", "nothing to commit"):
        producer.commit()
    with refused("LIMIT_EXCEEDED", "101 groups"):
        producer.commit(*(offsets(f"{name}-{n}", name, 1) for n in range(101)))
    producer.write(name, b"v")
    producer.commit()
    assert api.values(name) == [b"v"]


def test_a_successor_fences_and_a_repeated_start_does_not(brokers, api, name):
    first = Producer(api, name, request_id="first")
    assert Producer(brokers[1], name, request_id="first").transaction == first.transaction
    first.write(name, b"zombie")
    second = Producer(brokers[2], name, request_id="second")
    for call in (
        first.commit,
        first.abort,
        lambda: first.write(name, b"v"),
        lambda: Producer(api, name, request_id="first"),
    ):
        with refused("PRODUCER_FENCED"):
            call()
    second.write(name, b"successor")
    second.commit()
    assert api.values(name) == [b"successor"]


def test_offsets_of_a_member_that_has_lost_its_partition_abort_the_transaction(api, name):
    member, producer = Member(api, name, name), Producer(api, name)
    member.beat()
    commit = offsets(name, name, 5, member_id=member.id, member_epoch=member.reply.member_epoch)
    member.beat(leave=True)
    producer.write(name, b"v")
    with refused("TRANSACTION_ABORTED", "is not in group"):
        producer.commit(commit)
    producer.abort()
    stable = api.groups.ListCommits(group_pb2.ListCommitsRequest(group=name, require_stable=True))
    assert (api.values(name), list(stable.offsets), api.offsets(name).high_watermark) == ([], [], 2)


def test_an_operator_sees_an_open_transaction_and_aborts_it(cluster, brokers, api, name):
    def metric(series):
        pages = [urllib.request.urlopen(f"{node.console_url}/metrics") for node in cluster.nodes.values()]
        with closing(pages[0]), closing(pages[1]), closing(pages[2]):
            lines = [line.decode().split() for page in pages for line in page]
        return sum(float(line[1]) for line in lines if line[0] == f"skidway_{series}")

    producer, aborts = Producer(api, name), 'transactions_total{outcome="aborted_by_broker"}'
    before = metric("open_transactions"), metric(aborts)
    for partition in (2, 0):
        producer.write(name, b"v", partition=partition)
    for each in brokers:
        described = each.describe_id(name)
        assert (described.summary.state, [p.partition for p in described.participants]) == (
            pb.TRANSACTION_STATE_OPEN,
            [0, 2],
        )
        listed = each.transactions.ListTransactions(pb.ListTransactionsRequest(unfinished=True)).transactions
        assert producer.transaction in [summary.transaction for summary in listed]
        found = sorted(
            (t.participant.partition, t.first_offset, t.transactional_id, t.hanging) for t in each.open_in(name)
        )
        assert found == [(0, 0, name, False), (2, 0, name, False)]
    assert metric("open_transactions") == before[0] + 2 and metric("oldest_transaction_seconds") > 0

    request = pb.ForceAbortRequest(transaction=producer.transaction)
    assert [each.transactions.ForceAbort(request).aborted for each in brokers] == [True, False, False]
    with refused("TRANSACTION_ABORTED", "an operator"):
        producer.commit()
    assert (list(api.open_in(name)), metric(aborts)) == ([], before[1] + 1)
    assert any("abort transaction" in node.log() for node in cluster.nodes.values())


def test_a_transaction_that_outlasts_its_timeout_is_aborted(api, name):
    producer = Producer(api, name, transaction_timeout_ms=1000)
    producer.write(name, b"v")
    eventually(lambda: api.describe_id(name).summary.state == pb.TRANSACTION_STATE_ABORTED)
    with refused("TRANSACTION_ABORTED", "timeout of 1000 ms"):
        producer.commit()
    assert (api.values(name), api.offsets(name).high_watermark) == ([], 2)
