"""The direct port over a blocking socket, and a relay that can stand in front of it."""

import contextlib
import socket
import threading

from skidway.v1 import broker_pb2, errors_pb2
from skidway.wire.direct.frames import MAX_BATCHES, MAX_FRAME_BYTES, FrameParser, Kind, encode
from skidway.wire.errors import Fault


class Wire(contextlib.AbstractContextManager):
    def __init__(self, port, tls=None):
        self.port = port
        self.socket = socket.create_connection((port.host, port.port), timeout=60)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_hostname=port.host)
        self._parser = FrameParser()
        self._parser.max_bytes, self._parser.max_batches = MAX_FRAME_BYTES, MAX_BATCHES

    def __exit__(self, *exception):
        self.socket.close()

    def greet(self, method, authorization=""):
        hello = broker_pb2.DirectHello(method=method, instance=self.port.instance, authorization=authorization)
        self.send(hello, kind=Kind.HELLO)
        assert self.receive().kind is Kind.WELCOME

    def send(self, message, *batches, kind=Kind.MESSAGE):
        self.socket.sendall(b"".join(encode(kind, message.SerializeToString(), [[batch] for batch in batches])))

    def receive(self):
        """The next frame that says something. Raises the fault that ends the stream."""
        while (frame := self._parser.take()) is None or frame.kind is Kind.ALIVE:
            if frame is None:
                if not (count := self.socket.recv_into(self._parser.buffer())):
                    raise ConnectionError("the broker hung up")
                self._parser.filled(count)
        if frame.kind is Kind.END:
            raise Fault.from_proto(errors_pb2.Error.FromString(frame.message))
        return frame


class Relay(contextlib.AbstractContextManager):
    """`drops` holds the directions, "up" and "down", in which it swallows what it gets."""

    def __init__(self, target):
        host, _, port = target.rpartition(":")
        self.target = (host, int(port))
        self.drops = set()
        self.passed = {"up": 0, "down": 0}
        self.accepted = 0
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __exit__(self, *exception):
        _hang_up(self._listener)
        self._listener.close()
        self.cut()
        for each in self._sockets:
            each.close()

    def cut(self):
        _hang_up(*self._sockets)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.socket()
                self._sockets += [near, far]
                self.accepted += 1
                if far.connect_ex(self.target):
                    _hang_up(near)
                    continue
                for ends in ((near, far, "up"), (far, near, "down")):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, direction):
        is_broken = False  # TCP delivers nothing that comes after a gap.
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                is_broken |= direction in self.drops
                if not is_broken:
                    self.passed[direction] += len(data)
                    sink.sendall(data)
        _hang_up(source, sink)


def _hang_up(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
