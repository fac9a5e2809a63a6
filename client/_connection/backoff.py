"""How often a client may ask the brokers for news, and how long it waits for one before it also asks another.

A client asks whenever something is late. If that is because it or the brokers are overloaded, asking at a fixed rate
would add the load that keeps them so. Both times therefore grow with how long answers have been taking.
"""

from __future__ import annotations

from collections import deque

RETRY_PAUSE = 0.05
HEDGE_DELAY = 0.25
_LONGEST = 2.0
_ROUND_TRIPS = 4


class Backoff:
    def __init__(self) -> None:
        self.pause = RETRY_PAUSE
        self.hedge_delay = HEDGE_DELAY
        self._round_trips: deque[float] = deque(maxlen=3)

    def answered_in(self, seconds: float) -> None:
        """Goes by the quickest of the last few, so that one broker that was frozen slows nothing down."""
        self._round_trips.append(seconds)
        stretched = min(_LONGEST, _ROUND_TRIPS * min(self._round_trips))
        self.pause, self.hedge_delay = max(RETRY_PAUSE, stretched), max(HEDGE_DELAY, stretched)
