"""Every credential of a running cluster is replaced, with no restart."""

import shutil
import socket
import ssl

import pytest

from skidway.broker.security.trial import make_credentials
from skidway.broker.testing import Cluster
from skidway.client import Admin, AuthenticationError, Producer, Security
from tests.waiting import wait_for, wait_until_in_sync


def served_certificate(address, ca_file):
    host, port = address.split(":")
    context = ssl.create_default_context(cafile=ca_file)
    context.set_alpn_protocols(["h2"])
    with socket.create_connection((host, port), 30) as plain, context.wrap_socket(plain, server_hostname=host) as tls:
        return ssl.DER_cert_to_PEM_cert(tls.getpeercert(binary_form=True))


def test_the_ca_the_certificate_and_the_secrets_change_under_a_running_cluster(tmp_path):
    new = tmp_path / "new"
    make_credentials(new, ["127.0.0.1"])
    with Cluster(tmp_path, brokers=2, secure=True) as cluster:
        files, first, second = cluster.credentials_dir, *cluster.nodes.values()
        old = shutil.copytree(files, tmp_path / "old")

        def put(contents, *, event="reloaded"):
            """Each file from its sources, one after the other. Returns once both brokers have reacted."""

            def reactions(broker):
                return [line for line in broker.log().splitlines() if f'"event": "{event}' in line]

            before = {broker: len(reactions(broker)) for broker in (first, second)}
            for name, parts in contents.items():
                (files / name).write_bytes(
                    b"".join(p if isinstance(p, bytes) else (p / name).read_bytes() for p in parts)
                )
            for flag in {"--cluster-secret" if name == "cluster.secret" else "--tls" for name in contents}:
                wait_for(lambda f=flag: all(f in str(reactions(b)[n:]) for b, n in before.items()), f"{event} {flag}")

        def served(directory):
            addresses = [address for b in (first, second) for address in (b.address, b.kafka_address)]
            found = {served_certificate(address, directory / "ca.crt") for address in addresses}
            return found == {(directory / "node.crt").read_text()}

        security = Security(ca_file=files / "ca.crt", user="admin", secret_file=files / "admin.secret")
        with Admin(cluster.address, security=security) as admin, Producer(cluster.address, security=security) as writer:
            admin.create_topic("t", partitions=2, config={"min.insync.replicas": 2})
            writer.send_many("t", [b"before"] * 2).result()

            put({"node.crt": [(new / "node.crt").read_bytes()[:300]]}, event="cannot reload")
            assert served(old)
            put({"node.crt": [old], "ca.crt": [old, new], "cluster.secret": [old, new]})
            put({"node.crt": [new], "node.key": [new], "cluster.secret": [new, old]})
            assert served(new)
            put({"ca.crt": [new], "cluster.secret": [new]})
            writer.send_many("t", [b"after"] * 2).result()

            # The first broker, and the clients, have to dial with what they have reloaded.
            second.stop()
            second.start()
            writer.send_many("t", [b"redialled"] * 2).result()
            assert [partition.high_watermark for partition in wait_until_in_sync(admin, "t")] == [3, 3]

            shutil.copy(new / "admin.secret", files)
            wait_for(lambda: all('["--admin-secret-file"]' in b.log() for b in (first, second)), "the new secret")
            assert wait_for(admin.list_topics, "the client to take the new secret")

        withdrawn = Security(ca_file=new / "ca.crt", user="admin", secret_file=old / "admin.secret")
        with Admin(first.address, security=withdrawn) as admin, pytest.raises(AuthenticationError, match="wrong"):
            admin.list_topics()
        by_other_name = first.address.replace("127.0.0.1", "localhost")
        with Admin(by_other_name, security=security) as admin, pytest.raises(AuthenticationError, match="not bear"):
            admin.list_topics()

        # A node that was left with the old cluster secret stays out, and its log says why.
        second.stop()
        second._settings = {**second._settings, "cluster-secret-file": str(old / "cluster.secret")}
        second._launch()
        wait_for(lambda: "the cluster secret is wrong" in second.log(), "the refusal")
        with Admin(first.address, security=security) as admin:
            assert [broker.node_id for broker in admin.describe_cluster().brokers if broker.state == "live"] == [1]
