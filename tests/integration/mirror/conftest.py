import uuid

import pytest

from skidway.broker.testing import Cluster
from skidway.client import Admin
from tests.integration.mirror.support import shell_for


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("source"), brokers=1, auto_create_topics=False) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("target"), brokers=2, auto_create_topics=False) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def there(source):
    with Admin(source.address) as admin:
        yield admin


@pytest.fixture(scope="module")
def here(target):
    with Admin(target.address) as admin:
        yield admin


@pytest.fixture
def skidway(target):
    with shell_for(target.address) as shell:
        yield shell


@pytest.fixture
def name():
    """For a topic and its group."""
    return f"t-{uuid.uuid4().hex[:8]}"
