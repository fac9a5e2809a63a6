"""Rolling upgrades under a run's other faults, and the checks on the feature level.

An old node here is today's code that reports level 1. That tests the rules of the level; whether the real release gets
along with today's code is for `tests/interop/upgrade`.
"""

from __future__ import annotations

import asyncio
import random
from typing import TYPE_CHECKING

from skidway.broker.node.identity import IDENTITY_FILE
from skidway.coordinator.metadata.levels import FIRST_LEVEL, LATEST_LEVEL
from tests.simulation.loop import Violation

if TYPE_CHECKING:
    from tests.simulation.cluster import Cluster
    from tests.simulation.machine import Machine


def stored_formats(machine: Machine) -> dict[str, int]:
    """Of the files that are replaced whole, which open with their format."""
    files = machine.disk.files().items()
    heads = {path: data[:20].split() for path, data in files if data.startswith(b"skidway ")}
    return {path: int(head[1]) for path, head in heads.items() if len(head) > 2 and head[1].isdigit()}


def stored_level(machine: Machine) -> int | None:
    return stored_formats(machine).get(IDENTITY_FILE)


class RollingUpgrade:
    """Brokers are upgraded and turned back at random, except the last, after whose upgrade there is no way back."""

    def __init__(self, cluster: Cluster, rng: random.Random) -> None:
        self._cluster = cluster
        self._rng = rng
        self._last, *self._others = rng.sample(list(cluster.machines.values()), len(cluster.machines))
        self._last.known_level = FIRST_LEVEL
        for machine in self._others:
            machine.known_level = rng.choice((FIRST_LEVEL, LATEST_LEVEL))
        # New voters alone could found the cluster at the latest level before an old node had registered.
        voters = [machine for node, machine in cluster.machines.items() if node in cluster.voters]
        if all(machine.known_level == LATEST_LEVEL for machine in voters):
            voters[0].known_level = FIRST_LEVEL

    async def run(self, seconds: float) -> None:
        rng, until = self._rng, self._cluster.now + seconds
        completes = rng.random() < 0.7  # Any other run has to recover with two versions.
        while self._cluster.now < until:
            await asyncio.sleep(rng.random() * seconds / len(self._others) / 2)
            self._check_still_first_level()
            old = [machine for machine in self._others if machine.known_level == FIRST_LEVEL]
            if rng.random() < 0.2:
                await self._restart(rng.choice(self._others), FIRST_LEVEL)
            elif old:
                await self._restart(rng.choice(old), LATEST_LEVEL)
            elif completes:
                await self._restart(self._last, LATEST_LEVEL)
                return

    def unfinished(self) -> str | None:
        machines = self._cluster.machines.values()
        if self._last.known_level == FIRST_LEVEL:
            self._check_still_first_level()
        elif self._cluster.checker.image.feature_level < LATEST_LEVEL:
            return "every broker is upgraded, and the feature level has not risen"
        elif behind := [machine for machine in machines if stored_level(machine) != LATEST_LEVEL]:
            return f"the directory of {behind[0]} is still open to the old release"
        return None

    async def _restart(self, machine: Machine, level: int) -> None:
        process = machine.process
        machine.known_level = level
        self._cluster.note(f"{machine} is given a release that knows level {level}")
        if self._rng.random() < 0.7:
            machine.stop()
            for _ in range(20):
                if process is not None and process.alive:
                    await asyncio.sleep(0.05)
        if process is not None and machine.process is process:
            machine.kill()
        machine.start()

    def _check_still_first_level(self) -> None:
        for machine in self._cluster.machines.values():
            for path, version in stored_formats(machine).items():
                if version > FIRST_LEVEL:
                    raise Violation("early feature", f"{path} on {machine} has format {version} at level 1")
