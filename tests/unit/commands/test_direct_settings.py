import pytest

from skidway.broker.commands.settings import resolve
from skidway.broker.config import NodeError


def test_the_direct_port_is_closed_unless_asked_for():
    assert resolve({}).direct_listen is None
    assert resolve({"direct-listen": "127.0.0.1:7500"}).direct_listen == ("127.0.0.1", 7500)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"direct-listen": "0.0.0.0:7500"}, "--direct-listen is 0.0.0.0:7500, where anyone on the network"),
        ({"direct-listen": "127.0.0.1:7400"}, "another listener has"),
        ({"direct-advertise": "broker-1:7500"}, "needs --direct-listen"),
        ({"direct-listen": "127.0.0.1:7500", "direct-advertise": "0.0.0.0:7500"}, "clients can connect to"),
    ],
)
def test_bad_addresses_are_refused(values, words):
    with pytest.raises(NodeError, match=words):
        resolve(values)
