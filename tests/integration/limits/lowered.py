"""Reaching limits quickly: a real broker with some of them lowered, batches to fill it, and the memory it holds."""

import json
import sys
import time
from pathlib import Path

import pytest

from skidway.wire.batch import seal_batch
from skidway.wire.records import encode_record

_LAUNCHER = """
import importlib, json, sys
for name, value in json.loads(sys.argv.pop(1)).items():
    module, _, constant = name.rpartition(".")
    module = importlib.import_module("skidway." + module)
    getattr(module, constant)
    setattr(module, constant, value)
from skidway.broker.commands.main import main
main()
"""

MIB = 1024 * 1024
needs_proc = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads a process's memory from /proc")


def program(limits, prelude=""):
    """Stands in for `skidway`. `limits` has new values by dotted name, without the leading `skidway.`."""
    return [sys.executable, "-P", "-c", prelude + _LAUNCHER, json.dumps(limits)]


def peak_memory(pid):
    (line,) = (line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024


def batch_of(value, headers=(), **options):
    now_ms = time.time_ns() // 1_000_000
    return seal_batch(encode_record(0, 0, None, value, headers), 1, now_ms, now_ms, **options)
