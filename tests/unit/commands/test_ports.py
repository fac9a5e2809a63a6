"""A port with a listener is refused, and one with only closed connections is not."""

import socket

import pytest

from skidway.broker.commands.ports import check_port
from skidway.broker.config import Address, NodeError
from skidway.broker.testing._ports import reserve_port


class LenientSocket(socket.socket):
    """As on macOS, SO_REUSEADDR lets it bind beside a listener."""

    def bind(self, address):
        if not self.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR):
            super().bind(address)


@pytest.fixture
def listener():
    with reserve_port() as reservation, socket.create_server(reservation.getsockname()) as listener:
        yield listener


@pytest.mark.parametrize("kind", [socket.socket, LenientSocket])
@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_a_port_with_a_listener_is_refused(listener, monkeypatch, kind, host):
    monkeypatch.setattr(socket, "socket", kind)
    with pytest.raises(NodeError, match="is in use: stop what listens there, or choose another --listen"):
        check_port(Address(host, listener.getsockname()[1]), "--listen")


def test_the_connections_of_an_earlier_run_do_not_hold_a_port(listener):
    address = Address(*listener.getsockname())
    with socket.create_connection(address):
        listener.accept()[0].close()
    listener.close()
    with socket.socket() as plain, pytest.raises(OSError, match="in use"):
        plain.bind(address)
    check_port(address, "--listen")
