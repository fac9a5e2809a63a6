"""The Kafka port's flags."""

import pytest

from skidway.broker.commands.settings import resolve
from skidway.broker.config import NodeError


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
