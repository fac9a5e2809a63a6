"""Measures Skidway beside Apache Kafka and NATS JetStream. docs/performance.md describes the method."""

import argparse
import json
import os
import platform
import signal
import sys
import tempfile
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from skidway.broker.version import IS_COMPILED
from tests.bench import report, rows, scaling
from tests.bench.session import QUICK, ROOT, Scale, Session

# In the order in which they run, with the names that select each. A row also selects what it is compared with.
STEPS = (
    (rows.send, "1 2 3"),
    (rows.bulk, "2 10 partitions"),
    (rows.large, "4 9"),
    (rows.same_client, "5"),
    (rows.latency, "6"),
    (rows.failover, "7"),
    (rows.launch, "8"),
    (partial(rows.send, brokers=1), "1s 2s 3s"),
    (partial(rows.bulk, brokers=1), "2s"),
    (partial(rows.large, brokers=1), "4s"),
    (scaling.data, "data"),
    (scaling.partitions, "partitions"),
    (scaling.consumers, "consumers"),
    (scaling.old_reader, "old-reader"),
    (scaling.saturation, "saturation"),
)
NAMES = sorted({name for _, names in STEPS for name in names.split()}, key=lambda name: (len(name), name))
SYSTEMS = ["skidway", "kafka", "nats"]


def _some_of(known):
    def parse(text):
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return text.split(",")

    return parse


def _hardware():
    models = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    processor = models[0].partition(": ")[2] if models else platform.machine()
    return f"{len(os.sched_getaffinity(0))} cores ({processor}), {memory:.0f} GiB of memory, Linux"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    add = parser.add_argument
    add("--rows", type=_some_of(NAMES), default=NAMES, help=f"some of {','.join(NAMES)}; 1s is row 1 on one broker")
    add("--systems", type=_some_of(SYSTEMS), default=SYSTEMS, help=f"some of {','.join(SYSTEMS)}")
    add("--resume", action="store_true", help="keep the runs that succeeded, and take only the rest")
    add("--quick", action="store_true", help="a tiny scale, which shows that it works and measures nothing")
    add("--runs", type=int, help="how often to take each measurement (3)")
    add("--seconds", type=float, help="the length of each write at full speed (2)")
    add("--results", type=Path, help="the JSON file (docs/performance.json; with --quick, build/quick.json)")
    add("--directory", type=Path, help="where the brokers keep their data (the temporary directory)")
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("it reads CPU time and memory from /proc, so it needs Linux")

    given = {name: value for name in ("runs", "seconds") if (value := getattr(options, name))}
    scale = replace(QUICK if options.quick else Scale(), **given)
    path = options.results or ROOT / ("build/quick.json" if options.quick else "docs/performance.json")
    results = json.loads(path.read_text()) if path.exists() else {"versions": {}, "settings": {}, "runs": {}}
    results |= {"hardware": _hardware(), "scale": asdict(scale), "compiled": IS_COMPILED}
    results["versions"] |= {name: version(name) for name in ("skidway", "grpcio", "confluent-kafka", "nats-py")}
    results["versions"]["python"] = platform.python_version()

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # So that the brokers are stopped.
    with tempfile.TemporaryDirectory(prefix="skidway-bench-", dir=options.directory) as directory:
        session = Session(path, results, scale, options.systems, Path(directory).absolute(), options.resume)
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
