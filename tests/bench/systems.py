"""The systems behind one interface, each started as its own documentation says, on loopback."""

import asyncio
import json
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

from skidway.broker.testing._ports import reserve_port
from skidway.client import Admin
from tests.bench.processes import Server, compiler_seconds, cpu_seconds, peak_mib, wait_for
from tests.interop.kafka import apache

# Those of kafka-server-start.sh and kafka-run-class.sh.
JVM_OPTIONS = (
    *("-Xms1g", "-Xmx1g", "-server", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20"),
    *("-XX:InitiatingHeapOccupancyPercent=35", "-XX:+ExplicitGCInvokesConcurrent", "-XX:MaxInlineLevel=15"),
)


class System:
    """Making one prepares its files; `start` launches it."""

    name = ""
    client = ""  # The driver of its own Python client.
    python = sys.executable  # Runs its clients.

    def __init__(self, directory, brokers):
        self.directory = directory
        self.brokers = brokers
        self.nodes = {}
        self.version = ""
        self._reservations = ExitStack()
        directory.mkdir(parents=True)

    def _ports(self):
        numbers = range(1, self.brokers + 1)
        return {n: self._reservations.enter_context(reserve_port()).getsockname()[1] for n in numbers}

    def _add(self, number, port, *command):
        self.nodes[number] = Server(command, port, self.directory / f"{number}.log")

    def address(self, client=None):
        return ",".join(f"127.0.0.1:{node.port}" for node in self.nodes.values())

    def start(self):
        """Launches the nodes that are down, and returns once they are all members."""
        down = [node for node in self.nodes.values() if node.pid is None]
        for node in down:
            node.launch()
        for node in down:
            node.await_port(step=0.005 if self.brokers == 1 else 0.1)  # Only the launch of one is ever timed.
        if self.brokers > 1:
            wait_for(self.is_whole, f"{self.name}'s cluster to form")

    def close(self):
        for node in self.nodes.values():
            node.kill()
        self._reservations.close()
        shutil.rmtree(self.directory)

    def pids(self):
        return [node.pid for node in self.nodes.values() if node.pid is not None]

    def cpu_seconds(self):
        return sum(map(cpu_seconds, self.pids()))

    def peaks_mib(self):
        return [peak_mib(pid) for pid in self.pids()]

    def compiler_seconds(self):
        return sum(map(compiler_seconds, self.pids()))

    @contextmanager
    def topic(self, partitions=6, config=None):
        name = f"t{uuid.uuid4().hex[:12]}"
        self.create_topic(name, partitions, config or {})
        try:
            yield name
        finally:
            if len(self.pids()) == self.brokers:
                self.delete_topic(name)


class Skidway(System):
    name = client = "skidway"
    direct = True

    def __init__(self, directory, brokers, kafka_port=True):
        super().__init__(directory, brokers)
        ports, self._kafka_ports = self._ports(), self._ports()
        direct_ports = self._ports() if self.direct else None
        voters = ",".join(f"{n}@127.0.0.1:{port}" for n, port in ports.items())
        for n, port in ports.items():
            self._add(
                *(n, port, Path(self.python).with_name("skidway"), "serve", "--data-dir", directory / str(n)),
                *("--listen", f"127.0.0.1:{port}", "--node-id", n, "--voters", voters),
                *(("--kafka-listen", f"127.0.0.1:{self._kafka_ports[n]}") if kafka_port else ()),
                *(self._direct_flags(direct_ports[n]) if direct_ports else ()),
            )

    def _direct_flags(self, port):
        return "--direct-listen", f"127.0.0.1:{port}"

    def address(self, client=None):
        if client == "confluent":
            return ",".join(f"127.0.0.1:{port}" for port in self._kafka_ports.values())
        return super().address()

    def admin(self):
        return Admin(self.address(), timeout=60)

    def is_whole(self):
        with self.admin() as admin:
            cluster = admin.describe_cluster()
        live = sum(broker.state == "live" for broker in cluster.brokers)
        return live == self.brokers and not cluster.under_replicated_partitions

    def controller(self):
        with self.admin() as admin:
            return admin.describe_cluster().controller

    def leaders(self, topic):
        with self.admin() as admin:
            return [partition.leader for partition in admin.describe_topic(topic).partitions]

    def create_topic(self, name, partitions, config):
        with self.admin() as admin:
            admin.create_topic(name, partitions=partitions, replicas=self.brokers, config=config)

    def delete_topic(self, name):
        with self.admin() as admin:
            admin.delete_topic(name)
        # Removing many logs takes a while, which must not count against the next measurement.
        wait_for(lambda: len(list(self.directory.glob(f"*/logs/{name}/*"))) < 100, "the topic's files to go", step=0.2)


class SkidwayOverGrpc(Skidway):
    name = "grpc"
    direct = False


class Baseline(SkidwayOverGrpc):
    """The brokers and the client of another virtual environment, whose Skidway may be older than the direct port."""

    name = "baseline"

    def __init__(self, directory, brokers, environment):
        self.python = str(environment / "bin/python")
        super().__init__(directory, brokers, kafka_port=False)
        question = "from importlib.metadata import version; print(version('skidway'))"
        self.version = subprocess.check_output([self.python, "-I", "-c", question], text=True).strip()


class Kafka(System):
    name = "kafka"
    client = "confluent"

    def __init__(self, directory, brokers):
        super().__init__(directory, brokers)
        self.version = next(apache.jars().glob("kafka_*.jar")).stem.rpartition("-")[2]
        ports, controllers = self._ports(), self._ports()
        formatting = []
        for n, port in ports.items():
            settings = {
                "process.roles": "broker,controller",
                "node.id": n,
                "controller.quorum.voters": ",".join(f"{m}@127.0.0.1:{p}" for m, p in controllers.items()),
                "listeners": f"PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controllers[n]}",
                "controller.listener.names": "CONTROLLER",
                "log.dirs": directory / str(n),
                "min.insync.replicas": min(2, brokers),
                "offsets.topic.replication.factor": brokers,
                "offsets.topic.num.partitions": 6,
                "group.initial.rebalance.delay.ms": 0,
                # A deleted topic's pages would otherwise be written back during later measurements.
                "log.segment.delete.delay.ms": 200,
                "log.initial.task.delay.ms": 200,
                "socket.send.buffer.bytes": -1,
                "socket.receive.buffer.bytes": -1,
                "replica.socket.receive.buffer.bytes": -1,
            }
            file = directory / f"{n}.properties"
            file.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
            tool = apache.java("kafka.tools.StorageTool")
            words = [*tool, "format", "--cluster-id", "c2tpZHdheS1iZW5jaG1hcg", "--config", file]
            formatting.append(subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
            self._add(n, port, *apache.java("kafka.Kafka", file, jvm=JVM_OPTIONS))
        for process, said in [(process, process.communicate(timeout=400)[0]) for process in formatting]:
            if process.returncode:
                raise RuntimeError(f"Kafka's storage tool failed: {said[-600:]}")

    def _admin(self):
        from confluent_kafka.admin import AdminClient

        return AdminClient({"bootstrap.servers": self.address(), "log_level": 0})

    def is_whole(self):
        metadata = self._admin().list_topics(timeout=60)
        partitions = [p for topic in metadata.topics.values() for p in topic.partitions.values()]
        return len(metadata.brokers) == self.brokers and all(len(p.isrs) == len(p.replicas) for p in partitions)

    def controller(self):
        """Brokers name a random node as the controller, so ask the quorum's own files."""
        files = self.directory.glob("*/__cluster_metadata-0/quorum-state")
        return max((json.loads(file.read_text()) for file in files), key=lambda s: s["leaderEpoch"])["leaderId"]

    def leaders(self, topic):
        found = self._admin().list_topics(timeout=60).topics.get(topic)
        return [partition.leader for _, partition in sorted(found.partitions.items())] if found else []

    def create_topic(self, name, partitions, config):
        from confluent_kafka.admin import NewTopic

        admin = self._admin()
        admin.create_topics([NewTopic(name, partitions, self.brokers, config=config)])[name].result(60)
        wait_for(lambda: min(self.leaders(name), default=0) > 0, "the topic's leaders", step=0.01)

    def delete_topic(self, name):
        admin = self._admin()
        admin.delete_topics([name])[name].result(60)


class Nats(System):
    name = client = "nats"

    def __init__(self, directory, brokers):
        program = shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin")
        if program is None:
            raise RuntimeError("nats-server is not installed: apt-get install nats-server")
        super().__init__(directory, brokers)
        self.version = subprocess.check_output([program, "-v"], text=True).split()[-1].lstrip("v")
        ports, routes = self._ports(), {n: f"nats://127.0.0.1:{port}" for n, port in self._ports().items()}
        for n, port in ports.items():
            cluster = ("--cluster_name", "bench", "--cluster", routes[n], "--routes", ",".join(routes.values()))
            self._add(
                *(n, port, program, "-js", "-sd", directory / str(n), "-a", "127.0.0.1", "-p", port, "-n", f"n{n}"),
                *(cluster if brokers > 1 else ()),
            )

    def _ask(self, question):
        import nats

        async def ask():
            connection = await nats.connect(f"nats://127.0.0.1:{self.nodes[1].port}")
            try:
                return await question(connection.jetstream(timeout=5))
            finally:
                await connection.close()

        return asyncio.run(ask())

    def is_whole(self):
        import nats

        try:
            with self.topic():
                return True
        except nats.errors.Error:
            return False

    def create_topic(self, name, partitions, config):
        self._ask(lambda js: js.add_stream(name=name, subjects=[f"{name}.*"], num_replicas=self.brokers))

    def delete_topic(self, name):
        self._ask(lambda js: js.delete_stream(name))


class CeleryOnRedis(System):
    """One Redis however many brokers the others have, and it keeps nothing on disk."""

    name = "celery"

    def __init__(self, directory, brokers):
        if (program := shutil.which("redis-server")) is None:
            raise RuntimeError("redis-server is not installed: apt-get install redis-server")
        super().__init__(directory, brokers)
        redis = subprocess.check_output([program, "--version"], text=True).split("v=")[1].split()[0]
        self.version = f"{version('celery')} on Redis {redis}"
        port = self._ports()[1]
        self._add(1, port, program, "--bind", "127.0.0.1", "--port", port, "--dir", directory, "--save", "")

    def is_whole(self):
        return self.nodes[1].pid is not None

    @contextmanager
    def topic(self):
        yield f"t{uuid.uuid4().hex[:12]}"  # Celery makes a queue on first use, and a run leaves it empty.


SYSTEMS = {system.name: system for system in (Skidway, SkidwayOverGrpc, Baseline, Kafka, Nats, CeleryOnRedis)}
