"""The README's first command. `make test-compiled` runs this, once it has built what `make run` starts."""

import json
import os
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

from skidway.broker.testing._ports import reserve_port
from tests.integration.broker.serving import SKIDWAY, clean_environment
from tests.waiting import wait_for

ROOT = Path(__file__).parents[2]


def three_ports(stack):
    """The first of three ports in a row, each reserved as `reserve_port` does it."""
    while True:
        host, first = stack.enter_context(reserve_port()).getsockname()
        with suppress(OSError):
            for port in (first + 1, first + 2):
                stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind((host, port))
                socket.create_server((host, port)).close()
            return first


def test_make_run_starts_three_compiled_brokers_that_carry_a_file(tmp_path):
    log, file = tmp_path / "run.log", ROOT / "docs" / "performance.json"
    with ExitStack() as stack, open(log, "wb") as output:
        port = three_ports(stack)
        environment = clean_environment(SKIDWAY_BOOTSTRAP=f"127.0.0.1:{port}", MAKEFLAGS="")

        def skidway(*arguments):
            return subprocess.check_output([SKIDWAY, *map(str, arguments)], env=environment, timeout=60)

        command = ["make", "run", f"ARGS=--port {port}"]
        make = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output, env=environment, process_group=0)
        try:
            wait_for(lambda: "Ctrl-C stops" in log.read_text() or make.poll() is not None, "make run to start")
            assert ", compiled build." in log.read_text()
            assert len(json.loads(skidway("cluster", "status", "--json"))["brokers"]) == 3
            skidway("topic", "create", "lines", "--partitions", 1)
            skidway("produce", "lines", file, "--format", "lines")
            assert skidway("consume", "lines", "--to-end").splitlines() == file.read_bytes().splitlines()
        finally:
            os.killpg(make.pid, signal.SIGINT)
            make.wait(60)
