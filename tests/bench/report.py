"""Turns the benchmark's JSON into the tables and the chart of docs/performance.md.

`python -m tests.bench.report [RESULTS.json [PAGE.md]]` rewrites what lies between the page's two markers.
The page is for users, so it has figures and ratios. The project's targets show only in the benchmark's own output.
"""

import json
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from tests.bench.chart import Bar, draw

DOCS = Path(__file__).parents[2] / "docs"
BEGIN, END = "<!-- results: written by make bench-report -->", "<!-- end of results -->"
FAILED, NOT_MEASURED = "failed", "not measured"


class Line(NamedTuple):
    """A figure is named `WORK/BROKERS/SYSTEM metric`. The best of `others` is what Skidway's is divided by."""

    label: str
    unit: str
    ours: str
    others: tuple[str, ...]
    target: float
    at_most: bool = False
    nats: str = ""


def _against_kafka(label, unit, work, metric, target, at_most=False, nats=False):
    ours, kafka, third = (f"{work}/{system} {metric}" for system in ("skidway", "kafka", "nats"))
    return Line(label, unit, ours, (kafka,), target, at_most, third if nats else "")


def _against_itself(label, unit, work, other, metric, target, at_most=False):
    return Line(label, unit, f"{work}/skidway {metric}", (f"{other}/skidway {metric}",), target, at_most)


def _throughput(n):
    bulk = _against_kafka("2. The same through `send_many`", "records/s", f"bulk/{n}", "per_s", 2)
    return [
        _against_kafka("1. 100-byte records, one `send` each", "records/s", f"send/{n}", "per_s", 1, nats=True),
        bulk._replace(others=(*bulk.others, f"send/{n}/kafka per_s")),
        _against_kafka("3. Reading them in a group", "records/s", f"send/{n}", "read_per_s", 1.2, nats=True),
        _against_kafka("4. 10 KiB records", "MB/s", f"large/{n}", "mb_per_s", 1),
    ]


def _ceiling(label, n):
    return _against_itself(label, "MB/s", f"large/{n}", f"ceiling/{n}", "mb_per_s", 0.6)


def _tenfold(what, unit, metric):
    return _against_itself(f"Ten times the data: {what}", unit, "stored-tenfold/1", "stored/1", metric, 1.25, True)


THREE_BROKERS = [
    *_throughput(3),
    _against_kafka("5. confluent-kafka on both, writing", "records/s", "confluent/3", "per_s", 1),
    _against_kafka("5. confluent-kafka on both, reading", "records/s", "confluent/3", "read_per_s", 1),
    _against_kafka("6. Send to receive, p99", "ms", "latency/3", "p99_ms", 1, True, nats=True),
    _against_kafka("7. Stall after killing a leader", "s", "kill-leader/3", "stall_s", 0.15, True),
    _against_kafka("7. The same if it is the controller", "s", "kill-controller/3", "stall_s", 0.15, True),
    _against_kafka("8. Launch of one broker to first record", "s", "launch/1", "launch_s", 0.25, True),
    _against_kafka("9. A broker's peak memory in row 4", "MiB", "large/3", "peak_mib", 0.3, True),
]
ONE_BROKER = _throughput(1)
ITSELF = [
    _ceiling("4. 10 KiB records, against bare gRPC", 3),
    _ceiling("4. The same on one broker", 1),
    _against_itself("10. `flush.messages=1`, against row 2", "records/s", "flushed/3", "bulk/3", "per_s", 0.6),
    _against_itself("1,000 partitions: writing, against row 2", "records/s", "wide/3", "bulk/3", "per_s", 0.5),
    Line("1,000 partitions: busiest idle broker", "% of a core", "wide-idle/3/skidway core_percent", (), 5, True),
    _against_itself(
        "1,000 partitions: killing the controller, against row 7",
        *("s", "wide-kill/3", "kill-controller/3", "stall_s", 2, True),
    ),
    _tenfold("peak memory", "MiB", "peak_mib"),
    _tenfold("clean restart", "s", "restart_s"),
    _tenfold("seek", "ms", "seek_ms"),
    _against_itself(
        "200 consumers: broker CPU per delivery, against 20", "ms", "many/3", "few/3", "cpu_ms_per_delivery", 1.25, True
    ),
    Line(
        "Producer's p99 beside a reader of old records, against alone",
        *("ms", "old-reader/3/skidway p99_ms", ("old-reader/3/skidway alone_p99_ms",), 2, True),
    ),
    Line("Five minutes of saturation: elections", "", "saturation/3/skidway elections", (), 0, True),
    Line("Five minutes of saturation: in-sync set changes", "", "saturation/3/skidway isr_changes", (), 0, True),
]
_COSTS = (
    ("1. One `send` each", "send/3", ""),
    ("2. `send_many`", "bulk/3", ""),
    ("3. Reading", "send/3", "read_"),
    ("4. 10 KiB records", "large/3", ""),
    ("5. confluent-kafka, writing", "confluent/3", ""),
    ("5. confluent-kafka, reading", "confluent/3", "read_"),
)


def figure(results, name):
    """The median; None if it was not measured; FAILED if any run failed, since a median would hide that."""
    key, _, metric = name.partition(" ")
    runs = results["runs"].get(key)
    if not runs:
        return None
    return FAILED if any(FAILED in run for run in runs) else statistics.median(run[metric] for run in runs)


class Verdict(NamedTuple):
    ours: float | str | None
    other: float | str | None
    ratio: float | None
    outcome: str


def judge(results, line):
    ours, others = figure(results, line.ours), [figure(results, name) for name in line.others]
    other = FAILED if FAILED in others else None if None in others else max(others, default=None)
    if FAILED in (ours, other):
        return Verdict(ours, other, None, FAILED)
    if ours is None or (line.others and (other is None or other <= 0)):
        return Verdict(ours, other, None, NOT_MEASURED)
    judged = ours / other if line.others else ours
    met = judged <= line.target if line.at_most else judged >= line.target
    return Verdict(ours, other, judged if line.others else None, "met" if met else "**missed**")


def _number(value, unit=""):
    if value is None or value == FAILED:
        return value or ""
    return f"{float(f'{value:.3g}'):,.0f} {unit}".strip() if value >= 100 else f"{value:.3g} {unit}".strip()


def _table(heads, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heads, ["---"] * len(heads), *rows))


def _comparison(results, lines, other_name, with_targets):
    with_nats, rows = any(line.nats for line in lines), []
    for line in lines:
        ours, other, ratio, outcome = judge(results, line)
        row = [line.label, _number(ours, line.unit) or NOT_MEASURED, _number(other)]
        row += [_number(figure(results, line.nats))] * with_nats
        row.append("" if ratio is None else f"{ratio:.{2 if ratio >= 0.1 else 3}f}x")
        if with_targets:
            row += [f"{'≤' if line.at_most else '≥'} {line.target:g}{'x' if line.others else ''}", outcome]
        else:
            row.append("lower" if line.at_most else "higher")
        rows.append(row)
    last = ["Target", "Result"] if with_targets else ["Better is"]
    return _table(["Work", "Skidway", other_name, *["NATS"] * with_nats, "Ratio", *last], rows)


def _costs(results):
    rows = []
    for label, work, prefix in _COSTS:
        for system in ("skidway", "kafka"):
            key = f"{work}/{system}"
            if figure(results, f"{key} records") in (None, FAILED):
                continue
            cpu = [
                statistics.median(run[f"{prefix}{side}_cpu_s"] / run["records"] * 1e6 for run in results["runs"][key])
                for side in ("client", "broker")
            ]
            peak = figure(results, f"{key} {prefix}peak_mib")
            settings = {} if prefix else results["settings"].get(key, {})
            chosen = f"{settings['linger'] * 1000:g} ms, {settings['batch_bytes']:,} bytes" if settings else ""
            rows.append([label, system.title(), *map(_number, (*cpu, peak)), chosen])
    heads = ["Work", "System", "Client, µs/record", "Brokers, µs/record", "Peak MiB", "Linger, batch"]
    return _table(heads, rows)


def tables(results, with_targets=False):
    versions = ", ".join(f"{name} {version}" for name, version in sorted(results["versions"].items()))
    build = "compiled" if results["compiled"] else "pure Python"
    sections = {
        "Three brokers": _comparison(results, THREE_BROKERS, "Kafka", with_targets),
        "One broker": _comparison(results, ONE_BROKER, "Kafka", with_targets),
        "Skidway against itself": _comparison(results, ITSELF, "Baseline", with_targets),
        "CPU time and memory, with three brokers": _costs(results),
    }
    return "\n\n".join(
        [
            f"Hardware: {results['hardware']}, shared by the brokers and the clients. Versions: {versions}. "
            f"Skidway's {build} build. Medians of {results['scale']['runs']} runs; the saturation runs once.",
            *(f"### {title}\n\n{table}" for title, table in sections.items()),
        ]
    )


def chart(results):
    bars = []
    for line in THREE_BROKERS:
        if ratio := judge(results, line).ratio:
            bars.append(Bar(line.label.replace("`", ""), 1 / ratio if line.at_most else ratio))
    return draw("Skidway against Kafka: how many times better (Kafka is 1x)", bars)


def rewrite(results, page):
    before, begun, rest = page.read_text().partition(BEGIN)
    _, ended, after = rest.partition(END)
    if not (begun and ended):
        raise ValueError(f"{page} needs the lines {BEGIN} and {END}, between which the results go")
    picture = page.with_suffix(".svg")
    picture.write_text(chart(results))
    image = f"![The ratios of the first table, as bars]({picture.name})"
    page.write_text(f"{before}{BEGIN}\n\n{image}\n\n{tables(results)}\n\n{END}{after}")


if __name__ == "__main__":
    given = [Path(word) for word in sys.argv[1:3]]
    source, destination = [*given, *[DOCS / "performance.json", DOCS / "performance.md"][len(given) :]]
    if not source.exists():
        sys.exit(f"{source} does not exist: run make bench first")
    rewrite(json.loads(source.read_text()), destination)
