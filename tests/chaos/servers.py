"""A cluster of `skidway serve` processes, on loopback or each on its own host of a `Network`, and what must hold of it.

It is reached through other processes, because only one that runs on one of the hosts can reach the others.
"""

import hashlib
import json
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from skidway.broker.testing._cluster import direct_by_default
from skidway.broker.testing._ports import reserve_port
from tests.chaos.sickness import Sickness
from tests.integration.broker.serving import SKIDWAY, clean_environment
from tests.waiting import wait_for

CLIENT = "client"
"""The host of a `Network` on which clients run. Each broker's host is named by its node id."""
DIRECT_PORT = 7500

# Where the machine can do it, a test that is itself killed takes its processes along.
_TETHER = ["setpriv", "--pdeathsig", "KILL"] if shutil.which("setpriv") else []


class Server:
    def __init__(self, node, address, directory, command, sickly=False):
        self.node = node
        self.address = address
        self.data_dir = directory / f"node-{node}"
        self.log_file = directory / f"node-{node}.log"
        self._command = [*command, "--node-id", str(node), "--listen", address, "--data-dir", str(self.data_dir)]
        self._process = None
        self._starts = 0
        self.kafka_address = self.http_address = None
        self.sickness = Sickness(directory / f"node-{node}.sickness", self.data_dir) if sickly else None

    def open_ports(self, kafka_address, http_address):
        self.kafka_address, self.http_address = kafka_address, http_address
        self._command += ["--kafka-listen", kafka_address, "--http-listen", http_address]

    def open_direct_port(self, address):
        self._command += ["--direct-listen", address]

    def launch(self):
        self._starts = self.log().count('"event": "starting"')
        with self.log_file.open("ab") as log:
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=clean_environment(SKIDWAY_INSECURE="true", **(self.sickness.environment if self.sickness else {})),
                start_new_session=True,
            )

    def wait_until_listening(self):
        def listening():
            self.check_alive()
            return self.log().count('"event": "starting"') > self._starts

        wait_for(listening, f"node {self.node} to listen")

    def wait_until_recovered(self):
        def recovered():
            self.check_alive()
            return "broker state changed" in self.log().rpartition('"event": "starting"')[2]

        wait_for(recovered, f"node {self.node} to join its cluster")

    @property
    def pid(self):
        return self._process.pid

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def kill(self):
        self.check_alive()
        self.discard()

    def stop(self):
        self.check_alive()
        self._process.terminate()
        status = self._process.wait(60)
        self._process = None
        assert status == 0, f"node {self.node} stopped with status {status}:\n{self.log()[-3000:]}"

    def discard(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def log(self):
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    def check_alive(self):
        status = self._process and self._process.poll()
        assert status is None, f"node {self.node} exited by itself with status {status}:\n{self.log()[-3000:]}"

    def check_log(self):
        before, found, after = self.log().partition("Traceback")
        assert not found, f"node {self.node} logged a traceback:\n{before[-500:]}{found}{after[:4000]}"

    def digests(self, topic):
        """Of each partition's batches, by partition. Where one segment ends and the next begins is left out."""
        digests = {}
        for path in sorted(self.data_dir.glob(f"logs/{topic}/*/*.log")):
            digests.setdefault(int(path.parent.name.split("-")[1]), hashlib.sha256()).update(path.read_bytes())
        return {partition: digest.hexdigest() for partition, digest in digests.items()}


class Servers:
    def __init__(self, directory, count=3, network=None, program=(SKIDWAY,), sickly=False, all_ports=False):
        """With `sickly`, each node has a `sickness`, which steers its disk and its clock."""
        self.network = network
        self._cleanup = ExitStack()
        self._probe = None
        addresses = {node: self._address(node) for node in range(1, count + 1)}
        voters = ",".join(f"{node}@{address}" for node, address in addresses.items())
        self.bootstrap = ",".join(addresses.values())
        self.nodes = {
            node: Server(node, address, directory, [*self._enter(node), *program, "serve", "--voters", voters], sickly)
            for node, address in addresses.items()
        }
        for node in self.nodes if all_ports else ():
            self.nodes[node].open_ports(self._address(node, 9092), self._address(node, 8400))
        for node in self.nodes if direct_by_default() else ():
            self.nodes[node].open_direct_port(self._address(node, DIRECT_PORT))

    def __enter__(self):
        for server in self.nodes.values():
            self._cleanup.callback(server.discard)
        try:
            self.start(self.nodes)
            wait_for(self._all_live, "every node to be live")
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *exception):
        self._cleanup.close()

    def start(self, nodes):
        for node in nodes:
            self.nodes[node].launch()
        for node in nodes:
            self.nodes[node].wait_until_listening()

    def kill(self, nodes):
        for node in nodes:
            self.nodes[node].freeze()  # So that none has time to act on another's death.
        for node in nodes:
            self.nodes[node].kill()

    def check(self):
        for server in self.nodes.values():
            server.check_alive()
            server.check_log()

    def command(self, *arguments, through=None, host=CLIENT):
        bootstrap = self.nodes[through].address if through else self.bootstrap
        return [*self._enter(host), SKIDWAY, *map(str, arguments), "--bootstrap", bootstrap]

    def run(self, *arguments, stdin="", **where):
        command = self.command(*arguments, **where)
        return subprocess.run(
            command, input=stdin, capture_output=True, text=True, timeout=120, env=clean_environment()
        )

    def errand(self, name, *arguments):
        """What that function of `errands.py` gives, as text."""
        command = [*self._enter(CLIENT), sys.executable, "-m", "tests.chaos.errands", name, *map(str, arguments)]
        root = Path(__file__).parents[2]
        done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120, env=clean_environment())
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def partitions(self, topic, through=None):
        """As `skidway topic describe` has them; none while that fails."""
        if self._probe is None:
            command = [*self._enter(CLIENT), sys.executable, "-P", str(Path(__file__).with_name("probe.py"))]
            probe = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=clean_environment()
            )
            self._probe = self._cleanup.enter_context(probe)
        print(self.nodes[through].address if through else self.bootstrap, topic, file=self._probe.stdin, flush=True)
        return json.loads(self._probe.stdout.readline())

    def wait_until_in_sync(self, topic, timeout=90):
        def in_sync():
            self.check()
            found = self.partitions(topic)
            whole = all(p["leader"] and not p["error"] and sorted(p["isr"]) == sorted(p["replicas"]) for p in found)
            return found if whole else Unmet(found)

        return wait_for(in_sync, f"every replica of {topic} to be in sync", timeout)

    def wait_until_identical(self, topic):
        """Once writing has ended: every replica of each partition holds the same bytes, and all are committed."""

        def identical():
            partitions = self.wait_until_in_sync(topic)
            held = {node: server.digests(topic) for node, server in self.nodes.items()}
            same = all(
                p["high_watermark"] == p["log_end_offset"]
                and len({held[node].get(p["partition"]) for node in p["replicas"]}) == 1
                and (p["log_end_offset"] == 0 or p["partition"] in held[p["leader"]])
                for p in partitions
            )
            return partitions if same else Unmet([partitions, held])

        return wait_for(identical, f"the replicas of {topic} to be identical")

    def _all_live(self):
        self.check()
        return all(f'"broker": {node}, "state": "live"' in server.log() for node, server in self.nodes.items())

    def _enter(self, host):
        return [*_TETHER, *(self.network.enter(host) if self.network else [])]

    def _address(self, node, port=7400):
        if self.network:
            return f"{self.network.address(node)}:{port}"
        return f"127.0.0.1:{self._cleanup.enter_context(reserve_port()).getsockname()[1]}"


class Unmet(list):
    """False, but `wait_for` shows what was seen if it gives up."""

    def __bool__(self):
        return False
