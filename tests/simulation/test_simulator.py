"""The simulator's own promises, on which every other test here relies."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

from skidway.internal.v1.peer_pb2 import LinkRequest
from tests.simulation.loop import Crashed, ProcessLoop, Scheduler, Violation
from tests.simulation.network import address_of
from tests.simulation.story import new_partition, story


def test_a_seed_replays_exactly_in_other_processes_with_other_hash_seeds():
    def digests(seeds: str, hash_seed: str) -> list[str]:
        command = [sys.executable, "-m", "tests.simulation", seeds, "--digest"]
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return [line.split()[-1] for line in done.stdout.splitlines() if " digest " in line]

    first = digests("2:5", "1")
    assert len(set(first)) == 3
    assert digests("3:5", "2") == first[1:]  # Nor does it matter what the process ran before.


def test_a_frozen_loop_runs_nothing_until_it_thaws():
    scheduler, events = Scheduler(), []
    loop = ProcessLoop(scheduler, "process")

    async def work():
        try:
            await asyncio.sleep(1)
        finally:
            events.append(loop.time())

    async def main():
        loop.create_task(work())
        await asyncio.sleep(0.5)
        loop.frozen = True
        await asyncio.sleep(3599.5)
        assert events == []
        loop.thaw()
        await asyncio.sleep(1)

    scheduler.run(main())
    assert events == [3600]


@pytest.mark.parametrize("in_task", [True, False])
def test_an_exception_that_nobody_sees_fails_the_run(in_task):
    scheduler = Scheduler()

    async def fail():
        raise KeyError("lost")

    async def main():
        loop = ProcessLoop(scheduler, "process")
        loop.create_task(fail()) if in_task else loop.call_soon({}.pop, "lost")
        await asyncio.sleep(1)

    with pytest.raises(Violation, match=r"process: KeyError\('lost'\)"):
        scheduler.run(main())


@story
async def test_a_process_killed_in_the_middle_of_a_write_reaches_neither_disk_nor_network_again(cluster):
    t = await new_partition(cluster)
    a = t.replicas[0]
    await t.write()
    process, reached = a.process, []

    def kill():
        a.kill()
        a.disk.before = lambda *operation: reached.append(operation)
        cluster.network.on_packet = lambda p: p.source == a.node_id and p.kind != "reset" and reached.append(p)

    a.at_disk_write(1, kill)
    assert isinstance(await t.send(t.batch(), a), ConnectionError)
    await asyncio.sleep(10)
    with pytest.raises(Crashed):
        process.disk.create("late")
    with pytest.raises(Crashed):
        process.port.send(address_of(1), LinkRequest())
    assert reached == []


@story
async def test_a_dead_process_refuses_connections_and_a_dead_machine_is_silent(cluster):
    t = await new_partition(cluster)
    a, b, _ = t.replicas
    a.kill()
    b.cut_power()
    assert isinstance(await t.latest(a), ConnectionError)
    assert isinstance(await t.latest(b), TimeoutError)
    sessions = cluster.machines[1].node.membership.peers.sessions
    assert (sessions.is_refusing(a.node_id), sessions.is_refusing(b.node_id)) == (True, False)
