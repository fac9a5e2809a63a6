"""The pytest plugin. Every pytest run imports it, so it imports nothing heavy."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from skidway.broker.testing import Broker, Cluster


@pytest.fixture
def skidway_broker(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Broker]:
    """One real Skidway broker, empty, that creates topics on first use. Connect to its `.address`."""
    with Cluster(tmp_path_factory.mktemp("skidway"), brokers=1) as cluster:
        yield cluster.nodes[1]


@pytest.fixture
def skidway_cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    """Three real Skidway brokers. Connect to `.address`; kill and restart them through `.nodes[1]` to `.nodes[3]`."""
    with Cluster(tmp_path_factory.mktemp("skidway"), brokers=3) as cluster:
        yield cluster
