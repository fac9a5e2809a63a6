"""These tests need Go, Node and grpcurl, so only `make test-interop`, which prepares those, collects them."""

import os

import pytest

from skidway.broker.testing import Cluster

collect_ignore_glob = [] if os.environ.get("SKIDWAY_INTEROP") else ["test_*.py"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("interop"), auto_create_topics=False) as running:
        yield running
