"""The network between machines and clients: it loses, delays, repeats, reorders and blocks what is sent.

Control messages are datagrams. A call is a request and a reply, each delivered at most once. A machine that is on
refuses connections while its process is dead, and so may a firewall; one that is off, or cut off, says nothing at all.
"""

from __future__ import annotations

import asyncio
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from skidway.wire.errors import Fault
from tests.simulation.loop import Crashed, ProcessLoop, Scheduler

if TYPE_CHECKING:
    from tests.simulation.machine import Machine, Process

CLIENTS = 0
"""The host of a client that has none of its own. Nodes are the hosts from 1 up; other clients are below 0."""

_REDIAL_SECONDS = 0.1


class Packet(NamedTuple):
    kind: str
    """"control", "fetch", "fetch reply", "call", "call reply", or "reset" for the end of a connection."""
    source: int
    target: int
    body: Any
    arrive: Callable[[], None]
    break_connection: Callable[[], None] | None = None


@dataclass
class Weather:
    """The chance of each mishap, for each packet."""

    loss: float = 0.0
    repeat: float = 0.0
    late: float = 0.0
    late_seconds: float = 0.0


@dataclass(eq=False)
class Hold:
    """Keeps back the packets that match, until it is ended."""

    network: Network
    matches: Callable[[Packet], bool]
    packets: list[Packet] = field(default_factory=list)

    def release(self) -> None:
        for packet in self._end():
            self.network.transmit(packet)

    def drop(self) -> None:
        for packet in self._end():
            if packet.break_connection is not None:
                packet.break_connection()

    def _end(self) -> list[Packet]:
        if self in self.network.holds:
            self.network.holds.remove(self)
        packets, self.packets = self.packets, []
        return packets


class Network:
    def __init__(self, scheduler: Scheduler, rng: random.Random) -> None:
        self.machines: dict[int, Machine] = {}
        self.weather: Weather | None = None
        self.holds: list[Hold] = []
        self.on_packet: Callable[[Packet], None] | None = None
        self.scheduler = scheduler
        self._rng = rng
        self._cut: set[tuple[int, int]] = set()
        self._rejected: set[tuple[int, int]] = set()
        self._stalled: list[Packet] = []
        self._last_arrival: dict[tuple[int, int], float] = {}

    def cut(self, sources, targets) -> None:
        """One way only."""
        self._cut.update((source, target) for source in sources for target in targets if source != target)

    def reject(self, diallers, targets) -> None:
        """A firewall resets the connections that these make to those, and leaves alone the ones made the other way."""
        self._rejected.update((dialler, target) for dialler in diallers for target in targets if dialler != target)

    def rejects(self, dialler: int, target: int) -> bool:
        return (dialler, target) in self._rejected

    def partition(self, side, other_side) -> None:
        self.cut(side, other_side)
        self.cut(other_side, side)

    def isolate(self, node: int) -> None:
        """From the other nodes. Clients still reach it."""
        self.partition([node], self.machines)

    def heal(self) -> None:
        """A connection that stalled either carries on, with all that it was sent, or turns out to be broken."""
        self._cut.clear()
        self._rejected.clear()
        stalled, self._stalled = self._stalled, []
        for packet in stalled:
            if packet.break_connection is None or self._rng.random() < 0.5:
                self.transmit(packet)
            else:
                packet.break_connection()

    def hold(self, kind: str, source: int | None = None, target: int | None = None, where=None) -> Hold:
        def matches(packet: Packet) -> bool:
            on_route = packet.kind == kind and source in (None, packet.source) and target in (None, packet.target)
            return on_route and (where is None or bool(where(packet.body)))

        self.holds.append(Hold(self, matches))
        return self.holds[-1]

    def connects(self, source: int, target: int) -> bool:
        return (source, target) not in self._cut and (target, source) not in self._cut

    def latency(self) -> float:
        return 0.0002 + 0.002 * self._rng.random()

    def transmit(self, packet: Packet) -> None:
        for hold in self.holds:
            if hold.matches(packet):
                hold.packets.append(packet)
                return
        self.deliver(packet)

    def deliver(self, packet: Packet) -> None:
        """Past any hold."""
        route = (packet.source, packet.target)
        if packet.kind != "reset" and (route[::-1] if packet.kind.endswith(" reply") else route) in self._rejected:
            if packet.break_connection is not None:
                self.scheduler.world.call_later(self.latency(), packet.break_connection)
            return
        if route in self._cut:
            if packet.kind != "control":
                self._stalled.append(packet)
            return
        if self.on_packet is not None:
            self.on_packet(packet)
        world, rng, weather = self.scheduler.world, self._rng, self.weather
        if weather is not None and packet.kind != "reset":
            if rng.random() < weather.loss:
                if packet.break_connection is not None:
                    world.call_later(rng.random() * 0.3, packet.break_connection)
                return
            if packet.kind == "control" and rng.random() < weather.repeat:
                world.call_later(rng.random() * weather.late_seconds, packet.arrive)
            if rng.random() < weather.late:
                world.call_later(rng.random() * weather.late_seconds, packet.arrive)
                return
        arrival = self._last_arrival[route] = max(self._last_arrival.get(route, 0), self.scheduler.now + self.latency())
        world.call_at(arrival, packet.arrive)


class Call:
    """Runs `operation(node)` on the target's process. `reply` gets its result, its `Fault`, or a `ConnectionError`."""

    def __init__(self, network: Network, loop: ProcessLoop, kind: str, source: int, target: int, operation, body=None):
        self.reply = loop.create_future()
        self._network, self._kind, self._source, self._target = network, kind, source, target
        self._operation = operation
        self._task: asyncio.Task | None = None
        network.transmit(Packet(kind, source, target, body, self._arrive, self._break))

    def abandon(self) -> None:
        """The caller hangs up. The request may be served all the same."""
        self.reply.cancel()
        if self._task is not None and not self._task.done():
            hang_up = partial(self._task.get_loop().call_soon, self._task.cancel)
            self._network.transmit(Packet("reset", self._source, self._target, None, hang_up))

    def refuse(self) -> None:
        self._network.transmit(Packet("reset", self._target, self._source, None, self._break))

    def _arrive(self) -> None:
        machine = self._network.machines[self._target]
        if (process := machine.listener) is not None:
            process.calls[self] = None
            self._task = process.loop.create_task(self._serve(process))
        elif machine.powered:
            self.refuse()

    async def _serve(self, process: Process) -> None:
        try:
            answer = await self._operation(process.node)
        except Fault as fault:
            answer = fault
        except Exception as error:
            process.loop.call_exception_handler({"exception": error})
            return
        finally:
            process.calls.pop(self, None)
        if process.listening:
            arrive = partial(self._finish, answer)
            self._network.transmit(
                Packet(f"{self._kind} reply", self._target, self._source, answer, arrive, self._break)
            )

    def _break(self) -> None:
        self._finish(ConnectionError(f"the connection to node {self._target} broke"))

    def _finish(self, answer) -> None:
        if not self.reply.done():
            self.reply.set_result(answer)


class Port:
    """The `Network` of one process's `Environment`."""

    def __init__(self, network: Network, process: Process) -> None:
        self._network = network
        self._process = process
        self._source = process.machine.node_id
        self._watchers = []
        self._peers: dict[int, Process | None] = {}
        """The process that each link is connected to; None while it is being dialled."""

    def watch(self, watcher) -> None:
        self._watchers.append(watcher)

    def send(self, address: str, message) -> None:
        target = self._reach(address)
        if target not in self._peers:
            self._redial(target)
        elif (peer := self._peers[target]) is not None and (
            not peer.listening or self._network.rejects(self._source, target)
        ):
            self.peer_closed(target)
        self._network.transmit(Packet("control", self._source, target, message, partial(self._land, target, message)))

    async def open_stream(self, address: str, method) -> ReplicaStream:
        return ReplicaStream(self, address)

    def fetch(self, address: str, request) -> Call:
        async def serve(node):
            return await node.replicas.follower_sessions.answer(await node.accept_replicate(request))

        return Call(self._network, self._process.loop, "fetch", self._source, self._reach(address), serve, request)

    def peer_closed(self, target: int) -> None:
        if self._peers.get(target) is not None:
            self._redial(target)

    def _reach(self, address: str) -> int:
        if not self._process.alive:
            raise Crashed
        return node_at(address)

    def _land(self, target: int, message) -> None:
        if (process := self._network.machines[target].listener) is not None:
            process.loop.call_soon(process.node.receive, message)

    def _redial(self, target: int) -> None:
        self._peers[target] = None
        self._process.loop.call_later(self._network.latency(), self._dial, target)

    def _dial(self, target: int) -> None:
        loop, machine = self._process.loop, self._network.machines[target]
        rejected = self._network.rejects(self._source, target)
        if rejected or (machine.powered and self._network.connects(self._source, target)):
            listener = self._peers[target] = None if rejected else machine.listener
            for watcher in self._watchers:
                tell = watcher.link_connected if listener else watcher.link_refused
                loop.call_later(0.001, tell, address_of(target))
        if self._peers[target] is None:
            loop.call_later(_REDIAL_SECONDS, self._dial, target)


class ReplicaStream:
    def __init__(self, port: Port, address: str) -> None:
        self._port = port
        self._address = address
        self._calls: deque[Call] = deque()
        self._is_broken = False

    async def send(self, request) -> None:
        if self._is_broken:
            raise ConnectionError("the connection broke")
        self._calls.append(self._port.fetch(self._address, request))
        self._calls[-1].reply.add_done_callback(self._break_if_failed)

    async def receive(self):
        answer = await self._calls[0].reply
        self._calls.popleft()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        if self._port._process.alive:
            for call in self._calls:
                call.abandon()

    def _break_if_failed(self, reply) -> None:
        """The calls share a connection, so what breaks one breaks them all."""
        if not reply.cancelled() and isinstance(reply.result(), Exception):
            self._is_broken = True
            for call in self._calls:
                call._finish(reply.result())


def address_of(node: int) -> str:
    return f"node{node}:7400"


def node_at(address: str) -> int:
    return int(address[len("node") : -len(":7400")])
