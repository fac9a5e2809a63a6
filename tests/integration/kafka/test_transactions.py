"""Kafka's requests about transactions, in both protocols, with the codes that its clients tell apart."""

import copy

import pytest

from tests.integration.kafka.member import Member, await_coordinator
from tests.integration.kafka.transactor import V1, V2, Transactor
from tests.integration.kafka.wire import Wire
from tests.waiting import wait_for

UNKNOWN_PARTITION, ILLEGAL_GENERATION, UNKNOWN_MEMBER, OLD_EPOCH, BAD_STATE, UNKNOWN_ID = 3, 22, 25, 47, 48, 49
BAD_TIMEOUT, NOT_ATTEMPTED, UNSTABLE, FENCED, NOT_FOUND, ABORTABLE = 50, 55, 88, 90, 105, 120


@pytest.fixture
def wire(broker, name):
    with Wire(broker.kafka_address) as connected:
        assert connected.create(name).error_code == 0
        await_coordinator(connected, name)
        yield connected


def started(wire, name, versions, **options):
    producer = Transactor(wire, name, versions.get)
    assert producer.init(**options) == 0
    return producer


def commit_of(wire, name, require_stable):
    topics = [{"name": name, "partition_indexes": [0]}]
    (found,) = (
        wire.call("OffsetFetch", 7, group_id=name, topics=topics, require_stable=require_stable).topics[0].partitions
    )
    return found.error_code, found.committed_offset


def test_a_committed_fetch_stops_at_the_stable_offset_and_lists_what_was_aborted(wire, name):
    def fetched(isolation):
        found = wire.fetch(name, 0, isolation_level=isolation)
        topics = [{"name": name, "partitions": [{"timestamp": -1}]}]
        latest = wire.call("ListOffsets", 5, isolation_level=isolation, topics=topics).topics[0].partitions[0].offset
        aborted = [(each.producer_id, each.first_offset) for each in found.aborted_transactions]
        return found.high_watermark, found.last_stable_offset, latest, b"open" in found.records, aborted

    producer = started(wire, name, V2)
    assert [producer.write(name, b"aborted"), producer.end(False), producer.write(name, b"open")] == [0, 0, 0]
    assert fetched(1) == (3, 2, 2, False, [(producer.id, 0)])
    assert fetched(0) == (3, 2, 3, True, [])
    features = wire.call("ApiVersions", 3).finalized_features
    assert ("transaction.version", 2) in [(feature.name, feature.max_version_level) for feature in features]


def test_under_v1_only_what_was_added_takes_part_and_the_epoch_stays(wire, name):
    producer = started(wire, name, V1)
    assert [producer.write(name, b"v"), producer.commit_offset(name, name, 1), producer.end(True)] == [BAD_STATE] * 3
    assert producer.add(name, 0, 9) == [NOT_ATTEMPTED, UNKNOWN_PARTITION]
    assert producer.write(name, b"v") == BAD_STATE
    for offset in (1, 2):
        assert [*producer.add(name), producer.write(name, b"v"), producer.add_group(name)] == [0, 0, 0]
        assert producer.commit_offset(name, name, offset) == 0
        assert [commit_of(wire, name, stable) for stable in (True, False)] == [(UNSTABLE, -1), (0, offset - 1 or -1)]
        assert [producer.end(True), producer.end(True), producer.end(False)] == [0, 0, BAD_STATE]
        assert (commit_of(wire, name, True), producer.epoch) == ((0, offset), 0)


def test_under_v2_every_end_raises_the_epoch_and_the_one_before_is_only_a_repeat(wire, name):
    producer = started(wire, name, V2)
    assert [producer.end(True), producer.end(False), producer.epoch] == [BAD_STATE, 0, 1]
    assert [producer.write(name, b"v"), producer.commit_offset(name, name, 1)] == [0, 0]
    repeat, late = copy.copy(producer), copy.copy(producer)
    assert [producer.end(True), repeat.end(True), late.end(False)] == [0, 0, BAD_STATE]
    assert (producer.epoch, repeat.epoch, commit_of(wire, name, True)) == (2, 2, (0, 1))
    assert producer.write(name, b"v") == 0
    assert [late.end(True), late.write(name, b"late")] == [FENCED, OLD_EPOCH]


def test_an_end_from_a_connection_that_the_producer_has_left_is_not_carried_out(broker, wire, name):
    producer = started(wire, name, V1)
    late = copy.copy(producer)
    with Wire(broker.kafka_address) as producer.wire:
        assert [*producer.add(name), producer.write(name, b"v")] == [0, 0]
        with pytest.raises(ConnectionResetError):
            late.end(False)
        assert producer.end(True) == 0


@pytest.mark.parametrize(("versions", "code"), [(V1, FENCED), (V1 | {"EndTxn": 1}, OLD_EPOCH), (V2, ABORTABLE)])
def test_after_a_timeout_the_commit_fails_and_the_producer_can_go_on(wire, name, versions, code):
    def state():
        return wire.call("DescribeTransactions", 0, transactional_ids=[name]).transaction_states[0].transaction_state

    producer = started(wire, name, versions, timeout_ms=100)
    assert producer.add(name) == [0]
    wait_for(lambda: state() == "CompleteAbort", "the timeout")
    assert [producer.end(True), producer.end(False), producer.init()] == [code, 0, 0]
    assert [*producer.add(name), producer.write(name, b"v"), producer.end(True)] == [0, 0, 0]


def test_a_start_is_refused_for_a_bad_timeout_or_an_epoch_that_was_fenced(wire, name):
    first = Transactor(wire, name, V1.get)
    assert [first.init(900_001), *first.add(name), first.init()] == [BAD_TIMEOUT, UNKNOWN_ID, 0]
    repeat = copy.copy(first)
    assert [first.init(), repeat.init(), first.epoch, repeat.epoch] == [0, 0, 1, 1]
    started(wire, name, V1)
    assert [first.init(), *first.add(name), first.add_group(name)] == [FENCED] * 3
    assert [first.write(name, b"v"), first.commit_offset(name, name, 1)] == [OLD_EPOCH] * 2


def test_offsets_are_checked_against_the_member_if_one_is_named(wire, name):
    member = Member(wire, name, name)
    member.join(version=3)
    member.sync({member.id: b""})
    producer = started(wire, name, V2)
    for member_id, generation, code in [
        (member.id, member.generation + 1, ILLEGAL_GENERATION),
        ("stranger", member.generation, UNKNOWN_MEMBER),
        (member.id, member.generation, 0),
        ("", -1, 0),
    ]:
        assert (
            producer.commit_offset(name, name, 1, member_id=member_id, generation_id_or_member_epoch=generation) == code
        )


def test_transactions_and_producers_are_described_and_listed(wire, name):
    def listed(**filters):
        reply = wire.call("ListTransactions", 2, **{"transactional_id_pattern": f"{name}.*"} | filters)
        return sorted((t.transactional_id, t.transaction_state) for t in reply.transaction_states) or reply.error_code

    producer, idle = started(wire, name, V2), started(wire, f"{name}-idle", V2)
    assert [producer.write(name, b"v") for _ in range(2)] == [0, 0]
    found, absent = wire.call("DescribeTransactions", 0, transactional_ids=[name, "absent"]).transaction_states
    assert (found.transaction_state, found.producer_id, absent.error_code) == ("Ongoing", producer.id, NOT_FOUND)
    assert [(topic.topic, topic.partitions) for topic in found.topics] == [(name, [0])]
    assert listed() == [(name, "Ongoing"), (idle.name, "Empty")]
    assert listed(state_filters=["Empty"]) == listed(producer_id_filters=[idle.id]) == [(idle.name, "Empty")]
    assert (listed(duration_filter=10**7), listed(transactional_id_pattern="(")) == (0, 128)
    asked = [{"name": name, "partition_indexes": [0, 1]}]
    here, missing = wire.call("DescribeProducers", 0, topics=asked).topics[0].partitions
    assert [(p.producer_id, p.last_sequence, p.current_txn_start_offset) for p in here.active_producers] == [
        (producer.id, 1, 0)
    ]
    assert missing.error_code == UNKNOWN_PARTITION
