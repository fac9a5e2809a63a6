"""Stories about what partitions do with transactions: verification, markers, cuts, reads and compaction."""

import asyncio
from functools import partial

import pytest

from skidway.coordinator.metadata.internal_topics import TRANSACTIONS_TOPIC
from skidway.coordinator.transactions import Participant
from skidway.internal.v1.transaction_peer_pb2 import VerifyResponse
from skidway.wire.errors import Code
from tests.simulation.story import code_of
from tests.simulation.transactions.producers import TransactionalProducer, V1Producer
from tests.simulation.transactions.stage import COMPACTED, names_in, transaction_story

each_protocol = pytest.mark.parametrize("model", [V1Producer, TransactionalProducer])


@each_protocol
@transaction_story
async def test_a_late_abort_marker_leaves_the_next_transaction_whole(stage, model):
    producer = await stage.producer(model=model)
    first = await stage.write(producer, stage.a)
    held = stage.hold_markers(stage.a)
    await producer.abort(first)
    late = held.packets.pop()  # The coordinator gives it up, and sends another.
    held.release()
    second = await stage.write(producer, stage.a, stage.b)
    stage.cluster.network.deliver(late)
    await asyncio.sleep(0.1)
    assert await producer.commit(second)


@each_protocol
@transaction_story
async def test_a_batch_that_was_verified_before_the_abort_is_refused_after_it(stage, model):
    producer = await stage.producer(model=model)
    attempt = await stage.write(producer, stage.b)
    if model is V1Producer:
        assert await producer.add(attempt, Participant(*stage.a.ledger.key))
    held = stage.cluster.network.hold("call reply", where=lambda body: isinstance(body, VerifyResponse))
    answer = stage.send(producer.batch(attempt, stage.a.ledger), stage.a.leader.node_id)
    await stage.cluster.until(lambda: held.packets)
    await producer.abort(attempt)
    held.release()
    assert await answer == 1 or code_of(await answer) is Code.TRANSACTION_BUSY  # If it was stored, it hangs.


@transaction_story
async def test_other_records_under_a_sequence_that_is_being_verified_are_not_acknowledged(stage):
    producer, leader = await stage.producer(unary=True), stage.a.leader.node_id
    attempt = producer.begin()
    first, second = (producer.batch(attempt, stage.a.ledger) for _ in range(2))
    held = stage.cluster.network.hold("call reply", where=lambda body: isinstance(body, VerifyResponse))
    answer = stage.send(first, leader)
    await stage.cluster.until(lambda: held.packets)
    reused = stage.send(partial(second.func, second.args[0], *first.args[1:]), leader)
    await asyncio.sleep(0.1)
    held.release()
    assert await answer == 0 and isinstance(await reused, Exception)
    await producer.abort(attempt)


@transaction_story
async def test_under_v1_a_partition_that_was_not_added_takes_no_batch(stage):
    producer = await stage.producer(model=V1Producer)
    attempt = await stage.write(producer, stage.b)
    answer = await stage.send(producer.batch(attempt, stage.a.ledger), stage.a.leader.node_id)
    await producer.abort(attempt)
    assert answer == 0 or code_of(answer) is Code.INVALID_TRANSACTION_STATE  # If it was stored, it hangs.


@transaction_story
async def test_under_v1_a_batch_cannot_overtake_one_whose_verification_failed(stage):
    other = await stage.producer("other")
    assert await other.commit(await stage.write(other, stage.a))
    producer = await stage.producer(model=V1Producer)
    attempt, leader = producer.begin(), stage.a.leader.node_id
    first, second = (producer.batch(attempt, stage.a.ledger) for _ in range(2))
    assert code_of(await stage.send(first, leader)) is Code.INVALID_TRANSACTION_STATE
    assert await producer.add(attempt, Participant(*stage.a.ledger.key))
    assert code_of(await stage.send(second, leader)) is Code.OUT_OF_ORDER_SEQUENCE
    assert await producer.write(attempt, stage.a.ledger, first, second)
    assert await producer.commit(attempt)


@pytest.mark.parametrize("as_kafka", [False, True])
@transaction_story
async def test_one_batch_is_read_from_every_offset_of_an_abort_and_a_commit_across_segments(stage, as_kafka):
    producer = await stage.producer()
    await producer.abort(await stage.write(producer, stage.a, stage.a, stage.a, size=900))
    attempt = await stage.write(producer, stage.a, stage.a, size=900)
    assert await producer.commit(attempt)
    assert len(stage.a.leader.segments(stage.a.ledger.key)) > 4
    found = [await stage.read(stage.a, offset, max_bytes=1, as_kafka=as_kafka) for offset in range(7)]
    assert found == [[], [], [], [], *([name] for name in names_in(stage.a, attempt)), []]


@pytest.mark.parametrize("elect", [False, True])
@transaction_story
async def test_a_replica_that_cuts_an_abort_marker_has_the_transaction_open_again(stage, elect):
    cluster, producer = stage.cluster, await stage.producer()
    a = await stage.topic("cut", on=(5, 4, 3), settings={"min.insync.replicas": "1"})
    old, new, third = a.replicas
    attempt = await stage.write(producer, a)
    stalls = [cluster.network.hold("fetch reply", old.node_id, each.node_id) for each in (new, third)]
    stage.send(producer.abort_step(attempt))
    await cluster.until(lambda: a.log(old).end_offset == 2)
    held = stage.hold_markers()
    old.kill()
    for stall in stalls:
        stall.drop()
    await a.led_by(new)
    old.start()
    await a.in_sync(old, new, third)
    assert a.log(old).end_offset == 1
    if elect:
        for machine in (new, third):
            await a.stop(machine)
        await a.led_by(old)
        assert (a.log(old).stable_offset, await stage.read(a)) == (0, [])
    held.drop()


@transaction_story
async def test_compaction_keeps_a_committed_value_that_an_aborted_one_follows(stage):
    keyed = await stage.topic("keyed", settings=COMPACTED | {"segment.ms": "500"})
    producer = await stage.producer()
    assert await producer.commit(await stage.write(producer, keyed, keys=[b"k"]))
    await producer.abort(await stage.write(producer, keyed, keys=[b"k"]))
    await stage.cluster.until(lambda: all(keyed.log(each).compacted_below == 4 for each in keyed.replicas))


@transaction_story
async def test_open_and_aborted_transactions_move_with_their_partition_and_their_coordinator(stage):
    moving, producer = await stage.topic("moving", on=(3, 4)), await stage.producer()
    await producer.abort(await stage.write(producer, moving))
    attempt = await stage.write(producer, moving)
    targets = {(moving.ledger.topic.name, 0): [5, 2], (TRANSACTIONS_TOPIC, 0): [5, 3, 4]}
    assert await stage.send(lambda node: node.admin.reassign(targets, None, node.env.now() + 2))
    await stage.cluster.until(lambda: (moving.state.replicas, stage.coordinator.state.replicas) == ((5, 2), (5, 3, 4)))
    assert await stage.read_all(moving) == []
    assert await producer.write(attempt, moving.ledger) and await producer.commit(attempt)
    assert await stage.read_all(moving) == names_in(moving, attempt)


@transaction_story
async def test_a_transaction_ends_although_one_of_its_topics_was_deleted(stage):
    doomed, producer = await stage.topic("doomed"), await stage.producer()
    attempt = await stage.write(producer, doomed, stage.a)
    await stage.send(lambda node: node.admin.delete_topic(doomed.ledger.topic.name, node.env.now() + 2))
    assert await producer.commit(attempt)
    following = await stage.write(producer, stage.a)
    assert await producer.commit(following)
    assert await stage.read(stage.a) == names_in(stage.a, attempt, following)
