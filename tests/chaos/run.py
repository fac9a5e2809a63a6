"""Runs `skidway verify` against real brokers under random faults. `make chaos` runs this; `--help` lists the options.

A run passes if verify passes, no broker exits by itself or logs a traceback, and the replicas end up identical.
The seed fixes the faults, their targets and their lengths. What each one interrupts is up to the machine.
"""

import argparse
import json
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from tests.chaos import sickness
from tests.chaos.faults import CLOCK_FAULTS, DISK_FAULTS, NETWORK_FAULTS, PROCESS_FAULTS, RETENTION_FAULTS
from tests.chaos.namespaces import Network, why_unavailable
from tests.chaos.servers import CLIENT, Servers
from tests.integration.broker.serving import clean_environment
from tests.waiting import wait_for

TOPIC = "chaos"
FEATURES = {
    "transactions": "-copy",
    "queue": ".dead",
}  # With the suffix of the second topic that each one's check makes.
_SEGMENT_BYTES = 512 * 1024  # Small, so that faults meet segments as they roll.


@dataclass(frozen=True)
class Plan:
    seed: int
    kinds: tuple
    seconds: float = 0
    faults: int = 0
    """The run goes on until it has had both this many faults and `seconds`."""
    shortest_hold: float = 0
    longest_hold: float = 12
    rate: int = 2000
    brokers: int = 3
    features: tuple = ()
    """Each has a `verify` of its own beside the plain one, at a quarter of the rate."""


@dataclass(frozen=True)
class Result:
    seconds: float
    faults: Counter
    records: int
    report: dict
    feature_reports: dict


def run(plan, directory):
    with ExitStack() as stack:
        network = None
        if set(plan.kinds) & set(NETWORK_FAULTS):
            network = stack.enter_context(Network([*range(1, plan.brokers + 1), CLIENT]))
        sickly, all_ports = (
            not set(plan.kinds).isdisjoint(kinds) for kinds in (CLOCK_FAULTS + DISK_FAULTS, RETENTION_FAULTS)
        )
        servers = stack.enter_context(Servers(directory, plan.brokers, network, sickly=sickly, all_ports=all_ports))
        created = servers.run(
            "topic", "create", TOPIC, "--partitions", 6, "--config", f"segment.bytes={_SEGMENT_BYTES}"
        )
        assert created.returncode == 0, created.stderr
        verifiers = {TOPIC: stack.enter_context(_verifying(servers, directory, TOPIC, plan.rate))}
        for name in plan.features:
            options = f"--{name}", "--config", f"segment.bytes={_SEGMENT_BYTES}", "--timeout", "60s"
            verifiers[name] = stack.enter_context(_verifying(servers, directory, name, plan.rate // 4, *options))

        def check():
            servers.check()
            for name, verify in verifiers.items():
                assert verify.poll() is None, f"verify ended early:\n{(directory / f'{name}.log').read_text()[-3000:]}"

        def is_writing(name):
            """A command that finds no broker at its start gives up at once."""
            check()
            has_begun = "Writing to topic" in (directory / f"{name}.log").read_text()
            return has_begun and any(p["high_watermark"] for p in servers.wait_until_in_sync(name))

        for name in plan.features:
            wait_for(lambda name=name: is_writing(name), f"verify --{name} to begin")
        _wait_for_progress(servers, check)
        began = time.monotonic()
        faults = _inflict(plan, servers, check)
        _wait_for_progress(servers, check)
        seconds = time.monotonic() - began

        for verify in verifiers.values():
            verify.send_signal(signal.SIGINT)
        reports = {name: _report(directory, name, verify.wait(120 + seconds)) for name, verify in verifiers.items()}
        for name in plan.features:
            for topic in (name, name + FEATURES[name]):
                servers.wait_until_identical(topic)
        records = sum(p["high_watermark"] for p in servers.wait_until_identical(TOPIC))
        for server in servers.nodes.values():
            server.stop()
        servers.check()
        return Result(seconds, faults, records, reports.pop(TOPIC), reports)


def _report(directory, name, status):
    report, notes = (directory / f"{name}.json").read_text(), (directory / f"{name}.log").read_text()
    assert status == 0 and "Traceback" not in notes, (
        f"verify of {name} exited with {status}:\n{report}\n{notes[-3000:]}"
    )
    return json.loads(report)


def _inflict(plan, servers, check):
    rng, began, done, deck = random.Random(plan.seed), time.monotonic(), Counter(), []
    while done.total() < plan.faults or time.monotonic() - began < plan.seconds:
        # Dealt from a shuffled deck, so that even a short run has every kind.
        deck = deck or rng.sample(plan.kinds, len(plan.kinds))
        fault, nodes = deck.pop(), rng.sample(sorted(servers.nodes), plan.brokers)
        length = plan.shortest_hold + (plan.longest_hold - plan.shortest_hold) * rng.random() ** 1.5
        done[fault.__name__] += 1
        print(f"{datetime.now(UTC):%T.%f} fault {done.total()}: {fault.__name__} {nodes} {length:.1f} s", flush=True)
        fault(servers, nodes, lambda share=1, length=length: time.sleep(length * share))
        check()
        # Were there always a next fault, a restart would hide a broker or a client that is stuck.
        if rng.random() < 0.4:
            _wait_for_progress(servers, check)
        else:
            time.sleep(rng.uniform(0, plan.longest_hold / 4))
    return done


def _wait_for_progress(servers, check):
    """Until every replica is in sync and every partition has committed more records."""
    before = [p["high_watermark"] for p in servers.wait_until_in_sync(TOPIC)]

    def advanced():
        check()
        return all(p["high_watermark"] > old for p, old in zip(servers.wait_until_in_sync(TOPIC), before, strict=True))

    wait_for(advanced, "writes to reach every partition")


@contextmanager
def _verifying(servers, directory, topic, rate, *options):
    command = servers.command("verify", "--topic", topic, "--duration", "1000h", "--rate", rate, "--json", *options)
    with (directory / f"{topic}.json").open("wb") as report, (directory / f"{topic}.log").open("wb") as notes:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=report, stderr=notes, env=clean_environment()
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.run", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.SystemRandom().randrange(10**6))
    parser.add_argument("--minutes", type=float, default=15, help="the least length of the run (15)")
    parser.add_argument("--faults", type=int, default=100, help="the least number of faults (100)")
    parser.add_argument("--rate", type=int, default=2000, help="records a second (2000)")
    parser.add_argument("--brokers", type=int, choices=(3, 5), default=3)
    parser.add_argument(
        "--features", nargs="*", choices=FEATURES, default=list(FEATURES), help="what else to verify meanwhile (all)"
    )
    parser.add_argument("--no-network", action="store_true", help="leave out the faults that need root")
    parser.add_argument("--keep", action="store_true", help="keep the data and logs after a pass too")
    options = parser.parse_args()
    if not options.no_network and (reason := why_unavailable()):
        parser.error(f"{reason}. To run without them, pass --no-network")
    if reason := sickness.why_unavailable():
        parser.error(reason)
    kinds = PROCESS_FAULTS + CLOCK_FAULTS + DISK_FAULTS + RETENTION_FAULTS
    kinds += () if options.no_network else NETWORK_FAULTS
    plan = Plan(
        options.seed,
        kinds,
        options.minutes * 60,
        options.faults,
        rate=options.rate,
        brokers=options.brokers,
        features=tuple(options.features),
    )

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # So that brokers and namespaces are removed.
    directory = Path(tempfile.mkdtemp(prefix="skidway-chaos-"))
    print(f"seed {plan.seed}; data and logs are in {directory}, and stay there if the run fails", flush=True)
    result = run(plan, directory)
    print(f"\npassed: seed {plan.seed}, {result.seconds:.0f} s, {plan.brokers} brokers, identical replicas")
    print(f"records: {result.records:,}\nfaults: {result.faults.total()}")
    for kind in kinds:
        print(f"  {kind.__name__:<32}{result.faults[kind.__name__]:>4}")
    print("verify:", json.dumps(result.report, indent=2))
    for name, report in result.feature_reports.items():
        print(f"verify --{name}:", json.dumps(report, indent=2))
    if not options.keep:
        shutil.rmtree(directory)


if __name__ == "__main__":
    main()
