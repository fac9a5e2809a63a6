"""Backup and restore against a real S3 server, SeaweedFS, on loopback."""

import json
import shutil
import subprocess
from contextlib import ExitStack, suppress

import pytest
from obstore.store import S3Store

from skidway.broker.testing._ports import reserve_port
from skidway.client import Admin, Producer
from skidway.client._backup.places import Bucket, PlaceError
from tests.integration.mirror.support import bounds, read, shell_for
from tests.waiting import wait_for

KEY, SECRET = "skidway-tests", "a-secret-of-the-tests"


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS")
    directory = tmp_path_factory.mktemp("seaweed")
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [user]}))
    flags = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    with ExitStack() as stack:
        ports = {flag: stack.enter_context(reserve_port()).getsockname()[1] for flag in flags}
        words = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.config=s3.json", "-dir=."]
        words += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-s3.port.iceberg=0"]
        words += [f"-{flag}={port}" for flag, port in ports.items()]
        log = stack.enter_context(open(directory / "log", "w"))
        server = stack.enter_context(subprocess.Popen(words, cwd=directory, stdout=log, stderr=log))
        stack.callback(server.kill)
        yield f"http://127.0.0.1:{ports['s3.port']}"


@pytest.fixture
def bucket(endpoint, monkeypatch):
    """The server makes it on the first write."""
    settings = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "REGION": "us-east-1", "ENDPOINT_URL": endpoint}
    for name, value in (settings | {"ENDPOINT_URL_S3": endpoint}).items():
        monkeypatch.setenv(f"AWS_{name}", value)

    def takes_writes():
        with suppress(PlaceError):
            return Bucket("s3://backups", 1).put("ready", [b"yes"], replace=True)

    wait_for(takes_writes, "SeaweedFS", 120)
    return S3Store("backups", client_options={"allow_http": True})


def test_a_topic_goes_to_s3_and_comes_back_and_faults_are_named(cluster, bucket, monkeypatch):
    place = "s3://backups/some/where"
    with shell_for(cluster.address) as skidway, Admin(cluster.address) as admin:
        admin.create_topic("orders", 3)
        for turn in range(2):
            with Producer(cluster.address) as producer:
                producer.send_many("orders", [b"%5d" % n * 2000 for n in range(2000 * turn, 2000 * (turn + 1))])
            assert skidway.json("backup", place)["records"] == 2000
        assert skidway.json("backup", place, "--check")["records"] == 4000
        skidway("restore", place, "--rename", "orders=again")
        assert bounds(admin, "again") == bounds(admin, "orders")
        assert read(cluster, "again", 4000) == read(cluster, "orders", 4000)

        assert not Bucket(place, 5).put("manifests/000000000002", [b"of another backup"])
        lost, short, *_ = (each["path"] for each in bucket.list("some/where/data").collect())
        bucket.delete(lost)
        bucket.put(short, bytes(bucket.get(short).bytes())[:-1])
        said = skidway("backup", place, "--check", code=1)[1]
        assert f"{lost} is missing" in said and f"{short} is cut short" in said
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        assert "AWS_SECRET_ACCESS_KEY" in skidway("backup", place, code=1)[1]
