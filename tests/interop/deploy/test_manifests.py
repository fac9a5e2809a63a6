"""The files in deploy/, as near to a real cluster as can be had without a container engine."""

import json
import re
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import yaml

from skidway.broker.commands.settings import from_environment, resolve
from skidway.broker.testing._ports import reserve_port
from tests.chaos.namespaces import Network, why_unavailable
from tests.integration.broker.serving import SKIDWAY, clean_environment
from tests.waiting import wait_for

DEPLOY = Path(__file__).parents[3] / "deploy"
MISSING = [name for name in ("kubectl", "kube-apiserver", "etcd", "docker-compose") if shutil.which(name) is None]
PROBE = """
import ssl, sys, urllib.error, urllib.request
try:
    print(urllib.request.urlopen(sys.argv[1], context=ssl._create_unverified_context(), timeout=10).status)
except urllib.error.URLError as error:
    print(getattr(error, "code", 0))
"""

pytestmark = [pytest.mark.timeout(400), pytest.mark.skipif(bool(MISSING), reason=f"not installed: {MISSING}")]


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextmanager
def background(command, log, **options):
    with open(log, "ab") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def rendered():
    return output("kubectl", "kustomize", DEPLOY / "kubernetes")


@pytest.fixture
def kubectl(tmp_path):
    """Runs kubectl against a real API server on loopback."""
    with ExitStack() as stack:
        client, peer, api = (stack.enter_context(reserve_port()).getsockname()[1] for _ in range(3))
        etcd, token = f"http://127.0.0.1:{client}", secrets.token_hex(16)
        (tmp_path / "tokens").write_text(f"{token},admin,1,system:masters\n")
        output(SKIDWAY, "certs", tmp_path, "--hosts", "127.0.0.1")
        store = [
            "etcd",
            f"--data-dir={tmp_path}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
        ]
        stack.enter_context(background([*store, f"--listen-peer-urls=http://127.0.0.1:{peer}"], tmp_path / "etcd.log"))
        flags = {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": api,
            "tls-cert-file": tmp_path / "node.crt",
            "tls-private-key-file": tmp_path / "node.key",
            "token-auth-file": tmp_path / "tokens",
            "service-account-issuer": "test",
            "service-account-key-file": tmp_path / "node.crt",
            "service-account-signing-key-file": tmp_path / "node.key",
            "service-cluster-ip-range": "10.0.0.0/24",
        }
        server = ["kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())]
        stack.enter_context(background(server, tmp_path / "api.log"))
        connection = [f"--server=https://127.0.0.1:{api}", f"--token={token}", f"--cache-dir={tmp_path}/cache"]

        def run(*arguments, stdin=""):
            command = ["kubectl", *connection, f"--certificate-authority={tmp_path}/ca.crt", *arguments]
            environment = clean_environment(KUBECONFIG=str(tmp_path / "none"))
            return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120, env=environment)

        wait_for(lambda: run("get", "--raw=/readyz").returncode == 0, "the API server", timeout=240)
        yield run


def test_a_real_api_server_accepts_the_manifests_as_restricted(kubectl, rendered):
    assert kubectl("create", "namespace", "skidway").returncode == 0
    assert kubectl("label", "namespace", "skidway", "pod-security.kubernetes.io/warn=restricted").returncode == 0
    apply = ("apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-")
    accepted = kubectl(*apply, stdin=rendered)
    assert accepted.returncode == 0, accepted.stderr
    assert accepted.stdout.count("created") == 5
    lax = rendered.replace("allowPrivilegeEscalation: false", "allowPrivilegeEscalation: true")
    assert "restricted" in kubectl(*apply, stdin=lax).stderr
    assert "unknown field" in kubectl(*apply, stdin=rendered.replace("startupProbe", "startProbe")).stderr


def test_each_broker_of_the_compose_file_has_settings_that_hold_together():
    image = dict(re.findall(r"(SKIDWAY_\w+)=(\S+)", (DEPLOY / "Dockerfile").read_text()))
    services = json.loads(output("docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format", "json"))[
        "services"
    ]
    assert len(services) == 3
    for name, service in services.items():
        node = resolve(from_environment(image | service["environment"])).node
        published = {port["target"]: f"{port['host_ip']}:{port['published']}" for port in service["ports"]}
        assert (node.advertise, node.kafka_advertise) == (published[7400], published[9092])
        assert node.voters[node.node_id] == f"{name}:7400"


class Pods:
    """The StatefulSet's pods as processes in network namespaces, with a hosts file for the cluster's DNS."""

    def __init__(self, rendered, network, directory, stack):
        (self.set,) = [document for document in yaml.safe_load_all(rendered) if document["kind"] == "StatefulSet"]
        (self.container,) = self.set["spec"]["template"]["spec"]["containers"]
        self.namespace = self.set["metadata"]["namespace"]
        self.domain = f"{self.set['spec']['serviceName']}.{self.namespace}.svc"
        self.network, self.directory, self.stack = network, directory, stack
        self.hosts, self.processes = {}, {}
        output(SKIDWAY, "certs", directory / "credentials", "--hosts", f"*.{self.domain}")

    def start(self, ordinal, host):
        self.hosts[ordinal] = host
        names = "".join(f"{self.network.address(h)} skidway-{n}.{self.domain}\n" for n, h in self.hosts.items())
        (self.directory / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        command = self._on(host, Path(SKIDWAY).with_name(self.container["command"][0]), *self.container["command"][1:])
        environment = clean_environment(**self._environment(ordinal))
        log = self.directory / f"skidway-{ordinal}.log"
        self.processes[ordinal] = self.stack.enter_context(background(command, log, env=environment))

    def probe(self, ordinal, name):
        get = self.container[name]["httpGet"]
        (port,) = [port["containerPort"] for port in self.container["ports"] if port["name"] == get["port"]]
        url = f"{get['scheme'].lower()}://{self.network.address(self.hosts[ordinal])}:{port}{get['path']}"
        return int(output(*self._on("client", sys.executable, "-c", PROBE, url), env={}))

    def skidway(self, *arguments, **options):
        credentials = self.directory / "credentials"
        environment = clean_environment(
            SKIDWAY_BOOTSTRAP=f"skidway-0.{self.domain}:7400",
            SKIDWAY_CA_FILE=str(credentials / "ca.crt"),
            SKIDWAY_USER="admin",
            SKIDWAY_SECRET_FILE=str(credentials / "admin.secret"),
        )
        return output(*self._on("client", SKIDWAY, *arguments), env=environment, **options)

    def _on(self, host, *command):
        # `ip netns exec` gives each command its own mounts, so the machine's hosts file is untouched.
        mount = ["/bin/sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', self.directory / "hosts"]
        enter = self.network.enter(host)
        return [shutil.which(enter[0]), *enter[1:], *mount, *command]

    def _environment(self, ordinal):
        fields = {
            "metadata.name": f"skidway-{ordinal}",
            "metadata.namespace": self.namespace,
            "metadata.labels['apps.kubernetes.io/pod-index']": str(ordinal),
        }
        volumes = {"data": self.directory / f"data-{ordinal}", "credentials": self.directory / "credentials"}
        variables = {}
        for variable in self.container["env"]:
            value = variable.get("value") or fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
            value = re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], value)
            for mount in self.container["volumeMounts"]:
                if value.startswith(mount["mountPath"]):
                    value = str(volumes[mount["name"]]) + value.removeprefix(mount["mountPath"])
            variables[variable["name"]] = value
        return variables


def test_the_pods_form_a_cluster_by_name_and_find_one_that_returns_at_another_address(rendered, tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    with Network(["a", "b", "c", "d", "client"]) as network, ExitStack() as stack:
        pods = Pods(rendered, network, tmp_path, stack)
        pods.start(0, "a")
        wait_for(lambda: pods.probe(0, "startupProbe") == 200, "the first pod to start")
        assert (pods.probe(0, "livenessProbe"), pods.probe(0, "readinessProbe")) == (200, 503)
        pods.start(1, "b")
        pods.start(2, "c")
        for ordinal in range(3):
            wait_for(lambda ordinal=ordinal: pods.probe(ordinal, "readinessProbe") == 200, "the pods to be ready")
        pods.skidway("topic", "create", "t", "--config", "min.insync.replicas=3")
        pods.skidway("produce", "t", input="before\n")

        pods.processes[1].terminate()
        assert pods.processes[1].wait(60) == 0
        pods.start(1, "d")
        wait_for(lambda: pods.probe(1, "readinessProbe") == 200, "the moved pod to be ready")
        pods.skidway("produce", "t", input="after\n")
        assert pods.skidway("consume", "t", "--to-end") == "before\nafter\n"
