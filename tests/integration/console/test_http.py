"""Probes, metrics and the console's API on real brokers."""

import base64
import json
import re
import socket
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from skidway.broker.testing import Cluster
from skidway.client import Admin, Consumer, Producer, Security, UnavailableError, UnknownTopicError
from tests.integration.queues.stubs import QueueStubs
from tests.waiting import wait_for

ROOT = Path(__file__).parents[3]
GROUP = 'a "quoted" <group>\\'


def get(url, tls=None, method="GET", **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
    try:
        with opener.open(urllib.request.Request(url, headers=headers, method=method), timeout=60) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def samples(*brokers):
    texts = [get(f"{broker.console_url}/metrics")[1] for broker in brokers]
    return [sample for text in texts for family in text_string_to_metric_families(text) for sample in family.samples]


def total(found, name, **labels):
    return sum(s.value for s in found if s.name == f"skidway_{name}" and labels.items() <= s.labels.items())


def test_metrics_count_the_work_follow_a_failure_and_cover_the_alerts_and_the_manual(skidway_cluster):
    cluster, brokers = skidway_cluster, skidway_cluster.nodes.values()
    with Admin(cluster.address) as admin:
        admin.create_topic("t", partitions=3)
        with pytest.raises(UnknownTopicError):
            admin.describe_topic("absent")
        with Producer(cluster.address) as producer:
            for _ in range(300):
                producer.send("t", bytes(100), timestamp_ms=int(1000 * (time.time() - 3600)))
        with Consumer(cluster.address, ["t"], group=GROUP, auto_commit=False) as consumer:
            read = len(wait_for(lambda: consumer.poll(1.0, max_records=10), "records"))
            consumer.commit()
    found = wait_for(lambda: (s := samples(*brokers)) and total(s, "group_lag_complete") == 3 and s, "every lag")
    assert total(found, "records_in_total", topic="t") == 300
    assert total(found, "records_out_total", topic="t") >= read
    assert total(found, "log_bytes", topic="t") == 3 * total(found, "bytes_in_total", topic="t") > 90_000
    assert total(found, "group_lag_records", group=GROUP, topic="t") == 300 - read
    assert total(found, "group_lag_seconds", group=GROUP) >= 3600
    assert total(found, "request_errors_total", call="DescribeTopic", code="UNKNOWN_TOPIC") == 1
    assert total(found, "request_seconds_count", call="produce") >= 3
    assert total(found, "raft_leader") == 1

    with QueueStubs(cluster.nodes[1].address) as stubs:
        stubs.create("t")
    found = wait_for(lambda: (s := samples(*brokers)) and total(s, "queue_metrics_complete") == 3 and s, "the queue")
    assert total(found, "queue_records", queue="t", state="ready") == 300
    assert total(found, "queue_oldest_age_seconds", queue="t") >= 3600

    exported = {sample.name for sample in found}
    recorded = (ROOT / "tests/integration/cli/public_output.txt").read_text()
    of_mirrors = set(re.findall(r"metric (skidway_mirror_\w+)", recorded))  # That file's test has a mirrored topic.
    for path in (ROOT / "deploy" / "monitoring").iterdir():
        named = set(re.findall(r"skidway_\w+", path.read_text()))
        assert named and named <= exported | of_mirrors, path
    manual = (ROOT / "docs" / "monitoring.md").read_text()
    documented = {re.sub(r"^skidway_|_(bucket|count|sum)$", "", name) for name in exported}
    assert [name for name in documented if f"`{name}`" not in manual and not name.startswith("process_")] == []

    cluster.nodes[3].kill()
    rest = [cluster.nodes[1], cluster.nodes[2]]
    wait_for(lambda: total(samples(*rest), "under_replicated_partitions") == 28, "every partition to lack a replica")
    found = samples(*rest)
    assert total(found, "isr_changes_total", change="shrink") >= 15
    assert total(found, "leader_elections_total") >= 5
    assert total(found, "brokers", state="fenced") == 2


def test_a_broker_that_waits_for_its_cluster_is_alive_and_not_ready(skidway_cluster):
    url = skidway_cluster.nodes[1].console_url
    assert get(f"{url}/readyz")[0] == 200
    skidway_cluster.kill()
    skidway_cluster.nodes[1].start()
    assert (get(f"{url}/healthz")[0], get(f"{url}/readyz")[0]) == (200, 503)
    assert total(samples(skidway_cluster.nodes[1]), "has_controller") == 0


def test_the_port_only_reads_and_outlives_what_is_not_http(skidway_broker):
    url = skidway_broker.console_url
    assert get(f"{url}/api/ListTopics", method="POST")[0] == 405
    for path in ("/api/DeleteTopic", "/api/Produce", "/../server.py", "/%2e%2e/server.py", "/assets/main.js"):
        assert get(url + path)[0] == 404
    for request in ("{", "[1]", "5", '{"nope":1}'):
        assert get(f"{url}/api/Fetch?request={urllib.parse.quote(request)}")[0] == 400
    for body, status in [(b"not a cursor", 400), (bytes(513 * 1024), 413)]:
        with closing(HTTPConnection(urllib.parse.urlsplit(url).netloc, timeout=30)) as connection:
            connection.request("POST", "/api/search", body)
            assert connection.getresponse().status == status
    assert get(url, Host="rebound.example:80")[0] == 403
    address = urllib.parse.urlsplit(url)
    for sent, status in [(b"\x16\x03\x01\x00\r\n\r\n", b"400"), (b"GET /" + b"a" * 40_000, b"431")]:
        with socket.create_connection((address.hostname, address.port), timeout=30) as connection:
            connection.sendall(sent)
            assert connection.recv(12) == b"HTTP/1.1 " + status
    assert get(url, Host="localhost")[0] == 200
    assert "Traceback" not in skidway_broker.log()
    address = urllib.parse.urlsplit(skidway_broker.console_url).netloc
    with Admin(address) as admin, pytest.raises(UnavailableError, match="it speaks HTTP, not gRPC"):
        admin.list_topics()


def test_the_console_shows_a_user_only_what_the_api_would(tmp_path):
    with Cluster(tmp_path, brokers=1, secure=True) as cluster:
        files, url = cluster.credentials_dir, cluster.nodes[1].console_url
        tls = ssl.create_default_context(cafile=files / "ca.crt")
        security = Security(ca_file=files / "ca.crt", user="admin", secret_file=files / "admin.secret")

        def ask(path, secret="the secret of the reader", **request):
            login = base64.b64encode(f"reader:{secret}".encode()).decode()
            return get(
                f"{url}{path}?request={urllib.parse.quote(json.dumps(request))}", tls, Authorization=f"Basic {login}"
            )

        with Admin(cluster.address, security=security) as admin:
            for name in ("mine", "theirs"):
                admin.create_topic(name)
            admin.create_user("reader", secret="the secret of the reader")
            admin.grant("reader", "read", topic="mine")
            assert [get(url + path, tls)[0] for path in ("/healthz", "/readyz")] == [200, 200]
            assert {get(url + path, tls)[0] for path in ("/", "/metrics", "/api/ListTopics", "/api/traffic")} == {401}
            assert ask("/", secret="wrong")[0] == 401
            assert [topic["name"] for topic in json.loads(ask("/api/ListTopics")[1])["topics"]] == ["mine"]
            assert (ask("/api/Fetch", topic="mine")[0], ask("/api/Fetch", topic="theirs")[0]) == (200, 403)
            assert {ask(path)[0] for path in ("/metrics", "/api/traffic", "/api/DescribeCluster")} == {403}
            admin.grant("reader", "read", cluster=True)
            assert "skidway_group_lag_complete 1.0" in ask("/metrics")[1]
