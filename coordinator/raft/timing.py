"""The layer's timeouts and sizes. They affect only speed and availability: no choice of them is unsafe."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """Durations are seconds."""

    heartbeat: float = 0.2
    #: Between repeats of a question to the other voters, or of the offer of the leadership.
    repeat: float = 0.1
    #: A follower gives its leader up after a silence drawn from this range.
    min_silence: float = 1.0
    max_silence: float = 1.6
    #: A leader resigns when no majority has answered for this long.
    quorum_timeout: float = 2.0
    #: With no leader, the gap between one voter's turn to stand and the next one's, and the first retry's delay.
    stagger: float = 0.05
    #: A longer gap between ticks counts as this much: a voter that was not running cannot tell that others were silent.
    max_tick_gap: float = 0.25
    store_retry: float = 0.5
    compact_after_entries: int = 500
    compact_after_bytes: int = 4 * 1024 * 1024
    #: The size of a snapshot chunk, and of an append unless a single entry is larger.
    batch_bytes: int = 1024 * 1024
