"""From three brokers to five and back, then a rolling restart: secured, with `skidway verify` running throughout."""

import json
import signal
import subprocess

import pytest

from skidway.client import Admin, Security
from tests.integration.broker.serving import SKIDWAY, clean_environment
from tests.integration.operations.commands import skidway, voters_only
from tests.waiting import wait_for


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_no_record_is_lost_or_repeated_and_no_error_reaches_the_client(tmp_path):
    with voters_only(tmp_path, 5, secure=True, auto_create_topics=False) as cluster:
        files = cluster.credentials_dir
        security = Security(ca_file=files / "ca.crt", user="admin", secret_file=files / "admin.secret")
        voters = ",".join(cluster.nodes[node].address for node in (1, 2, 3))
        place = {"SKIDWAY_BOOTSTRAP": voters, "SKIDWAY_CA_FILE": str(files / "ca.crt")}
        as_admin = place | {"SKIDWAY_USER": "admin", "SKIDWAY_SECRET_FILE": str(files / "admin.secret")}
        (tmp_path / "app.secret").write_text("the secret of the application\n")
        as_app = place | {"SKIDWAY_USER": "app", "SKIDWAY_SECRET_FILE": str(tmp_path / "app.secret")}
        with Admin(voters, security=security) as admin:
            admin.create_topic("load", partitions=10)
            admin.create_user("app", secret="the secret of the application")
            for action in ("read", "write"):
                admin.grant("app", action, topic="load")
            command = [SKIDWAY, "verify", "--topic", "load", "--duration", "1h", "--rate", "1000", "--json"]
            verify = subprocess.Popen(command, stdout=subprocess.PIPE, env=clean_environment(**as_app))
            try:
                operate(cluster, admin, as_admin)
                verify.send_signal(signal.SIGINT)
                report = json.loads(verify.communicate(timeout=120)[0])
            finally:
                verify.kill()
                verify.wait()
    print(report)
    assert (report["verdict"], verify.returncode) == ("passed", 0)
    assert (report["not_written"], report["unknown"], report["read_errors"]) == (0, 0, 0)


def operate(cluster, admin, environment):
    def written():
        return sum(p.high_watermark or 0 for p in admin.describe_topic("load").partitions)

    def await_load():
        before = written()
        wait_for(lambda: written() > before + 500, "the writer to carry on")

    def await_brokers(loads):
        def reached():
            described = admin.describe_cluster()
            seen = [(broker.state, broker.replicas, broker.leaders) for broker in described.brokers]
            return not described.under_replicated_partitions and seen == [("live", *load) for load in loads]

        wait_for(reached, f"brokers with these replicas and leaders: {loads}")
        await_load()

    await_load()
    for node in (4, 5):
        cluster.nodes[node].start()
    wait_for(lambda: [b.state for b in admin.describe_cluster().brokers] == ["live"] * 5, "five brokers")
    skidway("cluster", "rebalance", "--wait", "--throttle", "1MiB", **environment)
    await_brokers([(6, 2)] * 5)
    for node in (5, 4):
        skidway("cluster", "drain", node, "--wait", **environment)
        cluster.nodes[node].stop()
        await_load()
    wait_for(lambda: len(admin.describe_cluster().brokers) == 3, "the drained brokers to leave")
    for node in (1, 2, 3):
        cluster.nodes[node].stop()
        await_load()
        cluster.nodes[node].start()
        wait_for(
            lambda: all(len(p.isr) == 3 for p in admin.describe_topic("load").partitions), "the broker to catch up"
        )
    await_load()
