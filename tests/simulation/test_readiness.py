"""A rollout stops the next broker once the last says that it is in sync, so none may say so while it is behind."""

from asyncio import sleep

import pytest

from skidway.coordinator.metadata.image import BrokerState
from tests.simulation.story import logged, new_partition, story


@pytest.mark.parametrize("sees_itself_fenced", [True, False])
@story
async def test_a_broker_that_was_fenced_is_not_in_sync_until_it_has_caught_up(cluster, sees_itself_fenced):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    await cluster.until(lambda: c.node.is_in_sync)
    membership, adopt = c.node.membership, c.node.membership.adopt
    if not sees_itself_fenced:  # It has no vote, so it is sent only the newest metadata.
        membership.adopt = lambda image: c.node_id in image.live_epochs and adopt(image)
    cluster.network.isolate(c.node_id)
    await t.in_sync(a, b)
    await t.write_many(3)
    cluster.network.heal()
    stall = t.stall(c)
    await cluster.until(lambda: c.node.is_ready and c.node.image.version == cluster.checker.image.version)
    await sleep(2)
    assert c.node.is_ready and c not in t.isr and not c.node.is_in_sync
    stall.release()
    await cluster.until(lambda: c.node.is_in_sync)
    assert c in t.isr


@story
async def test_a_follower_that_only_lags_stays_in_its_load_balancer(cluster):
    t = await new_partition(cluster)
    a, b, c = t.replicas
    await cluster.until(lambda: c.node.is_in_sync)
    stall = t.stall(c)
    await t.write()
    await t.in_sync(a, b)
    await sleep(1)
    assert c.node.is_in_sync
    stall.release()


@story
async def test_a_broker_that_recovers_before_it_was_relieved_is_in_sync_again(cluster):
    t = await new_partition(cluster)
    c = t.replicas[2]
    await sleep(2)
    controller = cluster.machines[1]
    controller.node.membership.voter._decide = lambda: None
    c.sicken_disk("errors")
    await cluster.until(lambda: c.node.membership.steps_aside)
    c.heal_disk()
    await cluster.until(lambda: not c.node.health.ailments)
    await sleep(2)
    assert c.node.membership.state is BrokerState.LIVE and c in t.isr and c.node.is_in_sync
    del controller.node.membership.voter._decide


@story(nodes=3, voters=3)
async def test_the_last_broker_of_a_cluster_that_is_stopping_does_not_call_itself_cut_off(cluster):
    last, *others = cluster.machines.values()
    for machine in others:
        machine.kill()
    last.process.loop.create_task(last.node.leave())
    await sleep(15)  # As a long flush would take.
    assert not logged(cluster, last, "cut_off")
    last.kill()
    for machine in cluster.machines.values():
        machine.start()
