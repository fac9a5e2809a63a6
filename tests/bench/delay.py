"""Writes through relays that delay every byte, as a link between two zones does."""

import json
import sys
from contextlib import closing
from functools import partial

from skidway.broker.testing._ports import reserve_port
from tests.bench import relay
from tests.bench.processes import Server
from tests.bench.session import run_job
from tests.bench.systems import Skidway

_DELAY_SECONDS = 0.005


class Relayed(Skidway):
    """Followers and clients reach each direct port through a relay."""

    def __init__(self, directory, delay):
        self._routes = {}
        super().__init__(directory, 3, kafka_port=False)
        command = (sys.executable, relay.__file__, delay, json.dumps(self._routes))
        self._relays = Server(command, max(self._routes), directory / "relays.log")

    def _direct_flags(self, port):
        entrance = self._reservations.enter_context(reserve_port()).getsockname()[1]
        self._routes[entrance] = port
        return *super()._direct_flags(port), "--direct-advertise", f"127.0.0.1:{entrance}"

    def start(self):
        self._relays.launch()
        self._relays.await_port(step=0.1)
        super().start()

    def close(self):
        self._relays.kill()
        super().close()


def delayed_links(session):
    def measure(delay):
        session.close()
        with closing(Relayed(session.directory / "relayed", delay)) as system:
            system.start()
            system.create_topic("far", 1, {})
            where = {"address": system.address(), "topic": "far"}
            settings = {"linger": 0.02, "batch_bytes": 1_000_000}
            session.settle()
            run = run_job("write", **where, client="skidway", size=10_240, settings=settings, seconds=seconds)
            run_job("read", **where, client="batches", expected=run["tally"], with_keys=True)
        return run

    seconds = session.scale.seconds
    session.alternate(
        {"delayed/3/skidway": partial(measure, _DELAY_SECONDS), "undelayed/3/skidway": partial(measure, 0)}
    )
