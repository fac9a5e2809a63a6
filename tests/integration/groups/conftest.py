import uuid

import pytest

from skidway.broker.testing import Cluster
from tests.integration.groups.stubs import Stubs


@pytest.fixture(scope="module")
def brokers(tmp_path_factory):
    """Stubs for each broker of a cluster that the module's tests share, and so must not harm."""
    with Cluster(tmp_path_factory.mktemp("groups"), auto_create_topics=False) as cluster:
        stubs = [Stubs(node.address) for node in cluster.nodes.values()]
        yield stubs
        for each in stubs:
            each.close()


@pytest.fixture
def name():
    """For a topic and its group."""
    return uuid.uuid4().hex[:12]
