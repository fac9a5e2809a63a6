"""How fast a leader may send old records to the replicas that a move is adding."""

from __future__ import annotations

_BURST_SECONDS = 0.5


class Throttle:
    """A token bucket that may go into debt, since a batch cannot be split.

    What is being written to a moving partition is credited, so a move gains on the producers at the full rate and
    always ends, however low the rate is.
    """

    def __init__(self, now: float) -> None:
        self._tokens = 0.0
        self._filled_at = now

    def available(self, rate: int, now: float) -> int:
        earned = self._tokens + rate * (now - self._filled_at)
        self._tokens, self._filled_at = max(self._tokens, min(earned, rate * _BURST_SECONDS)), now
        return int(self._tokens)

    def spend(self, sent: int) -> None:
        self._tokens -= sent

    def credit(self, written: int) -> None:
        self._tokens += written
