"""One run of the benchmark: the clusters that are up, the client processes, and the results so far.

The results are saved after every measurement, and one that fails is recorded and does not end the run.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.bench.processes import forget_peak
from tests.bench.systems import SYSTEMS

ROOT = Path(__file__).parents[2]
_WARM_SHARE = 0.1


@dataclass(frozen=True)
class Scale:
    runs: int = 3
    seconds: float = 2.0
    trial_seconds: float = 1.0
    warm_seconds: float = 240.0  # At most.
    latency_seconds: float = 4.0
    partitions: int = 1000
    consumers: int = 200
    stored_records: int = 200_000  # Of 1 KiB; the larger log has ten times as many.
    saturation_seconds: float = 180.0
    lone_writes: int = 1000


QUICK = Scale(1, 0.3, 0.0, 0.0, 0.5, 30, 10, 4000, 2.0, 50)


class Job:
    def __init__(self, name, python=sys.executable, **arguments):
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115  # Closed on leaving the block.
        command = [python, "-m", "tests.bench.jobs", name, json.dumps(arguments)]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command, cwd=ROOT, stdin=pipe, stdout=pipe, stderr=self._errors, text=True, start_new_session=True
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self._process, self._errors:
            self._process.kill()

    def await_ready(self):
        if not self._process.stdout.readline():
            self._fail()

    def result(self, seconds=180):
        """Closes the job's stdin, and waits for its end."""
        said = self._process.communicate(timeout=seconds)[0]
        if self._process.returncode:
            self._fail()
        return json.loads(said.splitlines()[-1])

    def _fail(self):
        self._errors.seek(0)
        raise RuntimeError(" | ".join(self._errors.read().strip().splitlines()[-3:]) or "the client died")


def run_job(name, **arguments):
    with Job(name, **arguments) as job:
        return job.result(180 + arguments.get("seconds", 0))


@contextmanager
def usage(system, into, prefix=""):
    """Notes the CPU time of all the brokers, and the peak memory of the largest."""
    for pid in system.pids():
        forget_peak(pid)
    before, compiling = system.cpu_seconds(), system.compiler_seconds()
    yield
    if system.name == "kafka":
        into[f"{prefix}compiler_cpu_s"] = system.compiler_seconds() - compiling
    into[f"{prefix}broker_cpu_s"] = system.cpu_seconds() - before
    into[f"{prefix}peak_mib"] = max(system.peaks_mib())


class Session:
    def __init__(self, path, results, scale, systems, directory, resume, baseline=None):
        self.results = results
        self.scale = scale
        self.directory = directory
        self._path = path
        self._systems = systems
        self._resume = resume
        self._options = {"baseline": {"environment": baseline}}
        self._running = {}
        self._numbers = itertools.count()
        self._began = time.monotonic()

    def say(self, message):
        minutes, seconds = divmod(round(time.monotonic() - self._began), 60)
        print(f"{minutes:2}:{seconds:02} {message}", file=sys.stderr, flush=True)

    def prepare(self, name, brokers, **options):
        """A system that has not been started, and that the caller must close."""
        system = SYSTEMS[name](self.directory / f"{name}-{next(self._numbers)}", brokers, **options)
        if system.version and (known := self.results["versions"].setdefault(name, system.version)) != system.version:
            system.close()
            raise SystemExit(f"the results are of {name} {known}, and this is {system.version}: pass --fresh")
        return system

    def system(self, name, brokers):
        """Clusters of one size stay up and idle while another is measured, so that a JVM stays warm."""
        self.close(lambda system: system.brokers != brokers)
        if name not in self._running:
            self.say(f"starting {name} with {brokers} broker(s)")
            system = self._running[name] = self.prepare(name, brokers, **self._options.get(name, {}))
            system.start()
            if name == "kafka" and self.scale.warm_seconds:
                self._warm(system)
        return self._running[name]

    def _warm(self, system):
        """Repeats every kind of work until the JVM's compilers have little left to do."""
        began, share = time.monotonic(), 1.0
        while share > _WARM_SHARE and time.monotonic() - began < self.scale.warm_seconds:
            cpu, compiling = system.cpu_seconds(), system.compiler_seconds()
            with system.topic() as topic:
                where = {"client": system.client, "address": system.address(), "topic": topic}
                with (
                    Job("listen", **where, count=10_000, skip=0) as listener,
                    Job("pace", **where, settings={"linger": 0.001}, rate=1000, count=10_000) as pacer,
                ):
                    listener.await_ready()
                    pacer.result(), listener.result()
            for size, settings in ((100, {"linger": 0, "batch_bytes": 2000}), (100, {"linger": 0.1}), (10_240, {})):
                with system.topic() as topic:
                    where["topic"] = topic
                    sent = run_job("write", **where, size=size, settings=settings, seconds=2)
                    run_job("read", **where, expected=sent["tally"], with_keys=True)
            share = (system.compiler_seconds() - compiling) / (system.cpu_seconds() - cpu)
            self.say(f"warming {system.name}: its compilers took {share:.0%} of its CPU time")

    def close(self, chosen=lambda system: True):
        for name, system in list(self._running.items()):
            if chosen(system):
                self._running.pop(name).close()

    def settle(self):
        """Waits, within reason, for what the last measurement left behind: compiling, deleting, writing back."""
        for _ in range(round(self.scale.seconds * 10)):
            before = sum(system.cpu_seconds() for system in self._running.values())
            time.sleep(0.2)
            if sum(system.cpu_seconds() for system in self._running.values()) - before < 0.05:
                break
        os.sync()

    def best(self, key, candidates, score):
        """The settings with the highest score over two short trials each, the second time in reverse order."""
        chosen = self.results["settings"]
        if not self.scale.trial_seconds or len(candidates) == 1:
            return candidates[0]
        if key not in chosen:
            first, second = [score(one) for one in candidates], [score(one) for one in reversed(candidates)]
            scores = [(one + other) / 2 for one, other in zip(first, reversed(second), strict=True)]
            chosen[key] = candidates[scores.index(max(scores))]
            self.say(f"{key}: chose {chosen[key]} from scores {[round(score, 1) for score in scores]}")
        return chosen[key]

    def alternate(self, measurements, runs=None):
        """Takes each measurement once, then each again. Keys are WORK/BROKERS/SYSTEM."""
        wanted = {key: measure for key, measure in measurements.items() if key.split("/")[2] in self._systems}
        taken = self.results["runs"]
        for key in wanted:
            taken[key] = [run for run in taken.get(key, []) if self._resume and "failed" not in run]
            if not taken[key] and not self._resume:
                self.results["settings"].pop(key, None)
        for number in range(runs or self.scale.runs):
            for key, measure in wanted.items():
                if len(taken[key]) <= number:
                    taken[key].append(self._take(key, measure))
                    self.save()

    def _take(self, key, measure):
        try:
            run = {name: float(f"{value:.5g}") for name, value in measure().items() if name != "tally"}
        except Exception as error:
            run = {"failed": f"{type(error).__name__}: {error}".replace(str(self.directory), "")[-600:]}
            self.close(lambda system: system.name == key.split("/")[2])  # It may be in any state.
        self.say(f"{key}: " + " ".join(f"{name}={value}" for name, value in run.items()))
        return run

    def save(self):
        staged = self._path.with_suffix(".next")
        staged.parent.mkdir(parents=True, exist_ok=True)
        staged.write_text(json.dumps(self.results, indent=1) + "\n")
        staged.replace(self._path)
