"""The Kafka port's flags, with the extra and without."""

import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from skidway.broker.commands.settings import resolve
from skidway.broker.config import NodeError
from skidway.broker.kafka_api.extra import missing_extra
from skidway.broker.testing import Cluster


@pytest.fixture(params=[None, "2.2.15", "3.0.2", "3.1.0"])
def without_the_extra(request, monkeypatch):
    def version(name):
        if request.param is None:
            raise metadata.PackageNotFoundError(name)
        return request.param

    monkeypatch.setattr(metadata, "version", version)
    missing_extra.cache_clear()
    yield
    missing_extra.cache_clear()


@pytest.mark.parametrize(
    ("values", "advertised"),
    [
        ({}, ""),
        ({"kafka-listen": "127.0.0.1:9092"}, "127.0.0.1:9092"),
        ({"kafka-listen": "0.0.0.0:9092", "advertise": "broker-1:7400"}, "broker-1:9092"),
        ({"kafka-listen": "0.0.0.0:9092", "kafka-advertise": "[::1]:19092"}, "[::1]:19092"),
    ],
)
def test_the_advertised_address_follows_the_others_unless_it_is_given(values, advertised):
    assert resolve(values | {"insecure": "true"}).node.kafka_advertise == advertised


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"kafka-listen": "9092"}, "--kafka-listen is '9092': write HOST:PORT"),
        ({"kafka-listen": "0.0.0.0:7400"}, "both use port 7400"),
        ({"kafka-advertise": "broker-1:9092"}, "needs --kafka-listen"),
        ({"kafka-listen": "0.0.0.0:9092", "kafka-advertise": "0.0.0.0:9092"}, "clients can connect to"),
    ],
)
def test_a_wrong_address_is_refused_with_its_remedy(values, message):
    with pytest.raises(NodeError, match=message):
        resolve(values)


def test_without_the_extra_the_flag_says_what_to_install_and_the_fixtures_go_without(without_the_extra, tmp_path):
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    (requirement,) = project["optional-dependencies"]["kafka"]
    with pytest.raises(NodeError, match=f"pip install '{requirement}'"):
        resolve({"kafka-listen": "127.0.0.1:9092"})
    cluster = Cluster(tmp_path, brokers=1)
    try:
        with pytest.raises(RuntimeError, match="`kafka` extra"):
            _ = cluster.kafka_address
    finally:
        cluster.__exit__()
