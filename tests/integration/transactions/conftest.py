import uuid

import pytest

from skidway.broker.testing import Cluster
from tests.integration.kafka.conftest import assert_no_errors_logged
from tests.integration.transactions.stubs import Stubs


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """Three brokers that these tests share, and so must not harm."""
    with Cluster(tmp_path_factory.mktemp("transactions"), auto_create_topics=False) as running:
        yield running
        assert_no_errors_logged(running)


@pytest.fixture(scope="package")
def brokers(cluster):
    stubs = [Stubs(node.address) for node in cluster.nodes.values()]
    yield stubs
    for each in stubs:
        each.close()


@pytest.fixture
def api(brokers):
    return brokers[0]


@pytest.fixture
def name(api):
    """Of a new topic with three partitions, and for a group and a transactional id."""
    api.create(name := uuid.uuid4().hex[:12], partitions=3)
    return name
