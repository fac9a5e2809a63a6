"""`skidway dev`."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from skidway.broker.commands import settings
from skidway.broker.commands.ports import check_port
from skidway.broker.config import Address, NodeError
from skidway.broker.testing import Broker, Cluster
from skidway.broker.version import IS_COMPILED, VERSION
from skidway.client.cli.errors import CommandFailed, UsageError
from skidway.client.cli.output import note

_DEFAULT_PORT = 7400
_DEFAULT_KAFKA_PORT = 9092
_DEFAULT_HTTP_PORT = 8400
_MAX_BROKERS = 15
_RESTART_SECONDS = 5
_NOT_COMPILED = """pure Python build.
It is several times slower with small records. The compiled build takes a C compiler and Python's headers,
and an install that is not editable. `SKIDWAY_COMPILE=1 pip install .` shows what is missing"""


class _DevCluster(Cluster):
    """On consecutive ports, with warnings on the terminal."""

    def __init__(
        self, directory: Path, brokers: int, port: int, kafka_port: int | None, http_port: int | None, partitions: int
    ) -> None:
        self._port = port
        self._kafka_port = kafka_port
        self._http_port = http_port
        super().__init__(directory, brokers, default_partitions=partitions, direct=True)

    def _address(self, node: int) -> str:
        address = Address("127.0.0.1", self._port + node - 1)
        check_port(address, "--port")
        return str(address)

    def _http_address(self, node: int) -> str:
        if self._http_port is None and self._port != _DEFAULT_PORT:
            return self._free_address()
        address = Address("127.0.0.1", (self._http_port or _DEFAULT_HTTP_PORT) + node - 1)
        try:
            check_port(address, "--http-port")
        except NodeError:
            if self._http_port is not None:
                raise
            return self._free_address()
        return str(address)

    def _kafka_address(self, node: int) -> str:
        address = Address("127.0.0.1", (self._kafka_port or _DEFAULT_KAFKA_PORT) + node - 1)
        try:
            check_port(address, "--kafka-port")
        except NodeError:
            if self._kafka_port is not None:
                raise
            note(f"{address} is in use, so broker {node} takes another port for Kafka clients.")
            return self._free_address()
        return str(address)

    def _broker(self, settings: dict[str, str]) -> Broker:
        return Broker({**settings, "log-level": "warning"}, None, self._has_quorum)


def dev(
    *,
    brokers: int = 1,
    data_dir: Path | None = None,
    port: int = _DEFAULT_PORT,
    kafka_port: int | None = None,
    http_port: int | None = None,
    default_partitions: int = 1,
) -> None:
    """Run a cluster on this machine until Ctrl-C. Topics are created on first use.

    Parameters
    ----------
    brokers
        How many brokers to run, each in its own process.
    data_dir
        Keep the data here. Without it, the data is deleted on exit.
    port
        The first broker's port; the others take the next ones.
    kafka_port
        The same for Kafka clients. Default: 9092
    http_port
        The same for the console and the metrics. Default: 8400, or a free port
    default_partitions
        The partitions of a new topic for which no number is given.
    """
    if not 1 <= brokers <= _MAX_BROKERS:
        raise UsageError(f"--brokers is {brokers}: use 1 to {_MAX_BROKERS}")
    for flag, first in (("--port", port), ("--kafka-port", kafka_port), ("--http-port", http_port)):
        if first is not None and not 1 <= first <= 65536 - brokers:
            raise UsageError(f"{flag} is {first}: use 1 to {65536 - brokers}")
    if abs((kafka_port or _DEFAULT_KAFKA_PORT) - port) < brokers:
        raise UsageError(f"the ports from --port {port} overlap those for Kafka clients: choose another --kafka-port")
    if http_port is not None and min(abs(http_port - p) for p in (port, kafka_port or _DEFAULT_KAFKA_PORT)) < brokers:
        raise UsageError(f"the ports from --http-port {http_port} overlap those for clients: choose another")
    try:
        settings.default_partitions(str(default_partitions))
    except NodeError as error:
        raise UsageError(str(error)) from None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), ExitStack() as stack:
            directory = data_dir or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="skidway-dev-")))
            cluster = _DevCluster(directory, brokers, port, kafka_port, http_port, default_partitions)
            stack.enter_context(cluster)
            print(_welcome(cluster, data_dir, port), flush=True)
            _watch(cluster)
    except (NodeError, RuntimeError) as error:
        raise CommandFailed(str(error)) from None


def _watch(cluster: Cluster) -> None:
    while True:
        time.sleep(0.2)
        if down := [str(node) for node, broker in cluster.nodes.items() if broker.pid is None]:
            note(f"Broker {', '.join(down)} is down; starting it again in {_RESTART_SECONDS} s.")
            time.sleep(_RESTART_SECONDS)
            cluster.start()
            note("Running again: " + ", ".join(f"broker {n} (pid {b.pid})" for n, b in cluster.nodes.items()) + ".")


def _welcome(cluster: Cluster, data_dir: Path | None, port: int) -> str:
    steps = [
        "skidway topic create orders --partitions 6",
        "echo hello | skidway produce orders",
        "skidway consume orders --to-end",
        "skidway cluster status",
    ]
    if port != _DEFAULT_PORT:
        steps.insert(0, f"export SKIDWAY_BOOTSTRAP={cluster.address}")
    activate = Path(sys.prefix, "bin", "activate")
    if activate.exists() and shutil.which("skidway") != str(activate.with_name("skidway")):
        inside = activate.is_relative_to(Path.cwd())
        steps.insert(0, f". {shlex.quote(os.path.relpath(activate) if inside else str(activate))}")
    return "\n".join(
        [
            f"Skidway is running: version {VERSION}, {'compiled build' if IS_COMPILED else _NOT_COMPILED}.\n",
            *(
                f"  broker {node}   gRPC {b.address}   Kafka {b.kafka_address}   console {b.console_url}   pid {b.pid}"
                for node, b in cluster.nodes.items()
            ),
            f"\nData is kept in {data_dir}." if data_dir else "\nData is deleted on exit; --data-dir keeps it.",
            "Ctrl-C stops the cluster. In another terminal, try:\n",
            *(f"  {step}" for step in steps),
            "",
        ]
    )
