"""The report of a check of transactions or of a queue."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from skidway.client.cli.output import show, show_json, show_table

_EXAMPLES = 5


@dataclass(slots=True)
class Report:
    meanings: Mapping[str, str]  # Of each violation.
    figures: dict[str, int] = field(default_factory=dict)
    violations: dict[str, int] = field(init=False)
    examples: list[str] = field(default_factory=list)
    unfinished: str | None = None  # Why the check could not be completed.

    def __post_init__(self) -> None:
        self.violations = dict.fromkeys(self.meanings, 0)

    def add(self, violation: str, example: str, count: int = 1) -> None:
        if count:
            self.violations[violation] += count
            if len(self.examples) < _EXAMPLES:
                self.examples.append(f"{violation}: {example}")

    @property
    def verdict(self) -> Literal["passed", "violated", "inconclusive"]:
        if any(self.violations.values()):
            return "violated"
        return "passed" if self.unfinished is None else "inconclusive"

    def show(self, topic: str, json: bool) -> None:
        if json:
            findings = {"violations": self.violations, "examples": self.examples, "unfinished": self.unfinished}
            return show_json({"verdict": self.verdict, "topic": topic, **self.figures, **findings})
        width = max(map(len, self.figures), default=0) + 2
        for name, figure in self.figures.items():
            show(f"{name.replace('_', ' ').capitalize() + ':':<{width}}{figure:,}")
        show()
        show_table(("violation", "count", "meaning"), [(k, self.violations[k], v) for k, v in self.meanings.items()])
        show()
        for line in (*self.examples, *filter(None, [self.unfinished]), self.verdict.upper()):
            show(line)
