import itertools

import pytest

from skidway.broker.testing import Cluster
from skidway.client import Admin

_numbers = itertools.count()


@pytest.fixture(scope="session")
def address(tmp_path_factory):
    """A broker that no test harms, and that creates no topic by itself."""
    with Cluster(tmp_path_factory.mktemp("shared"), brokers=1, auto_create_topics=False) as cluster:
        yield cluster.address


@pytest.fixture(scope="session")
def admin(address):
    with Admin(address) as admin:
        yield admin


@pytest.fixture
def name():
    """For a topic or a group that no other test uses."""
    return f"name-{next(_numbers)}"
