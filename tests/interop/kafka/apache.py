"""A real Apache Kafka on loopback, and its command-line tools, from the jars that pom.xml names.

    with ApacheKafka(directory, nodes=3) as kafka:
        run_tool("TopicCommand", "--bootstrap-server", kafka.kafka_address, "--list")

Needs Java 17 and Maven. The jars are fetched on first use, into the user's cache directory.
"""

import base64
import hashlib
import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from functools import cache
from pathlib import Path

from skidway.broker.testing._ports import reserve_port
from tests.waiting import wait_for

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "skidway-tests"
QUICK_START = ("-Xmx256m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")
"""JVM options for short runs on a small machine. A benchmark must pass its own: these halve Kafka's speed, or worse."""

KAFKA, CONNECT = (Path(__file__).with_name(name) for name in ("pom.xml", "connect.pom.xml"))

_COPY = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"
_START_SECONDS = 120


@cache
def jars(pom=KAFKA):
    """The directory that holds them."""
    directory = CACHE / f"kafka-{hashlib.sha256(pom.read_bytes()).hexdigest()[:12]}"
    if not directory.exists():
        for program in ("java", "mvn"):
            if shutil.which(program) is None:
                raise RuntimeError(f"{program} is not on the PATH: install Java 17 or later, and Maven")
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as work:  # So that a broken download leaves nothing.
            shutil.copy(pom, Path(work, "pom.xml"))
            command = ["mvn", "--quiet", "--batch-mode", _COPY, "-DincludeScope=runtime", "-DoutputDirectory=jars"]
            subprocess.run(command, cwd=work, check=True, env={"MAVEN_OPTS": " ".join(QUICK_START), **os.environ})
            if not directory.exists():
                Path(work, "jars").rename(directory)
    return directory


def java(main, *arguments, jvm=QUICK_START, log_level="warn", pom=KAFKA):
    """The command that runs a class or a source file. A bare name is that of a class in org.apache.kafka.tools."""
    main = str(main) if "." in str(main) else f"org.apache.kafka.tools.{main}"
    logging = f"-Dorg.slf4j.simpleLogger.defaultLogLevel={log_level}"
    return ["java", *jvm, logging, "-cp", f"{jars(pom)}/*", main, *map(str, arguments)]


def run_tool(main, *arguments, timeout=120, **options):
    """What it printed on stdout."""
    done = subprocess.run(java(main, *arguments, **options), capture_output=True, text=True, timeout=timeout)
    if done.returncode:
        raise RuntimeError(f"{main} exited with status {done.returncode}:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def write_properties(path, settings):
    path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    return path


class ApacheKafka:
    """Nodes that are each a broker and a controller. `settings` override Kafka's server properties."""

    def __init__(self, directory, nodes=1, settings=None, jvm=QUICK_START):
        self._directory = Path(directory)
        self._jvm = jvm
        self._reserved = {node: (reserve_port(), reserve_port()) for node in range(1, nodes + 1)}
        self._settings = settings or {}
        self.processes = {}
        """By node id, from 1."""
        self.addresses = {node: self._address(node, 0) for node in self._reserved}
        self.kafka_address = ",".join(self.addresses.values())

    def __enter__(self):
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            cluster_id = base64.urlsafe_b64encode(b"\0" + uuid.uuid4().bytes[1:]).decode().rstrip("=")
            for node in self.addresses:
                config = write_properties(self._file(node, "properties"), self._properties(node))
                run_tool("kafka.tools.StorageTool", "format", "--cluster-id", cluster_id, "--config", config)
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for node in list(self.processes):
            self.kill(node)
        for reservations in self._reserved.values():
            for reservation in reservations:
                reservation.close()

    def start(self):
        """Start the nodes that are down, and return once each answers."""
        down = [node for node in self.addresses if node not in self.processes]
        for node in down:
            with self._file(node, "log").open("ab") as log:
                command = java("kafka.Kafka", self._file(node, "properties"), jvm=self._jvm)
                self.processes[node] = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        for node in down:
            self._await(node)

    def kill(self, node):
        """As `kill -9`."""
        process = self.processes.pop(node)
        process.kill()
        process.wait()

    def log(self, node):
        return self._file(node, "log").read_text(errors="replace")

    def _await(self, node):
        def answers():
            assert self.processes[node].poll() is None, "it has exited"
            return _answers(self.addresses[node])

        try:
            wait_for(answers, "an answer", _START_SECONDS)
        except AssertionError as error:
            raise RuntimeError(f"Kafka node {node} did not start:\n{self.log(node)[-3000:]}") from error

    def _address(self, node, which):
        return f"127.0.0.1:{self._reserved[node][which].getsockname()[1]}"

    def _file(self, node, kind):
        return self._directory / f"node-{node}.{kind}"

    def _properties(self, node):
        replicas = min(3, len(self.addresses))
        return {
            "process.roles": "broker,controller",
            "node.id": node,
            "controller.quorum.voters": ",".join(f"{other}@{self._address(other, 1)}" for other in self.addresses),
            "listeners": f"PLAINTEXT://{self.addresses[node]},CONTROLLER://{self._address(node, 1)}",
            "advertised.listeners": f"PLAINTEXT://{self.addresses[node]}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "PLAINTEXT",
            "log.dirs": self._directory.absolute() / f"node-{node}",
            "default.replication.factor": replicas,
            "min.insync.replicas": 2 if replicas == 3 else 1,
            "offsets.topic.replication.factor": replicas,
            "offsets.topic.num.partitions": 12,
            "group.initial.rebalance.delay.ms": 0,
            "log.cleaner.dedupe.buffer.size": 8 * 2**20,  # The default alone takes half of a small heap.
        } | self._settings


def _answers(address):
    """Kafka accepts connections before it serves them, so this waits for a reply to ApiVersions."""
    host, port = address.split(":")
    try:
        with socket.create_connection((host, int(port)), timeout=2) as connection:
            connection.sendall(bytes.fromhex("0000000a 0012 0000 00000001 ffff"))
            return bool(connection.recv(4))
    except OSError:
        return False
