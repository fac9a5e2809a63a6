"""A queue across the loss of its dispatcher, of its followers and of its dead-letter topic."""

import asyncio

from skidway.coordinator.metadata.internal_topics import QUEUES_TOPIC
from skidway.coordinator.metadata.levels import FIRST_LEVEL
from skidway.coordinator.queues import Budgets
from skidway.v1 import queue_pb2 as pb
from skidway.wire.errors import Code
from tests.simulation.cluster import Cluster
from tests.simulation.gateway.peer import serve_work
from tests.simulation.network import CLIENTS
from tests.simulation.queues.clients import ask
from tests.simulation.queues.stage import Stage, new_queue, offsets
from tests.simulation.queues.workload import TOMORROW, create_queue
from tests.simulation.story import CONTROLLER, code_of, story
from tests.simulation.streams import Stream
from tests.simulation.transactions.stage import names_in, transaction_story


@story
async def test_a_task_that_spans_a_failover_is_acknowledged_and_is_not_handed_out_again(cluster):
    q = await new_queue(cluster, backoff_ms=0)
    await q.write(None)
    (lease,) = await q.take()
    await q.fail_over()
    assert await q.take(worker="another", wait=2) == []
    assert await q.settle(lease) == []
    await q.drain()


@story
async def test_a_verdict_is_not_confirmed_until_the_followers_have_it(cluster):
    q = await new_queue(cluster, lease_ms=2000, backoff_ms=0)
    await q.write(None)
    (lease,) = await q.take()
    stalls = [q.state.stall(follower) for follower in q.state.replicas[1:]]
    answer = await q.settle(lease, seconds=1)
    q.state.leader.kill()
    for stall in stalls:
        stall.drop()
    assert [again.attempt for again in await q.take(wait=10)] == [2]
    assert code_of(answer) is Code.TIMED_OUT


@story
async def test_a_lease_is_not_sent_until_the_followers_have_it(cluster):
    q = await new_queue(cluster)
    await q.write(None)
    await asyncio.sleep(0.1)
    stalls = [q.state.stall(follower) for follower in q.state.replicas[1:]]
    answer = await q.take(seconds=1)
    q.state.leader.kill()
    for stall in stalls:
        stall.drop()
    assert [lease.attempt for lease in await q.take(worker="another", wait=10)] == [1]
    assert code_of(answer) is Code.TIMED_OUT


@story
async def test_a_deposed_dispatcher_hands_out_nothing(cluster):
    q = await new_queue(cluster)
    await q.write(None)
    await asyncio.sleep(0.1)
    old = q.state.leader
    cluster.network.partition([old.node_id], [node for node in cluster.machines if node != old.node_id])
    request = pb.TakeRequest(worker={"queue": "q"}, max_wait_ms=1000)
    asked = cluster.client.call(old.node_id, ask("take", request, 10), 10)
    assert offsets(await q.take(wait=10)) == [0]
    assert code_of(await asked).retriable


@story
async def test_a_crash_between_two_batches_of_state_loses_no_record(cluster, monkeypatch):
    q = await new_queue(cluster, state_on=[4])
    monkeypatch.setattr("skidway.broker.node.runtime.state_log._BATCH_BYTES", 1)
    dispatcher = q.state.leader
    append = dispatcher.node.partitions.append

    def append_and_die_at_the_next(topic, *arguments, **options):
        write = append(topic, *arguments, **options)
        if topic == QUEUES_TOPIC:
            dispatcher.at_disk_write(1, dispatcher.kill)
        return write

    await asyncio.sleep(0.1)
    dispatcher.node.partitions.append = append_and_die_at_the_next
    await q.write(None, None)
    await cluster.until(lambda: dispatcher.process is None)
    await q.drain()


@story
async def test_a_key_waits_for_its_failing_record_also_after_a_failover(cluster):
    q = await new_queue(cluster, key_order=True)
    await q.write(b"a", b"a", b"b", b"b")
    (lease,) = await q.take()
    assert offsets([lease]) == [0, 2]
    await q.settle(lease, pb.OUTCOME_RETRY, [0], delay_ms=15_000)
    await q.settle(lease, only=[2])
    (second,) = await q.take()
    assert (offsets([second]), await q.settle(second)) == ([3], [])
    await q.fail_over()
    assert await q.take(wait=2) == []
    (again,) = await q.take(wait=15)
    assert (offsets([again]), again.attempt, await q.settle(again)) == ([0], 2, [])
    assert offsets(await q.take()) == [1]


@story
async def test_a_record_that_is_due_passes_those_that_are_not_also_after_a_failover(cluster):
    q = await new_queue(cluster)
    await q.write(*[None] * 20, delay=TOMORROW)
    await q.write(None)
    await q.drain()
    await q.fail_over()
    await q.write(None, delay=2)
    await q.drain()


@story
async def test_a_dead_letter_outlasts_the_outage_of_its_topic_and_of_its_dispatcher(cluster):
    q = await new_queue(cluster)
    await q.write(None, None)
    (lease,) = await q.take()
    letters = cluster.network.hold("call", where=lambda request: "q.dead" in str(getattr(request, "batches", "")))
    assert await q.settle(lease, pb.OUTCOME_REJECT, [0]) == await q.settle(lease, only=[1]) == []
    await asyncio.sleep(1)
    q.state.leader.kill()
    letters.drop()
    await q.drain()
    assert q.dead.held_by(q.dead.leader)[:1] == q.t.held_by(q.t.leader)[:1]


@story
async def test_a_hundred_workers_with_one_slot_share_one_partition(cluster):
    q = await new_queue(cluster, page_offsets=1024)
    await q.write(*[None] * 100)

    async def work(worker):
        (lease,) = await q.take(1, wait=5, worker=str(worker))
        await asyncio.sleep(10)
        assert await q.settle(lease) == []

    began = cluster.now
    await asyncio.gather(*map(work, range(100)))
    assert cluster.now - began < 10.5


@story
async def test_verdicts_that_wait_behind_a_slow_write_count_and_are_answered_with_their_requests(cluster):
    q = await new_queue(cluster, page_offsets=1024, lease_ms=2000)
    await q.write(*[None] * 300)
    (lease,) = await q.take(300)
    stream = Stream(cluster.network, cluster.scheduler.world, CLIENTS, CONTROLLER, serve_work)
    await stream.send(pb.WorkRequest(worker={"queue": "q"}))
    await stream.receive()
    stall = q.state.stall(q.state.replicas[1])
    for offset in range(300):
        verdicts = [q.checker.verdict(lease, [offset], pb.OUTCOME_ACKNOWLEDGE)] * 2
        await stream.send(pb.WorkRequest(sequence=offset + 1, verdicts=verdicts))
    await asyncio.sleep(3)
    stall.release()
    repeats = []
    while len(repeats) < 300:
        reply = await stream.receive()
        repeats += [offset for stale in reply.stale for offset in stale.finished]
        assert repeats == list(range(reply.confirmed_sequence))


@story
async def test_a_queue_goes_back_when_a_forced_election_cuts_its_log(cluster):
    q = await new_queue(cluster, state_on=[CONTROLLER])
    a, b, c = q.t.replicas
    await q.write(None)
    await q.t.stop(c)
    await q.t.in_sync(a, b)
    await q.write(None, None)
    (lease,) = await q.take()
    assert (offsets([lease]), await q.settle(lease)) == ([0, 1, 2], [])
    a.wipe(), b.wipe()
    for machine in (a, b, c):
        machine.start()
    await cluster.until(lambda: q.t.leader is not None or c.node.is_ready)
    await cluster.client.call(CONTROLLER, lambda node: node.admin.force_election("t", 0, node.env.now() + 2))
    await q.t.in_sync(a, b, c)
    await q.write(None, None, None)
    found = []
    while leases := await q.take(wait=3):
        found += offsets(leases)
    assert found == [1, 2, 3]


@transaction_story
async def test_a_queue_waits_for_an_open_transaction_and_passes_over_one_that_is_aborted(stage):
    cluster, producer = stage.cluster, await stage.producer()
    checker = await create_queue(cluster, Budgets(), [stage.a.ledger.topic.name])
    checker.transactions = stage.history
    q = Stage(cluster, stage.a, checker)
    aborted = await stage.write(producer, stage.a)
    assert await q.take() == []
    await producer.abort(aborted)
    assert await producer.commit(committed := await stage.write(producer, stage.a))
    (lease,) = await q.take()
    assert ([record.value for record in lease.records], await q.settle(lease)) == (names_in(stage.a, committed), [])
    await q.drain()


def test_a_queue_needs_the_second_feature_level():
    cluster = Cluster(0, 3, 3)
    cluster.machines[3].known_level = cluster.machines[1].known_level = FIRST_LEVEL

    async def main():
        await cluster.start()
        await cluster.create_topic("t", 1, 3, {})
        request = pb.CreateQueueRequest(name="q", settings={"topics": ["t"]})
        for operation in (ask("create", request), ask("take", pb.TakeRequest(worker={"queue": "q"}))):
            assert "a queue needs feature level 2" in (await cluster.client.call(2, operation)).message
        assert list(cluster.checker.image.topics) == ["t"]

    cluster.run(main())
