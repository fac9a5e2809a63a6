"""Clusters of two versions: when the feature level rises, and what becomes of a node that is too old for it."""

from asyncio import sleep

import pytest

from skidway.coordinator.controller import upgrades
from skidway.coordinator.controller.sessions import SESSION_TIMEOUT
from skidway.coordinator.metadata.levels import FIRST_LEVEL, LATEST_LEVEL
from skidway.wire.errors import Fault
from tests.simulation.cluster import Cluster
from tests.simulation.loop import Violation
from tests.simulation.planted import wrap
from tests.simulation.seeds import UPGRADE_EVERY, Run
from tests.simulation.story import logged, names, new_partition, story
from tests.simulation.upgrades import stored_level


async def restart(cluster, machine, level):
    machine.stop()
    await cluster.until(lambda: machine.process is None)
    machine.known_level = level
    machine.start()
    await cluster.until(lambda: machine.node and machine.node.is_ready)


def test_the_level_waits_for_a_broker_without_a_vote_even_while_it_is_down():
    cluster = Cluster(0, 4, 3)
    *voters, last = machines = list(cluster.machines.values())
    for machine in machines:
        machine.known_level = FIRST_LEVEL

    async def main():
        await cluster.start()
        t = await new_partition(cluster)
        before = await t.write()
        for machine in voters:
            await restart(cluster, machine, LATEST_LEVEL)
        with pytest.raises(Fault, match=r"a queue needs feature level 2.*broker 4 runs an earlier release"):
            voters[0].node.admin.require_level(2, "a queue")
        last.kill()
        await sleep(3 * SESSION_TIMEOUT)
        assert [stored_level(machine) for machine in machines] == [1] * 4

        await restart(cluster, last, LATEST_LEVEL)
        await cluster.until(lambda: [stored_level(machine) for machine in machines] == [2] * 4)
        voters[0].node.admin.require_level(2, "a queue")
        after = await t.write()
        assert await t.read(t.leader) == names(before, after)
        await cluster.recover()

    cluster.run(main())


@pytest.mark.parametrize("node", [3, 4], ids=["voter", "no vote"])
@story(nodes=4, voters=3)
async def test_a_node_that_is_too_old_is_told_why_and_gets_no_metadata(cluster, node):
    machine = cluster.machines[node]
    machine.wipe()
    machine.known_level, machine.expects_failure = FIRST_LEVEL, True
    cluster.network.cut([node], list(cluster.machines))  # So that the others cannot know what they are talking to.
    machine.start()
    process = machine.process
    await sleep(1)
    cluster.network.heal()
    await cluster.until(lambda: machine.process is None)
    assert "the cluster is at feature level 2, and this release knows only level 1" in str(machine.failure)
    assert process.node.image.version == 0
    assert not process.node.membership.peers.sessions.get(1)
    assert logged(cluster, cluster.machines[1], "a broker is too old for the cluster")
    machine.known_level = LATEST_LEVEL


def count_only_the_controller(patch):
    def awaited(original, image, sessions, *rest):
        return {node: why for node, why in original(image, sessions, *rest).items() if node == sessions._node_id}

    wrap(patch, upgrades, "awaited", awaited)


def never_raise_the_level(patch):
    patch.setattr(upgrades, "raise_level", lambda image, *_: image)


@pytest.mark.parametrize(
    ("plant", "rule"), [(count_only_the_controller, "early feature"), (never_raise_the_level, "no recovery")]
)
def test_some_seed_catches(monkeypatch, plant, rule):
    plant(monkeypatch)
    with pytest.raises(Violation) as caught:
        for seed in range(UPGRADE_EVERY - 1, 100, UPGRADE_EVERY):
            Run(seed).play()
    assert caught.value.rule == rule
