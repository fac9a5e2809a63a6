"""Real brokers, started as the StatefulSet starts them."""

import json
import re
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from tests.chaos.namespaces import Network, why_unavailable
from tests.integration.broker.serving import SKIDWAY, clean_environment
from tests.interop.deploy.tools import background, needs, output
from tests.waiting import wait_for

PROBE = """
import ssl, sys, urllib.error, urllib.request
try:
    print(urllib.request.urlopen(sys.argv[1], context=ssl._create_unverified_context(), timeout=10).status)
except urllib.error.URLError as error:
    print(getattr(error, "code", 0))
"""

pytestmark = [pytest.mark.timeout(400), needs("kubectl")]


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
            "metadata.labels['topology.kubernetes.io/zone']": f"zone-{ordinal}",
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
        brokers = json.loads(pods.skidway("cluster", "status", "--json"))["brokers"]
        assert [broker["rack"] for broker in brokers] == ["zone-0", "zone-1", "zone-2"]
        pods.skidway("topic", "create", "t", "--config", "min.insync.replicas=3")
        pods.skidway("produce", "t", input="before\n")

        pods.processes[1].terminate()
        assert pods.processes[1].wait(60) == 0
        pods.start(1, "d")
        wait_for(lambda: pods.probe(1, "readinessProbe") == 200, "the moved pod to be ready")
        pods.skidway("produce", "t", input="after\n")
        assert pods.skidway("consume", "t", "--to-end") == "before\nafter\n"
