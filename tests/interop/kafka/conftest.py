"""These tests need Java, Maven, Go, Node and kcat, so only `make test-interop` collects them."""

import uuid

import pytest

from skidway.broker.testing import Cluster
from skidway.client import Admin


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("kafka"), auto_create_topics=False) as running:
        yield running


@pytest.fixture(scope="module")
def admin(cluster):
    with Admin(cluster.address) as connected:
        yield connected


@pytest.fixture
def name():
    """For a topic and its group."""
    return uuid.uuid4().hex[:12]
