"""Stories about deciding transactions, fencing their producers, and requests that come late."""

import asyncio
from functools import partial

from skidway.coordinator.transactions import OldConnection, limits
from skidway.internal.v1.transaction_peer_pb2 import StageOffsetsRequest
from skidway.v1 import group_pb2
from skidway.v1 import transaction_pb2 as pb
from skidway.wire.errors import Code
from tests.simulation.gateway.peer import gateway_of
from tests.simulation.story import CONTROLLER, code_of
from tests.simulation.transactions.producers import V1Producer
from tests.simulation.transactions.reading import GROUP
from tests.simulation.transactions.stage import names_in, transaction_story
from tests.simulation.transactions.workload import CopyingMember


@transaction_story
async def test_both_partitions_commit_when_the_coordinator_dies_between_their_markers(stage):
    producer = await stage.producer()
    attempt = await stage.write(producer, stage.a, stage.b)
    held = stage.hold_markers(stage.b)
    assert await producer.commit(attempt)
    assert (await stage.read(stage.a), await stage.read(stage.b)) == (names_in(stage.a, attempt), [])
    stage.coordinator.leader.kill()
    held.drop()
    assert await stage.read(stage.b, seconds=1.9) == names_in(stage.b, attempt)


@transaction_story
async def test_no_partition_hears_of_a_decision_that_dies_with_its_coordinator(stage):
    producer = await stage.producer(timeout_ms=3000)
    attempt = await stage.write(producer, stage.a, stage.b)
    coordinator, *followers = stage.coordinator.replicas
    holds = [stage.cluster.network.hold("fetch reply", coordinator.node_id, each.node_id) for each in followers]
    holds.append(stage.hold_markers(stage.b))
    answer = stage.send(producer.commit_step(attempt), coordinator.node_id)
    await asyncio.sleep(0.3)
    coordinator.kill()
    for hold in holds:
        hold.drop()
    assert isinstance(await answer, Exception)


@transaction_story
async def test_with_flush_messages_1_on_the_internal_topic_a_decision_survives_a_power_cut_of_all(stage):
    def alter(settings):
        name = stage.coordinator.ledger.topic.name
        return stage.send(lambda node: node.admin.alter_topic(name, settings, (), None, node.env.now() + 2))

    synced = {"flush.messages": "1"}
    assert code_of(await alter({"cleanup.policy": "delete"})) is Code.INVALID_TOPIC
    assert await alter(synced) is None
    a, b = await stage.topic("c", (3, 4, 5), synced), await stage.topic("d", (4, 5, 3), synced)
    producer = await stage.producer()
    attempt = await stage.write(producer, a, b)
    held = stage.hold_markers(b)
    assert await producer.commit(attempt)
    for machine in dict.fromkeys([*stage.coordinator.replicas, *a.replicas]):
        machine.cut_power(lose_everything_unsynced=True)
    held.drop()
    await stage.cluster.recover()
    assert await stage.read(b, seconds=1.9) == names_in(b, attempt)


@transaction_story
async def test_a_commit_that_times_out_is_in_doubt_and_its_repeat_succeeds(stage):
    producer = await stage.producer()
    attempt = await stage.write(producer, stage.a)
    coordinator, follower, _ = stage.coordinator.replicas
    stalled = stage.cluster.network.hold("fetch reply", coordinator.node_id, follower.node_id)
    answer = await stage.send(producer.commit_step(attempt), coordinator.node_id)
    stalled.release()
    assert await stage.read(stage.a, seconds=1.9) == names_in(stage.a, attempt)
    assert code_of(answer) is Code.TIMED_OUT
    assert await producer.commit(attempt)
    assert code_of(await stage.send(producer.abort_step(attempt))) is Code.INVALID_TRANSACTION_STATE


@transaction_story
async def test_nothing_commits_of_a_producer_that_paused_while_another_took_its_id(stage):
    paused = await stage.producer()
    paused.has_rival = True
    zombie = await stage.write(paused, stage.a)
    successor = await stage.producer()
    attempt = await stage.write(successor, stage.a)
    assert not await paused.write(zombie, stage.a.ledger) and not await paused.write(zombie, stage.b.ledger)
    assert code_of(await stage.send(paused.commit_step(zombie))) is Code.PRODUCER_FENCED
    assert await successor.commit(attempt)
    assert (await stage.read(stage.a), await stage.read(stage.b)) == (names_in(stage.a, attempt), [])


@transaction_story
async def test_after_a_timeout_the_second_half_cannot_commit_and_the_producer_goes_on(stage):
    producer = await stage.producer(timeout_ms=500)
    slow = await stage.write(producer, stage.a)
    await asyncio.sleep(1)
    assert code_of(await stage.send(producer.batch(slow, stage.b.ledger))) is Code.TRANSACTION_ABORTED
    assert await producer.commit(slow) is False
    attempt = await stage.write(producer, stage.a, stage.b)
    assert await producer.commit(attempt)
    assert await stage.read(stage.a) == names_in(stage.a, attempt)


def test_a_producer_outlives_its_epochs_and_its_last_commit_can_be_repeated(monkeypatch):
    @transaction_story
    async def told(stage):
        producer, attempts = await stage.producer(), []
        for _ in range(9):
            attempts.append(await stage.write(producer, stage.a))
            assert await producer.commit(attempts[-1])
            assert await stage.send(producer.commit_step(attempts[-1])) == producer.transaction
        assert len({attempt.transaction.producer_id for attempt in attempts}) == 3
        assert await stage.read_all(stage.a) == names_in(stage.a, *attempts)

    monkeypatch.setattr(limits, "LAST_EPOCH", 3)
    told()


@transaction_story
async def test_a_late_abort_cannot_end_the_next_transaction(stage):
    producer = await stage.producer(unary=True)
    first = await stage.write(producer, stage.a)
    await producer.abort(first)
    second = await stage.write(producer, stage.a)
    await stage.send(producer.abort_step(first))
    assert await producer.write(second, stage.b.ledger)
    assert await producer.commit(second)


@transaction_story
async def test_a_late_write_cannot_join_the_next_transaction(stage):
    producer = await stage.producer()
    first = await stage.write(producer, stage.a)
    late = producer.batch(first, stage.a.ledger)
    await producer.abort(first)
    second = await stage.write(producer, stage.a)
    assert code_of(await stage.send(late)) is Code.PRODUCER_FENCED
    assert await producer.commit(second)
    assert await stage.read(stage.a) == names_in(stage.a, second)


@transaction_story
async def test_under_v1_an_end_from_an_older_connection_is_refused(stage):
    producer = await stage.producer(model=V1Producer)
    first = await stage.write(producer, stage.a)
    late = partial(producer.end, first, False, next(stage.cluster.serials))
    await producer.abort(first)
    second = await stage.write(producer, stage.a)
    assert isinstance(await stage.send(late, stage.coordinator.leader.node_id), OldConnection)
    assert await producer.commit(second) and not second.excused
    assert await stage.read(stage.a) == names_in(stage.a, second)


@transaction_story
async def test_a_partition_waits_for_its_pending_offsets_before_it_goes_to_its_next_owner(stage):
    first, second = await stage.producer("first"), await stage.producer("second")
    leaving, coming = (CopyingMember(producer, stage.a.ledger.topic.name) for producer in (first, second))
    await leaving.beat()
    attempt = await stage.write(first, stage.b)
    held = stage.hold_markers(stage.group)
    assert await first.commit(attempt, leaving.take(attempt, 3))
    for _ in range(8):  # The first member's session ends.
        await coming.beat()
        await asyncio.sleep(0.5)
    held.release()
    while not coming.positions:
        await coming.beat()
    attempt = await stage.write(second, stage.b)
    assert await second.commit(attempt, coming.take(attempt, 3))


@transaction_story
async def test_a_commit_whose_offsets_reach_the_group_after_the_timeout_is_told_of_the_abort(stage):
    producer = await stage.producer(timeout_ms=500)
    member = CopyingMember(producer, stage.a.ledger.topic.name)
    await member.beat()
    attempt = await stage.write(producer, stage.b)
    held = stage.cluster.network.hold("call", where=lambda body: isinstance(body, StageOffsetsRequest))
    answer = stage.send(producer.commit_step(attempt, member.take(attempt, 3)), stage.coordinator.leader.node_id)
    await asyncio.sleep(1)
    held.release()
    await asyncio.sleep(0.1)
    assert answer.done() and code_of(answer.result()) is Code.TRANSACTION_ABORTED


@transaction_story
async def test_a_question_for_stable_commits_waits_for_the_outcome(stage):
    def commits(**fields):
        request = group_pb2.ListCommitsRequest(group=GROUP, **fields)
        return stage.send(lambda node: gateway_of(node).groups.list_commits(request, node.env.now() + 1))

    producer = await stage.producer()
    member = CopyingMember(producer, stage.a.ledger.topic.name)
    await member.beat()
    attempt = await stage.write(producer, stage.b)
    held = stage.hold_markers(stage.group)
    assert await producer.commit(attempt, member.take(attempt, 3))
    assert not (await commits()).offsets
    assert not (await commits(require_stable=True, topics=[stage.b.ledger.topic.name])).offsets
    assert code_of(await commits(require_stable=True)) is Code.UNSTABLE_OFFSETS
    waiting = commits(require_stable=True)
    await asyncio.sleep(0.3)
    held.release()
    assert [commit.offset for commit in (await waiting).offsets] == [3]


@transaction_story
async def test_a_replaced_leader_does_not_say_that_a_transaction_hangs_whose_marker_it_missed(stage):
    producer, (old, new, third) = await stage.producer(), stage.a.replicas
    attempt = await stage.write(producer, stage.a)
    stage.cluster.network.partition([old.node_id], [CONTROLLER, new.node_id, third.node_id])
    await stage.a.led_by(new)
    assert await producer.commit(attempt) and await producer.commit(await stage.write(producer, stage.b))
    request = pb.ListOpenTransactionsRequest(leader_only=True)
    reply = await stage.send(
        lambda node: gateway_of(node).transactions.list_open(request, node.env.now() + 2), old.node_id
    )
    assert [(each.first_offset, each.hanging) for each in reply.transactions] == [(0, False)]


@transaction_story
async def test_a_replaced_leader_does_not_abort_the_next_transaction_over_a_marker_that_it_missed(stage):
    producer, (old, new, third) = await stage.producer(), stage.a.replicas
    attempt = await stage.write(producer, stage.a)
    stage.cluster.network.partition([old.node_id], [CONTROLLER, new.node_id, third.node_id])
    await stage.a.led_by(new)
    assert await producer.commit(attempt)
    following = producer.begin()
    batch = producer.batch(following, stage.a.ledger)
    assert code_of(await stage.send(batch, old.node_id)).retriable
    assert await producer.write(following, stage.a.ledger, batch) and await producer.commit(following)


@transaction_story
async def test_an_operator_finds_and_aborts_what_hangs_after_the_coordinator_lost_its_log(stage):
    async def ask(method, request, node):
        return await getattr(gateway_of(node).transactions, method)(request, node.env.now() + 2)

    async def listed():
        reply = await stage.cluster.client.ask_anyone(partial(ask, "list_open", pb.ListOpenTransactionsRequest()))
        return [(each.first_offset, each.transactional_id, each.hanging) for each in reply.transactions]

    safe = await stage.topic("safe", on=(5,))
    attempt = await stage.write(await stage.producer(), safe)
    hanging = {"participant": {"topic": safe.ledger.topic.name}, "producer_id": attempt.transaction.producer_id}
    abort = partial(ask, "force_abort", pb.ForceAbortRequest(hanging=hanging))
    assert await listed() == [(0, "p", False)]
    assert code_of(await stage.send(abort)) is Code.INVALID_TRANSACTION_STATE
    for machine in stage.coordinator.replicas:
        machine.wipe()
    await stage.cluster.recover()
    await asyncio.sleep(1)
    assert await listed() == [(0, "", True)]
    assert [(await stage.send(abort)).aborted for _ in range(2)] == [True, False]
    assert (await listed(), await stage.read(safe), safe.log(safe.leader).stable_offset) == ([], [], 2)
