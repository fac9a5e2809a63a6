"""Turns the benchmark's JSON into the tables and the chart of docs/performance.md.

`python -m tests.bench.report [RESULTS.json [PAGE.md]]` rewrites what lies between the page's two markers.
The page is for users, so it has figures and ratios. The project's targets show only in the benchmark's own output.
"""

import json
import statistics
import sys
from functools import partial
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
    target: float | None
    at_most: bool = False
    nats: str = ""


def _against_kafka(label, unit, work, metric, target, at_most=False, nats=False, system="skidway"):
    ours, kafka, third = (f"{work}/{name} {metric}" for name in (system, "kafka", "nats"))
    return Line(label, unit, ours, (kafka,), target, at_most, third if nats else "")


def _against_itself(label, unit, work, other, metric, target, at_most=False):
    return Line(label, unit, f"{work}/skidway {metric}", (f"{other}/skidway {metric}",), target, at_most)


def _throughput(n, system, targets):
    def line(label, work, metric, target, unit="records/s", nats=False):
        return _against_kafka(label, unit, f"{work}/{n}", metric, target, nats=nats, system=system)

    send, bulk, read, batch, large = targets
    many = line("2. The same through `send_many`", "bulk", "per_s", bulk)
    batches = line("3. The same through `poll_batch`", "send", "read_per_s", batch)
    return [
        line("1. 100-byte records, one `send` each", "send", "per_s", send, nats=True),
        many._replace(others=(*many.others, f"send/{n}/kafka per_s")),
        line("3. Reading them in a group", "send", "read_per_s", read, nats=True),
        batches._replace(ours=f"send/{n}/{system} batch_per_s"),
        line("4. 10 KiB records", "large", "mb_per_s", large, "MB/s"),
    ]


def _three_brokers(system, throughput, same_client, latency):
    line = partial(_against_kafka, system=system)
    return [
        *_throughput(3, system, throughput),
        line("5. confluent-kafka on both, writing", "records/s", "confluent/3", "per_s", same_client),
        line("5. confluent-kafka on both, reading", "records/s", "confluent/3", "read_per_s", same_client),
        line("6. Send to receive, p99", "ms", "latency/3", "p99_ms", latency, True, nats=True),
    ]


def _transactions(system, copy, singly):
    line = partial(_against_kafka, system=system)
    copying = line("Exactly-once copy, one `send` each", "records/s", "copy/3", "per_s", copy)
    return [
        copying,
        copying._replace(label="Exactly-once copy, `poll_batch` to `send_many`", ours=f"copy-bulk/3/{system} per_s"),
        line("Transactions of one record", "a second", "transactions/3", "per_s", singly),
    ]


def _client_cpu(system):
    return [
        Line(
            *(f"Client CPU time: {call}", "µs/record", f"send/3/{system} {ours}client_cpu_s/record"),
            *((f"send/3/kafka {kafkas}client_cpu_s/record",), target, True),
        )
        for call, ours, kafkas, target in (
            ("`send`", "", "", 0.3),
            ("`poll`", "read_", "read_", 0.5),
            ("`poll_batch`", "batch_", "read_", 0.25),
        )
    ]


def _baselines(system, sockets, nats, lone, wide, old_reader):
    large, beside = f"large/3/{system} mb_per_s", f"old-reader/3/{system}"
    return [
        Line("4. 10 KiB records, against bare gRPC", "MB/s", large, ("ceiling/3/skidway mb_per_s",), None),
        Line("4. The same against bare sockets", "MB/s", large, ("socket-ceiling/3/skidway mb_per_s",), sockets),
        Line(
            "6. Send to receive, p99, against NATS",
            *("ms", f"latency/3/{system} p99_ms", ("latency/3/nats p99_ms",), nats, True),
        ),
        Line(
            "One lone write, median, against bare gRPC",
            *("ms", f"lone/3/{system} p50_ms", ("lone-ceiling/3/skidway p50_ms",), lone, True),
        ),
        Line(
            "1,000 partitions: writing, against row 2",
            *("records/s", f"wide/3/{system} per_s", (f"bulk/3/{system} per_s",), wide),
        ),
        Line(
            "Producer's p99 beside a reader of old records, against alone",
            *("ms", f"{beside} p99_ms", (f"{beside} alone_p99_ms",), old_reader, True),
        ),
    ]


def _tenfold(what, unit, metric):
    return _against_itself(f"Ten times the data: {what}", unit, "stored-tenfold/1", "stored/1", metric, 1.25, True)


THREE_BROKERS = [
    *_three_brokers("skidway", (2.5, 3.5, 1.7, 4, 1.4), same_client=1.1, latency=0.25),
    *_transactions("skidway", copy=2, singly=1),
    _against_kafka("Mirroring from Kafka, against MirrorMaker 2", "records/s", "mirror/3", "per_s", 2),
    _against_kafka("7. Stall after killing a leader", "s", "kill-leader/3", "stall_s", 0.15, True),
    _against_kafka("7. The same if it is the controller", "s", "kill-controller/3", "stall_s", 0.15, True),
    _against_kafka("8. Launch of one broker to first record", "s", "launch/1", "launch_s", 0.25, True),
    _against_kafka("9. A broker's peak memory in row 4", "MiB", "large/3", "peak_mib", 0.3, True),
]
OVER_GRPC = [
    *_three_brokers("grpc", (1.7, 2.3, 1.3, 2.5, 1), same_client=0.9, latency=0.7),
    *_transactions("grpc", copy=None, singly=None),
]
ONE_BROKER = _throughput(1, "skidway", (1, 2, 1.2, None, 1))
ITSELF_OVER_GRPC = _baselines("grpc", sockets=None, nats=None, lone=2, wide=0.5, old_reader=2)
ITSELF = [
    *_baselines("skidway", sockets=0.7, nats=1, lone=1.3, wide=0.6, old_reader=1.5),
    _against_itself(
        "4. 10 KiB records on one broker, against bare gRPC", "MB/s", "large/1", "ceiling/1", "mb_per_s", 0.6
    ),
    *(
        Line(label, "MB/s", f"backup/3/skidway {ours}_mb_per_s", (f"backup/3/skidway {other}_mb_per_s",), 0.7)
        for label, ours, other in (
            ("Backing up 10 KiB records, against reading them", "backup", "read"),
            ("Restoring them, against writing them", "restore", "write"),
        )
    ),
    Line("Peak memory of either command", "MiB", "backup/3/skidway peak_mib", (), None, True),
    _against_itself("10. `flush.messages=1`, against row 2", "records/s", "flushed/3", "bulk/3", "per_s", 0.6),
    _against_itself(
        "One partition with 5 ms of delay each way, against none", "MB/s", "delayed/3", "undelayed/3", "mb_per_s", None
    ),
    _against_itself(
        "Creating a topic beside 2,000, against 200", "ms", "topics-tenfold/3", "topics/3", "create_ms", None, True
    ),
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
    Line("Saturation: elections", "", "saturation/3/skidway elections", (), 0, True),
    Line("Saturation: in-sync set changes", "", "saturation/3/skidway isr_changes", (), 0, True),
]
QUEUES = [
    Line("One worker, against Celery on Redis", "tasks/s", "queue/3/skidway per_s", ("queue/3/celery per_s",), 20),
    Line("The same against a JetStream pull consumer", "tasks/s", "queue/3/skidway per_s", ("queue/3/nats per_s",), 2),
    _against_itself("With key order, against without", "tasks/s", "queue-ordered/3", "queue/3", "per_s", 0.5),
    _against_itself(
        "With a backlog of ten million, against a small one", "tasks/s", "queue-backlog/3", "queue/3", "per_s", 0.8
    ),
    _against_itself(
        "Behind a million delayed records, against none", "tasks/s", "queue-delayed/3", "queue/3", "per_s", 0.8
    ),
    Line("Memory that this backlog adds to a broker", "MiB", "queue-backlog/3/skidway added_mib", (), 100, True),
    Line("Memory that those delayed records add", "MiB", "queue-delayed/3/skidway added_mib", (), 100, True),
    _against_itself(
        "Send to handler when idle, median, against a consumer",
        "ms",
        "queue-idle/3",
        "consumer-idle/3",
        "p50_ms",
        3,
        True,
    ),
]
_COSTS = (
    ("1. One `send` each", "send/3", ""),
    ("2. `send_many`", "bulk/3", ""),
    ("3. Reading", "send/3", "read_"),
    ("3. `poll_batch`", "send/3", "batch_"),
    ("4. 10 KiB records", "large/3", ""),
    ("5. confluent-kafka, writing", "confluent/3", ""),
    ("5. confluent-kafka, reading", "confluent/3", "read_"),
)


def figure(results, name):
    """The median; None if it was not measured; FAILED if any run failed, since a median would hide that.

    A metric in seconds that is followed by `/record` gives microseconds for each record.
    """
    key, _, metric = name.partition(" ")
    metric, per_record, _ = metric.partition("/record")
    runs = results["runs"].get(key, [])
    if any(FAILED in run for run in runs):
        return FAILED
    if not runs or any(metric not in run for run in runs):
        return None
    return statistics.median(run[metric] * 1e6 / run["records"] if per_record else run[metric] for run in runs)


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
    if line.target is None:
        return Verdict(ours, other, judged, "")
    met = judged <= line.target if line.at_most else judged >= line.target
    return Verdict(ours, other, judged if line.others else None, "met" if met else "**missed**")


def _number(value, unit=""):
    if value is None or value == FAILED:
        return value or NOT_MEASURED
    return f"{float(f'{value:.3g}'):,.0f} {unit}".strip() if value >= 100 else f"{value:.3g} {unit}".strip()


def _table(heads, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heads, ["---"] * len(heads), *rows))


def _comparison(results, lines, other_name, with_targets):
    with_nats, rows = any(line.nats for line in lines), []
    for line in lines:
        ours, other, ratio, outcome = judge(results, line)
        row = [line.label, _number(ours, line.unit), _number(other) if line.others else ""]
        row += [_number(figure(results, line.nats)) if line.nats else ""] * with_nats
        row.append("" if ratio is None or not line.others else f"{ratio:.{2 if ratio >= 0.1 else 3}f}x")
        if with_targets and line.target is None:
            row += ["", ""]
        elif with_targets:
            row += [f"{'≤' if line.at_most else '≥'} {line.target:g}{'x' if line.others else ''}", outcome]
        else:
            row.append("lower" if line.at_most else "higher")
        rows.append(row)
    last = ["Target", "Result"] if with_targets else ["Better is"]
    return _table(["Work", "Skidway", other_name, *["NATS"] * with_nats, "Ratio", *last], rows)


def _costs(results):
    rows = []
    for label, work, prefix in _COSTS:
        for system, title in (("skidway", "Skidway"), ("grpc", "Skidway, gRPC alone"), ("kafka", "Kafka")):
            key = f"{work}/{system}"
            cpu = [figure(results, f"{key} {prefix}{side}_cpu_s/record") for side in ("client", "broker")]
            if cpu[0] in (None, FAILED):
                continue
            peak = figure(results, f"{key} {prefix}peak_mib")
            settings = {} if prefix else results["settings"].get(key, {})
            chosen = f"{settings['linger'] * 1000:g} ms, {settings['batch_bytes']:,} bytes" if settings else ""
            rows.append([label, title, *map(_number, (*cpu, peak)), chosen])
    heads = ["Work", "System", "Client, µs/record", "Brokers, µs/record", "Peak MiB", "Linger, batch"]
    return _table(heads, rows)


def _against_baseline(results, with_targets):
    lines = [
        line._replace(label=line.label + suffix, others=(other.ours,), nats="")
        for system, suffix in (("skidway", ""), ("grpc", ", gRPC alone"))
        for line, other in zip(_throughput(3, system, [None] * 5), _throughput(3, "baseline", [None] * 5), strict=True)
        if "poll_batch" not in line.label
    ]
    return _comparison(results, lines, "Baseline", with_targets)


def _conditions(results):
    versions = ", ".join(f"{name} {version}" for name, version in sorted(results["versions"].items()))
    build = "compiled" if results["compiled"] else "pure Python"
    transport = "with the direct port unless it says gRPC alone" if results.get("direct_port") else "over gRPC alone"
    counts = {len(runs) for key, runs in results["runs"].items() if runs and not key.startswith("saturation")} or {0}
    runs = f"{min(counts)} to {max(counts)}" if len(counts) > 1 else min(counts)
    sources = len(results.get("sources", ()))
    return (
        f"Hardware: {results['hardware']}, shared by the brokers and the clients. Versions: {versions}. "
        f"Skidway's {build} build, {transport}. Runs for each median: {runs}. The saturation runs once, "
        f"for {results['scale']['saturation_seconds']:g} seconds."
    ) + (f" The runs are of {sources} revisions of Skidway's source." if sources > 1 else "")


def tables(results, with_targets=False):
    """Results that are older than the direct port have one transport, and so no tables for the second."""
    both = results.get("direct_port")
    comparisons = [
        ("Three brokers", [*THREE_BROKERS, *_client_cpu("skidway")], "Kafka"),
        both and ("Three brokers, gRPC alone", [*OVER_GRPC, *_client_cpu("grpc")], "Kafka"),
        ("Work queues", QUEUES, "Baseline"),
        ("One broker", ONE_BROKER, "Kafka"),
        ("Other baselines", ITSELF, "Baseline"),
        both and ("Other baselines, gRPC alone", ITSELF_OVER_GRPC, "Baseline"),
    ]
    sections = {
        title: _comparison(results, lines, other, with_targets) for title, lines, other in filter(None, comparisons)
    }
    sections["CPU time and memory, with three brokers"] = _costs(results)
    if baseline := results["versions"].get("baseline"):
        sections[f"Against Skidway {baseline}"] = _against_baseline(results, with_targets)
    return "\n\n".join([_conditions(results), *(f"### {title}\n\n{table}" for title, table in sections.items())])


def chart(results):
    bars = []
    for line in THREE_BROKERS:
        twins = [twin._replace(label="… over gRPC alone") for twin in OVER_GRPC if twin.label == line.label]
        for each in (line, *twins):
            if ratio := judge(results, each).ratio:
                label = each.label if judge(results, line).ratio else f"{line.label}, gRPC alone"
                bars.append(Bar(label.replace("`", ""), 1 / ratio if line.at_most else ratio))
    return draw("Skidway against Kafka: how many times better (Kafka is 1x)", bars)


def rewrite(results, page):
    before, begun, rest = page.read_text().partition(BEGIN)
    _, ended, after = rest.partition(END)
    if not (begun and ended):
        raise ValueError(f"{page} needs the lines {BEGIN} and {END}, between which the results go")
    picture = page.with_suffix(".svg")
    picture.write_text(chart(results))
    image = f"![The ratios to Kafka with three brokers, as bars]({picture.name})"
    page.write_text(f"{before}{BEGIN}\n\n{image}\n\n{tables(results)}\n\n{END}{after}")


if __name__ == "__main__":
    given = [Path(word) for word in sys.argv[1:3]]
    source, destination = [*given, *[DOCS / "performance.json", DOCS / "performance.md"][len(given) :]]
    if not source.exists():
        sys.exit(f"{source} does not exist: run make bench first")
    rewrite(json.loads(source.read_text()), destination)
