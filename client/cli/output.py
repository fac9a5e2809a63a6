"""What commands print. Data goes to stdout and all else to stderr; names stay text, never markup or terminal codes."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

Cell = str | int | float | None


def printable(text: str) -> str:
    """The text with control and other invisible characters spelled out as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def show(line: str = "") -> None:
    print(printable(line))


def show_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def show_table(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """One line a row however narrow the terminal, so that no name is cut and `grep` and `awk` work."""
    from rich.cells import cell_len
    from rich.console import Console
    from rich.text import Text

    table = list(rows)
    numeric = [any(isinstance(row[i], int | float) for row in table) for i in range(len(columns))]
    texts = [[name.upper() for name in columns]]
    texts += [[_cell(cell) for cell in row] for row in table]
    widths = [max(cell_len(row[i]) for row in texts) for i in range(len(columns))]

    def line(row: list[str]) -> str:
        padding = [" " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True)]
        cells = zip(row, padding, numeric, strict=True)
        return "  ".join(pad + text if right else text + pad for text, pad, right in cells).rstrip()

    if sys.stdout.isatty():
        Console().print(Text(line(texts[0]), style="bold"), soft_wrap=True)
    else:
        print(line(texts[0]))
    for row in texts[1:]:
        print(line(row))


def _cell(cell: Cell) -> str:
    if cell is None or cell == "":
        return "-"
    return f"{cell:.1f}" if isinstance(cell, float) else printable(str(cell))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextmanager
def progress(title: str, total: float | None, *, wanted: bool = True) -> Iterator[Callable[[float, int], None]]:
    """Yield `update(done, records)`, which drives a bar on stderr if that is a terminal and else does nothing."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda done, records: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[records]:,} records", markup=False),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(title), total=total, records=0)
        yield lambda done, records: bar.update(task, completed=done, records=records)
