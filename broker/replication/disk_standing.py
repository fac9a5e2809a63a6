"""Whether a broker's disk is fit to hold up its partitions, and so whether the broker should step aside.

A broker that steps aside asks the controller for what a stopping one does, and stays up. One whose disk fails does so
whenever a better broker is there. One whose disk is only slow, or has only just recovered, does so unless it is needed:
that keeps a slowness that all brokers share from emptying the in-sync sets.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from enum import Enum

from skidway.coordinator.metadata.image import Image

FIRST_TRIAL_SECONDS = 3.0
_LONGEST_TRIAL_SECONDS = 30.0
_RELAPSE_SECONDS = 60.0


class Condition(Enum):
    WELL = "well"
    FAILING = "failing"
    SLOW = "slow"
    ON_TRIAL = "on trial"
    """It has passed a probe, and now copies from the leaders while nobody waits for it."""


class DiskStanding:
    def __init__(self) -> None:
        self.condition = Condition.WELL
        self._trial_seconds = FIRST_TRIAL_SECONDS
        self._trial_ends_at = math.inf
        self._recovered_at = -math.inf

    def on_trouble(self, condition: Condition, now: float) -> None:
        if self.condition is Condition.WELL:
            # Each relapse doubles the trial, so a disk that fails only now and then ends up staying out.
            relapsed = now - self._recovered_at < _RELAPSE_SECONDS
            longer = min(2 * self._trial_seconds, _LONGEST_TRIAL_SECONDS)
            self._trial_seconds = longer if relapsed else FIRST_TRIAL_SECONDS
        self.condition = condition

    def on_good_probe(self, now: float, *, has_bad_spot: bool = False) -> None:
        """A disk that works, but for one spot that still cannot be read, stays on trial."""
        if self.condition is Condition.WELL:
            return
        if self.condition is not Condition.ON_TRIAL or has_bad_spot:
            self.condition, self._trial_ends_at = Condition.ON_TRIAL, now + self._trial_seconds
        elif now >= self._trial_ends_at:
            self.condition, self._recovered_at = Condition.WELL, now

    def should_step_aside(self, image: Image, node_id: int, others: Collection[int], well: Collection[int]) -> bool:
        """`others` are the brokers that are live and not failing, and `well` those of them that report no trouble."""
        if self.condition is Condition.WELL or not others:
            return False
        return self.condition is Condition.FAILING or not _is_needed(image, node_id, well)


def _is_needed(image: Image, node_id: int, well: Collection[int]) -> bool:
    """It does not depend on whether this node is in sync itself, so stepping aside cannot change the answer."""
    for topic, partition in image.partitions():
        if node_id not in partition.replicas:
            continue
        if len(partition.replicas) == 1:  # It goes on leading these, unless it has been fenced.
            if partition.leader is None:
                return True
        elif sum(node in well for node in partition.isr) < topic.min_isr(partition):
            return True
    return False
