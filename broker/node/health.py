"""The reasons why this node is not well. `/readyz`, the log and the metric `skidway_unhealthy` all come from here.

A part of the node reports an ailment for as long as it lasts, as often as it likes. The log gets one line when the
ailment begins and one when it ends.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import StrEnum

import structlog

log = structlog.get_logger()


class Ailment(StrEnum):
    """The values are the metric's `reason` label, and so are public."""

    DISK_FAILING = "disk_failing"
    DISK_SLOW = "disk_slow"
    CLOCK_SKEWED = "clock_skewed"
    CUT_OFF = "cut_off"


class Health:
    def __init__(self) -> None:
        self._ailments: dict[Ailment, str] = {}

    @property
    def ailments(self) -> Mapping[Ailment, str]:
        """Each with a sentence for an operator: what is wrong, and what to check."""
        return self._ailments

    def report(self, ailment: Ailment, detail: str) -> None:
        if ailment not in self._ailments:
            log.error("this broker is unhealthy", reason=ailment.value, detail=detail)
        self._ailments[ailment] = detail

    def clear(self, ailment: Ailment) -> None:
        if self._ailments.pop(ailment, None) is not None:
            log.info("this broker has recovered", reason=ailment.value)
