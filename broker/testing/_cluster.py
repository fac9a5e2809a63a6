"""Several brokers on this machine, as one cluster."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from skidway.broker.platforms import why_no_broker
from skidway.broker.testing._ports import reserve_port
from skidway.broker.testing._process import Broker
from skidway.broker.testing._secure import secure_settings


def direct_by_default() -> bool:
    return os.environ.get("SKIDWAY_TESTING_DIRECT", "1") != "0"


class Cluster:
    """Real brokers, each in its own process, on free loopback ports. Use it in a `with` block.

    The first three brokers are voters; with fewer than three, the first is. Data and logs go under `directory`.
    With `secure`, TLS and authentication are on, and what `skidway certs` makes is in `credentials_dir`.
    With `direct=False`, or SKIDWAY_TESTING_DIRECT=0 where it is not given, the brokers open no direct port.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        brokers: int = 3,
        *,
        auto_create_topics: bool = True,
        default_partitions: int = 1,
        secure: bool = False,
        direct: bool | None = None,
    ) -> None:
        if reason := why_no_broker():
            raise RuntimeError(reason)
        if brokers < 1:
            raise ValueError(f"a cluster needs at least 1 broker, not {brokers}")
        if direct is None:
            direct = direct_by_default()
        self._directory = Path(directory).absolute()
        self.credentials_dir = self._directory / "credentials" if secure else None
        self._reservations: list[socket.socket] = []
        addresses = {node: self._address(node) for node in range(1, brokers + 1)}
        self._voters = list(addresses)[: 3 if brokers >= 3 else 1]
        shared = {
            "voters": ",".join(f"{node}@{addresses[node]}" for node in self._voters),
            "auto-create-topics": str(auto_create_topics),
            "default-partitions": str(default_partitions),
            **(secure_settings(self.credentials_dir) if self.credentials_dir else {}),
        }
        self.nodes: Mapping[int, Broker] = {
            node: self._broker(
                {**shared, "node-id": str(node), "listen": address, "data-dir": str(self._directory / f"node-{node}")}
                | {"http-listen": self._http_address(node), "kafka-listen": self._kafka_address(node)}
                | ({"direct-listen": self._free_address()} if direct else {})
            )
            for node, address in addresses.items()
        }
        """By node id, from 1."""

    @property
    def address(self) -> str:
        """Every broker's address, joined by commas, as clients take it."""
        return ",".join(broker.address for broker in self.nodes.values())

    @property
    def kafka_address(self) -> str:
        """The same for Kafka clients: their `bootstrap.servers`."""
        return ",".join(broker.kafka_address for broker in self.nodes.values())

    def start(self) -> None:
        """Start the brokers that are down, together, and return once each sees them all live."""
        self._directory.mkdir(parents=True, exist_ok=True)
        started = [broker for broker in self.nodes.values() if broker.pid is None]
        for broker in started:
            broker._launch()
        for broker in started:
            broker._await([node for node, other in self.nodes.items() if not other._paused])

    def stop(self) -> None:
        """Stop every broker cleanly."""
        with ExitStack() as reaping:
            for broker in self.nodes.values():
                broker._terminate()
                reaping.callback(broker._reap)

    def kill(self) -> None:
        """As `kill -9` of every broker."""
        for broker in self.nodes.values():
            broker.pause()  # So that none has time to act on another's death.
        for broker in self.nodes.values():
            broker.kill()

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.stop()
        finally:
            for reservation in self._reservations:
                reservation.close()

    def _address(self, node: int) -> str:
        return self._free_address()

    def _http_address(self, node: int) -> str:
        return self._free_address()

    def _kafka_address(self, node: int) -> str:
        return self._free_address()

    def _free_address(self) -> str:
        self._reservations.append(reserve_port())
        return f"127.0.0.1:{self._reservations[-1].getsockname()[1]}"

    def _broker(self, settings: dict[str, str]) -> Broker:
        return Broker(settings, self._directory / f"node-{settings['node-id']}.log", self._has_quorum)

    def _has_quorum(self) -> bool:
        running = [node for node in self._voters if self.nodes[node].pid is not None and not self.nodes[node]._paused]
        return len(running) > len(self._voters) // 2
