"""Measures Skidway beside Apache Kafka, NATS JetStream and Celery. docs/performance.md describes the method."""

import argparse
import json
import signal
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from tests.bench import backups, delay, mirroring, queues, report, rows, scaling, transactions
from tests.bench.results import continued, empty
from tests.bench.session import QUICK, ROOT, Scale, Session

# In the order in which they run, with the names that select each. A row also selects what it is compared with.
# The rows with both transports come early, but after all that need Kafka's three brokers, which warm up only once.
STEPS = (
    (rows.send, "1 2 3"),
    (rows.bulk, "2 10 partitions"),
    (rows.large, "4 9"),
    (rows.same_client, "5"),
    (rows.latency, "6"),
    (rows.lone, "lone"),
    (transactions.rows, "transactions"),
    (queues.rows, "queues"),
    (mirroring.rows, "mirror"),
    (backups.rows, "backup"),
    (rows.failover, "7"),
    (scaling.wide_writes, "partitions"),
    (scaling.old_reader, "old-reader"),
    (delay.delayed_links, "delay"),
    (rows.launch, "8"),
    (scaling.wide_upkeep, "upkeep"),
    (scaling.many_topics, "topics"),
    (scaling.consumers, "consumers"),
    (scaling.data, "data"),
    (partial(rows.send, brokers=1), "1s 2s 3s"),
    (partial(rows.bulk, brokers=1), "2s"),
    (partial(rows.large, brokers=1), "4s"),
    (scaling.saturation, "saturation"),
)
NAMES = sorted({name for _, names in STEPS for name in names.split()}, key=lambda name: (len(name), name))
SYSTEMS = ["skidway", "grpc", "kafka", "nats", "celery"]


def _some_of(known):
    def parse(text):
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return text.split(",")

    return parse


def _environment(text):
    if not Path(text, "bin/skidway").exists():
        raise argparse.ArgumentTypeError(f"{text} has no bin/skidway: give a virtual environment that holds Skidway")
    return Path(text).absolute()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    add = parser.add_argument
    add("--rows", type=_some_of(NAMES), default=NAMES, help=f"some of {','.join(NAMES)}; 1s is row 1 on one broker")
    add(
        "--systems",
        type=_some_of(SYSTEMS),
        default=SYSTEMS,
        help=f"some of {','.join(SYSTEMS)}; grpc has no direct port",
    )
    add("--baseline", type=_environment, help="a virtual environment whose Skidway also takes turns in rows 1 to 4")
    add("--fresh", action="store_true", help="discard the file's results, as a run of everything does")
    add("--mix", action="store_true", help="add to results that were taken before Skidway's source changed")
    add("--resume", action="store_true", help="keep the runs that succeeded, and take only the rest")
    add("--quick", action="store_true", help="a tiny scale, which shows that it works and measures nothing")
    add("--runs", type=int, help="how often to take each measurement (3)")
    add("--seconds", type=float, help="the length of each write at full speed (2)")
    add("--saturation-seconds", type=float, help="the length of the saturation (180)")
    add("--results", type=Path, help="the JSON file (docs/performance.json; with --quick, build/quick.json)")
    add("--directory", type=Path, help="where the brokers keep their data (the temporary directory)")
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("it reads CPU time and memory from /proc, so it needs Linux")
    if options.baseline and not options.results:
        parser.error("--baseline needs --results, because the page does not show that comparison")
    if options.fresh and options.resume:
        parser.error("--fresh discards the runs that --resume keeps: give one of them")

    given = {name: value for name in ("runs", "seconds", "saturation_seconds") if (value := getattr(options, name))}
    scale = replace(QUICK if options.quick else Scale(), **given)
    path = options.results or ROOT / ("build/quick.json" if options.quick else "docs/performance.json")
    results, systems = empty(scale), [*options.systems, *["baseline"] * bool(options.baseline)]
    everything = options.rows == NAMES and options.systems == SYSTEMS and not options.resume
    if path.exists() and not (options.fresh or everything):
        try:
            results = continued(json.loads(path.read_text()), results, options.mix)
        except ValueError as error:
            parser.error(f"cannot add to {path}: {error}. Pass --fresh to discard them, or --results for another file")

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # So that the brokers are stopped.
    with tempfile.TemporaryDirectory(prefix="skidway-bench-", dir=options.directory) as directory:
        session = Session(path, results, scale, systems, Path(directory).absolute(), options.resume, options.baseline)
        try:
            for step, names in STEPS:
                if set(names.split()) & set(options.rows):
                    step(session)
        except KeyboardInterrupt:
            session.say("interrupted: --resume goes on from here")
            return 130
        finally:
            session.close()
    print(report.tables(results, with_targets=True))
    return int(any("failed" in run for runs in results["runs"].values() for run in runs))


if __name__ == "__main__":
    sys.exit(main())
