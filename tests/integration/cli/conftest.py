import json
import os
import subprocess
import uuid

import pytest

from skidway.broker.testing import Cluster
from skidway.client import Admin
from tests.integration.broker.serving import SKIDWAY


class Shell:
    """Runs the real command against one cluster."""

    def __init__(self, address):
        self.address = address
        self.started = []

    def start(self, *words, **streams):
        environment = {**os.environ, "SKIDWAY_BOOTSTRAP": self.address, "TERM": "xterm"}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        self.started.append(subprocess.Popen([SKIDWAY, *map(str, words)], env=environment, **streams))
        return self.started[-1]

    def __call__(self, *words, input=b"", code=0):
        return self.finish(self.start(*words), input, code)

    def json(self, *words, **options):
        return json.loads(self(*words, "--json", **options)[0])

    @staticmethod
    def finish(process, input=None, code=0):
        """Stdout as bytes and stderr as text."""
        out, err = process.communicate(input, timeout=120)
        said = (err or b"").decode()
        assert process.returncode == code, (said, (out or b"")[-2000:])
        assert "Traceback" not in said
        return out, said


@pytest.fixture(scope="session")
def cli_broker(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cli"), brokers=1, auto_create_topics=False) as cluster:
        yield cluster


@pytest.fixture
def skidway(cli_broker):
    shell = Shell(cli_broker.address)
    yield shell
    for process in shell.started:
        with process:
            process.kill()


@pytest.fixture
def admin(cli_broker):
    with Admin(cli_broker.address) as admin:
        yield admin


@pytest.fixture
def new_topic(admin):
    def create(partitions=1, config=None):
        name = f"t-{uuid.uuid4().hex[:8]}"
        admin.create_topic(name, partitions, config=config)
        return name

    return create
