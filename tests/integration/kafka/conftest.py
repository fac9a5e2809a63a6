import uuid

import pytest

from skidway.broker.testing import Cluster
from skidway.client import Admin


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """Three brokers that these tests share, and so must not harm."""
    with Cluster(tmp_path_factory.mktemp("kafka")) as running:
        yield running
        assert_no_errors_logged(running)


@pytest.fixture(scope="package")
def broker(tmp_path_factory):
    """The same with one broker, which leads and coordinates everything."""
    with Cluster(tmp_path_factory.mktemp("kafka"), brokers=1) as running:
        yield running.nodes[1]
        assert_no_errors_logged(running)


@pytest.fixture(scope="package")
def admin(cluster):
    with Admin(cluster.address) as connected:
        yield connected


@pytest.fixture
def name():
    """For a topic and its group."""
    return uuid.uuid4().hex[:12]


def assert_no_errors_logged(cluster):
    assert not [line for node in cluster.nodes.values() for line in node.log().splitlines() if '"exception"' in line]
