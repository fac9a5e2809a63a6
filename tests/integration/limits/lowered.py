"""Reaching limits quickly: a real broker with some of them lowered, batches to fill it, and the memory it holds."""

import json
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from skidway.broker.testing._ports import reserve_port
from skidway.wire.batch import seal_batch
from skidway.wire.records import encode_record
from tests.chaos.servers import Server
from tests.waiting import wait_for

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


@contextmanager
def one_broker(directory, prelude="", limits=None, flags=()):
    """A broker with all its ports open."""
    with ExitStack() as stack:
        address, kafka, http = (f"127.0.0.1:{stack.enter_context(reserve_port()).getsockname()[1]}" for _ in range(3))
        flags = ["serve", "--kafka-listen", kafka, "--http-listen", http, *flags]
        server = Server(1, address, directory, [*program(limits or {}, prelude), *flags])
        server.kafka_address, server.http_address = kafka, http
        stack.callback(server.discard)
        server.launch()
        wait_for(lambda: "serving Kafka clients" in server.log(), "the broker to listen")
        yield server
        server.check_alive()
        server.check_log()


def peak_memory(pid):
    (line,) = (line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024


def batch_of(value, headers=(), **options):
    now_ms = time.time_ns() // 1_000_000
    return seal_batch(encode_record(0, 0, None, value, headers), 1, now_ms, now_ms, **options)
