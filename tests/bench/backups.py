"""`skidway backup` and `skidway restore` of 10 KiB records, beside writing and reading the same records."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

from tests.bench.session import run_job

_SIZE = 10_240
_SETTINGS = {"linger": 0.005, "batch_bytes": 1_000_000}
_MEASURED = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def _command(system, *words):
    """Its seconds and its peak memory. A child starts with its parent's peak, so the parent is a small process."""
    program, began = Path(sys.executable).with_name("skidway"), time.monotonic()
    line = [sys.executable, "-S", "-c", _MEASURED, program, *words, "--bootstrap", system.address()]
    done = subprocess.run(line, capture_output=True, text=True, timeout=600)
    if done.returncode:
        raise RuntimeError(done.stderr.splitlines()[0])
    return time.monotonic() - began, int(done.stdout) / 1024


def rows(session):
    def measure():
        system, place = session.system("skidway", 3), session.directory / "backup"
        with system.topic() as topic:
            where = {"client": system.client, "address": system.address(), "topic": topic}
            records = round(session.scale.seconds * 75_000)
            written = run_job("write", **where, size=_SIZE, settings=_SETTINGS, records=records)
            megabytes = written["tally"][0] * _SIZE / 1e6
            session.settle()
            read = run_job("read", **where, expected=written["tally"], with_keys=False)
            backup_s, backup_mib = _command(system, "backup", place, "--topic", topic)
        session.settle()
        restore_s, restore_mib = _command(system, "restore", place)
        run_job("read", **where, expected=written["tally"], with_keys=True)
        system.delete_topic(topic)
        shutil.rmtree(place)
        session.settle()
        return {
            "write_mb_per_s": written["mb_per_s"],
            "read_mb_per_s": read["per_s"] * _SIZE / 1e6,
            "backup_mb_per_s": megabytes / backup_s,
            "restore_mb_per_s": megabytes / restore_s,
            "peak_mib": max(backup_mib, restore_mib),
        }

    session.alternate({"backup/3/skidway": measure})
