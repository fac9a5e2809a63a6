"""Kubernetes' own API server and StatefulSet controller, on loopback. There is no kubelet, so no pod runs."""

import json
import secrets
import subprocess

from skidway.broker.testing._ports import reserve_port
from tests.integration.broker.serving import SKIDWAY, clean_environment
from tests.interop.deploy.tools import background, output
from tests.waiting import wait_for


class ControlPlane:
    def __init__(self, directory, stack):
        self._directory, self._stack = directory, stack
        self._environment = clean_environment(KUBECONFIG=str(directory / "config"), KUBECACHEDIR=str(directory))
        client, peer, api = (stack.enter_context(reserve_port()).getsockname()[1] for _ in range(3))
        etcd, token = f"http://127.0.0.1:{client}", secrets.token_hex(16)
        (directory / "tokens").write_text(f"{token},admin,1,system:masters\n")
        output(SKIDWAY, "certs", directory, "--hosts", "127.0.0.1")
        cluster = {"server": f"https://127.0.0.1:{api}", "certificate-authority": str(directory / "ca.crt")}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "skidway"}}],
            "current-context": "test",
        }
        (directory / "config").write_text(json.dumps(config))
        self._start(
            "etcd",
            data_dir=directory / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=f"http://127.0.0.1:{peer}",
        )
        self._start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=api,
            tls_cert_file=directory / "node.crt",
            tls_private_key_file=directory / "node.key",
            token_auth_file=directory / "tokens",
            service_account_issuer="test",
            service_account_key_file=directory / "node.crt",
            service_account_signing_key_file=directory / "node.key",
            service_cluster_ip_range="10.0.0.0/24",
        )
        wait_for(lambda: self.attempt("get", "--raw=/readyz").returncode == 0, "the API server", timeout=240, step=0.5)
        self._start(
            "kube-controller-manager",
            kubeconfig=directory / "config",
            controllers="statefulset,serviceaccount",
            use_service_account_credentials="true",
            leader_elect="false",
            secure_port=0,
        )

    def attempt(self, *arguments, stdin=""):
        command = ["kubectl", *arguments]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120, env=self._environment)

    def kubectl(self, *arguments, stdin=""):
        return output("kubectl", *arguments, input=stdin, env=self._environment)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def _start(self, program, **flags):
        command = [program, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
        self._stack.enter_context(background(command, self._directory / f"{program}.log"))
