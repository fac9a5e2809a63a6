"""The topics that members' regular expressions match. Every heartbeat asks, so answers last until the topics change."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from skidway.broker.storage.disk import Offload
from skidway.coordinator.groups.classic_model import Rejected
from skidway.coordinator.groups.patterns import MAX_PATTERN_BYTES, matching
from skidway.coordinator.metadata.topic_config import is_internal

_PATTERNS_KEPT = 256


class TopicPatterns:
    def __init__(self, compute: Offload) -> None:
        self._compute = compute
        self._topics: Mapping[str, object] = {}
        self._answers: dict[str, tuple[str, ...] | Rejected] = {}

    async def match(self, pattern: str, topics: Mapping[str, object]) -> tuple[str, ...]:
        """Internal topics match nothing."""
        if topics is not self._topics:
            if topics.keys() != self._topics.keys():
                self._answers = {}
            self._topics = topics
        answers = self._answers
        answer = answers.pop(pattern, None)
        if answer is None:
            answer = await self._compute(partial(_answer, pattern, topics))
        if len(pattern) <= MAX_PATTERN_BYTES:
            answers[pattern] = answer
        if len(answers) > _PATTERNS_KEPT:
            del answers[next(iter(answers))]
        if isinstance(answer, Rejected):
            raise Rejected(answer.reason, answer.message)
        return answer


def _answer(pattern: str, topics: Mapping[str, object]) -> tuple[str, ...] | Rejected:
    try:
        return matching(pattern, (name for name in topics if not is_internal(name)))
    except Rejected as rejected:
        return Rejected(rejected.reason, rejected.message)  # Without the traceback, which holds the automaton.
