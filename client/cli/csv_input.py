"""CSV as spreadsheets and people save it. Each row becomes a JSON object of text, by column name.

The delimiter and the header are found from the first lines. A cell is never dropped or put under another column's
name: a row that does not fit the header is an error. Spaces are part of a cell, unless the header shows that the file
pads its cells.
"""

from __future__ import annotations

import csv
import json
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

from skidway.client.cli.errors import UsageError
from skidway.client.cli.fields import decode_line, find_field, fold
from skidway.client.cli.text import MAX_LINE_BYTES

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200
_ENOUGH_SINGLE_CELLS = 8
_SEP_LINE = re.compile(r'"?sep=(.)"?', re.IGNORECASE)
_FENCE = re.compile(r"```\w*")
_TYPED_QUOTE = re.compile(r' +"')
_NUMERIC = re.compile(r"[-+]?[0-9][-0-9.,:/ TZ]*")
_quote = json.JSONEncoder(ensure_ascii=False).encode

_Rows = list[tuple[int, list[str]]]


class _Lines:
    """Lines for the csv module, with a look ahead."""

    def __init__(self, batches: Iterable[list[bytes]]) -> None:
        self._batches = iter(batches)
        self.waiting: deque[bytes] = deque()
        self.number = 0
        self.reads = 0
        self.taken: list[str] = []

    def read_more(self) -> bool:
        batch = next(self._batches, None)
        self.waiting.extend(batch or ())
        self.reads += 1
        return batch is not None

    def __iter__(self) -> Iterator[str]:
        while self.waiting or self.read_more():
            self.number += 1
            line = decode_line(self.waiting.popleft(), self.number) + "\n"
            self.taken.append(line)
            yield line


@dataclass(frozen=True, slots=True)
class _Layout:
    delimiter: str
    header_line: int


def read_rows(
    batches: Iterable[list[bytes]],
    key_field: str | None,
    delimiter: str | None,
    header_line: int | None,
    columns: Sequence[str] | None,
    note: Callable[[str], None],
) -> Iterator[tuple[int, bytes | None, bytes] | None]:
    """Yield (line, key, value) for each row, and None where reading on may block. With `columns` there is no header."""
    csv.field_size_limit(MAX_LINE_BYTES)
    lines = _Lines(batches)
    layout = _find_layout(lines, key_field, delimiter, header_line, headless=columns is not None)
    if layout is None:
        return
    for text in islice(lines, layout.header_line - 1):
        if text.strip().strip(layout.delimiter):
            note(f"line {lines.number} is above the header and is left out: {text.strip()[:60]}")

    rows = _rows(lines, layout.delimiter, _is_padded(lines, layout.delimiter))
    header_at, cells = (1, list(columns)) if columns else next(rows)
    header = "--columns" if columns else f"the header on line {header_at}"
    names = _column_names(cells, header_at)
    if not columns and not header_line and _NUMERIC.fullmatch(names[0]):
        raise UsageError(
            f"line {header_at} begins with {names[0][:40]!r}, like data and unlike a header: name the columns with "
            f"--columns A,B,... or, if it is the header, add --header-line {header_at}"
        )
    key_name = None if key_field is None else find_field([name for name in names if name], key_field, header_at)
    key_column = None if key_name is None else names.index(key_name)
    labels = [(column, _quote(name) + ":") for column, name in enumerate(names) if name]
    unnamed = [column for column, name in enumerate(names) if not name]
    width, reads, first_row = len(names), lines.reads, True
    for number, cells in rows:
        if any(cells) and not (len(cells) == 1 and _FENCE.fullmatch(cells[0]) and width > 1):
            surplus = [*cells[width:], *(cells[column] for column in unnamed if column < len(cells))]
            if len(cells) < width or "".join(surplus).strip():
                raise UsageError(_misfit(number, cells, header, names, layout.delimiter))
            key = None if key_column is None else cells[key_column].encode() or None
            if "" in cells and (oddity := _oddity(cells, width, first_row and key_column is not None and key is None)):
                note(f"line {number} {oddity}; it is a record like any other")
            first_row = False
            members = ",".join([label + _quote(cells[column]) for column, label in labels])
            yield number, key, f"{{{members}}}".encode()
        if not lines.waiting or reads != lines.reads:
            reads = lines.reads
            yield None


def _is_padded(lines: _Lines, delimiter: str) -> bool:
    """Whether the next row has a space beside every delimiter."""
    first = next((line for line in lines.waiting if line.strip()), b"").decode(errors="replace")
    cells = re.sub(r'"[^"]*"', "x", first).rstrip("\r").split(delimiter)
    return len(cells) > 1 and all(one.endswith(" ") or other.startswith(" ") for one, other in pairwise(cells))


def _rows(lines: _Lines, delimiter: str, is_padded: bool) -> Iterator[tuple[int, list[str]]]:
    """Rows with the line on which each begins. Padding is dropped unless it is inside a cell's quotes."""
    taken = lines.taken
    taken.clear()
    try:
        for cells in csv.reader(
            lines, delimiter=delimiter, skipinitialspace=is_padded and delimiter != " ", strict=True
        ):
            # No program writes a space before a cell's opening quote, so a person has padded this row.
            is_typed = any(
                c.startswith(" ") and _TYPED_QUOTE.match(c) and _quoted(c) not in "".join(taken) for c in cells
            )
            if is_typed:
                cells = next(csv.reader(taken, delimiter=delimiter, skipinitialspace=True, strict=True))
            trimmed = [cell.strip() for cell in cells] if is_padded or is_typed or not "".join(cells).strip() else cells
            if trimmed != cells and '"' in (raw := "".join(taken)):
                trimmed = [cell if _quoted(cell) in raw else cell.strip() for cell in cells]
            first = lines.number - len(taken) + 1
            taken.clear()
            yield first, trimmed
    except csv.Error as error:
        if "end of data" in str(error) or "field limit" in str(error):
            cause = "a quote is never closed: close it"
        elif "new-line" in str(error):
            cause = "a cell has a carriage return: put the cell in quotes"
        else:
            cause = 'text follows a closing quote: put the whole cell in quotes and write each " within it as ""'
        raise UsageError(f"line {lines.number - len(taken) + 1}: {cause}") from None


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _column_names(cells: list[str], line: int) -> list[str]:
    names = [cell.strip() for cell in cells[: _reach(cells)]]
    if not names:
        raise UsageError(f"line {line} is empty, so it is not the header: check --header-line")
    for name, times in Counter(names).items():
        if name and times > 1:
            raise UsageError(
                f"line {line}: the header has {name[:40]!r} twice: rename one, or name the header with --header-line"
            )
    # Data frames are saved with their index in a first column that has no name.
    return [names[0] or ("" if "index" in names else "index"), *names[1:]]


def _oddity(cells: list[str], width: int, keyless_first_row: bool) -> str | None:
    """Rows that may not be data. They are pointed out and kept, because only their author can tell."""
    if "" in cells[:width] and cells[0].lower().rstrip(":") in ("total", "totals", "grand total", "sum"):
        return "looks like a row of totals"
    return "is the first row and has no key, like a row of units" if keyless_first_row else None


def _misfit(line: int, cells: list[str], header: str, names: list[str], delimiter: str) -> str:
    if len(cells) < len(names):
        cause = f"has {len(cells)} of the {len(names)} cells that {header} names"
        return f"line {line} {cause}: add the missing ones, or remove the line"
    column = next(i for i, cell in enumerate(cells) if cell.strip() and (i >= len(names) or not names[i]))
    return (
        f"line {line} has {cells[column][:40]!r} in column {column + 1}, which {header} does "
        f"not name: quote cells that contain {delimiter!r}, name the column, or give the header's place with "
        "--header-line"
    )


def _find_layout(
    lines: _Lines, key_field: str | None, delimiter: str | None, header_line: int | None, *, headless: bool
) -> _Layout | None:
    """Read no further than it takes to see a header and a row, so that a slow pipe is not held up."""
    skip = (header_line or 1) - 1
    while True:
        more = lines.read_more()
        sample = [line.decode(errors="replace") + "\n" for line in islice(lines.waiting, skip, skip + _SAMPLE_LINES)]
        if sample and not header_line and (told := _SEP_LINE.fullmatch(sample[0].rstrip("\r\n"))):
            delimiter, sample[0] = delimiter or told[1], "\n"
        tables = {each: _sample_rows(sample, each, skip) for each in delimiter or _DELIMITERS}
        settled = any(bool(rows) if headless else _settled(rows, key_field) for rows in tables.values())
        if settled or not more or len(sample) == _SAMPLE_LINES:
            break
    if not any(line.strip() for line in sample):
        if header_line and lines.waiting:
            raise UsageError(f"line {header_line} is not a header, as nothing is there: check --header-line")
        if not more:
            return None
        raise UsageError(f"line 1 to line {_SAMPLE_LINES} are blank: give the header's place with --header-line")
    chosen = _choose_delimiter(tables)
    if headless:
        return _Layout(chosen, 1)
    if not tables[chosen] and not header_line:
        return None if not more and len(sample) < _SAMPLE_LINES and '"' not in "".join(sample) else _Layout(chosen, 1)
    return _Layout(chosen, header_line or _choose_header(tables[chosen], key_field))


def _sample_rows(sample: list[str], delimiter: str, skipped: int) -> _Rows:
    reader = csv.reader(sample, delimiter=delimiter, skipinitialspace=delimiter != " ")
    rows, line = [], 0
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells) and not _FENCE.fullmatch(cells[0].strip()):
                rows.append((skipped + line + 1, [cell.strip() for cell in cells]))
            line = reader.line_num
    except csv.Error:
        pass  # The real pass reports it, with its line.
    return rows


def _settled(rows: _Rows, key_field: str | None) -> bool:
    if len(rows) < 2:
        return False
    return (
        len(rows) >= _ENOUGH_SINGLE_CELLS
        or (_filled(rows[-2][1]) > 1 and len(rows[-2][1]) == len(rows[-1][1]))
        or any(_names_key(cells, key_field) for _, cells in rows[:-1])
    )


def _choose_delimiter(tables: dict[str, _Rows]) -> str:
    def fit(rows: _Rows) -> tuple[int, int]:
        """How many rows share a width above one, and that width."""
        widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        # What splits only the odd line of a longer table is punctuation.
        return max(((n, width) for width, n in widths.items() if 2 * n >= len(rows) or n > 1), default=(0, 0))

    ranked = sorted(tables, key=lambda each: (*fit(tables[each]), each == "\t"), reverse=True)
    best = ranked[0]
    if fit(tables[best]) == (0, 0):
        # Either one column, or rows too ragged to agree: go by the first line, so that a misfit is reported.
        return max(tables, key=lambda each: len(tables[each][0][1]) if tables[each] else 0)
    if len(ranked) > 1 and best != "\t" and fit(tables[best]) == fit(tables[ranked[1]]):
        raise UsageError(
            f"line {tables[best][0][0]}: the cells could be separated by {best!r} or {ranked[1]!r}: "
            "name one with --delimiter"
        )
    return best


def _choose_header(rows: _Rows, key_field: str | None) -> int:
    """The first row that could name the columns: titles have one cell, and export details stand apart above."""
    wide = [index for index, (_, cells) in enumerate(rows) if _filled(cells) > 1]
    named = next((index for index, (_, cells) in enumerate(rows) if _names_key(cells, key_field)), None)
    if 2 * len(wide) < len(rows) - (wide[0] if wide else 0) or not wide:
        if named is not None:
            return rows[named][0]
        if not wide or (wide[0] > 0 and len(rows[0][1]) == 1 and len(rows[-1][1]) == 1):
            return rows[0][0]
    first = wide[0]
    if first and len(rows[first - 1][1]) == 2 and not rows[first - 1][1][0] and _NUMERIC.fullmatch(rows[first][1][0]):
        return rows[first - 1][0]  # A data frame's index and its one column.
    if named is not None and named in wide and _filled(rows[named][1]) > _filled(rows[first][1]):
        return rows[named][0]
    for index in range(first + 1, len(rows)):
        line, cells = rows[index]
        if _reach(cells) > _reach(rows[first][1]):
            stands_apart = line > rows[index - 1][0] + 1
            could_name = all(cell and not _NUMERIC.fullmatch(cell) for cell in cells[: _reach(cells)])
            return line if stands_apart and could_name else rows[first][0]
    return rows[first][0]


def _names_key(cells: list[str], key_field: str | None) -> bool:
    return key_field is not None and any(len(cell) < 200 and fold(cell) == fold(key_field) for cell in cells)


def _filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def _reach(cells: list[str]) -> int:
    """The number of cells up to the last that holds something."""
    return max((column + 1 for column, cell in enumerate(cells) if cell), default=0)
