"""These tests need Go, Node and grpcurl, so only `make test-interop`, which prepares those, collects them."""

import pytest

from skidway.broker.testing import Cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("interop"), auto_create_topics=False) as running:
        yield running
