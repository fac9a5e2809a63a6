"""Builds a Python function line by line, as `dataclasses` builds `__init__`.

Readers and writers are built for one version of one message, so that they test no version and look up no layout as they
run. Their text comes from the declarations alone, never from anything that was received.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Source:
    def __init__(self, parameters: str, **names: object) -> None:
        self._lines = [f"def function({parameters}):"]
        self._names: dict[str, Any] = names
        self._depth = 1
        self._variables = 0

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1

    def variable(self) -> str:
        self._variables += 1
        return f"v{self._variables}"

    def constant(self, value: object) -> str:
        """A name by which the function finds `value`."""
        name = self.variable().upper()
        self._names[name] = value
        return name

    def compile(self, title: str) -> Any:
        """`title` stands for the file in tracebacks."""
        exec(compile("\n".join(self._lines), f"<{title}>", "exec"), self._names)
        return self._names["function"]
