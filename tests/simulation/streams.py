"""A two-way stream over the simulated network. Like TCP, it keeps order, and breaks rather than lose a message."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial

from skidway.wire.errors import Fault
from tests.simulation.loop import ProcessLoop
from tests.simulation.network import Network, Packet

_KEEPALIVE_SECONDS = 3.0


class _Pipe:
    """One direction. An exception ends it, and is raised to the reader after all that was sent before."""

    def __init__(self, transmit: Callable[[object, Callable[[], None]], None]) -> None:
        self._transmit = transmit
        self._sent = self._arrived = 0
        self._early: dict[int, object] = {}
        self._unread: deque[object] = deque()
        self._reader: asyncio.Future | None = None

    def send(self, message: object) -> None:
        self._transmit(message, partial(self._arrive, self._sent, message))
        self._sent += 1

    def put(self, message: object) -> None:
        self._unread.append(message)
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    async def read(self):
        while not self._unread:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        if isinstance(self._unread[0], Exception):
            raise self._unread[0]
        return self._unread.popleft()

    def __aiter__(self):
        return self

    __anext__ = read

    def _arrive(self, number: int, message: object) -> None:
        self._early[number] = message
        while self._arrived in self._early:
            self.put(self._early.pop(self._arrived))
            self._arrived += 1


class Stream:
    """The caller's end. `serve(node, requests, write)` runs on the target from the first request on.

    `receive` raises the `Fault` with which that ended, `EOFError` if it returned, or else `ConnectionError`.
    """

    def __init__(self, network: Network, loop: ProcessLoop, source: int, target: int, serve) -> None:
        self._network, self._loop, self._source, self._target = network, loop, source, target
        self._serve = serve
        self._requests = _Pipe(self._transmit_request)
        self._replies = _Pipe(self._transmit_reply)
        self._process = None
        self._task: asyncio.Task | None = None
        self._closed = self._began_unheard = False
        self._keepalive = loop.call_later(_KEEPALIVE_SECONDS, self._ping, False)

    async def send(self, request) -> None:
        if self._closed:
            raise ConnectionError(f"the connection to node {self._target} broke")
        self._requests.send(request)
        await asyncio.sleep(0)  # A real write lets other tasks run, and what they change must not go unnoticed.

    async def receive(self):
        return await self._replies.read()

    def finish_sending(self) -> None:
        self._requests.send(StopAsyncIteration())

    def close(self) -> None:
        """The caller hangs up. Requests that are on their way may be served all the same."""
        if not self._closed:
            self._closed = True
            self._keepalive.cancel()
            if self._task is None or not self._task.done():
                self._network.transmit(Packet("reset", self._source, self._target, None, self._stop_serving))

    def refuse(self) -> None:
        self._network.transmit(Packet("reset", self._target, self._source, None, self._break))

    def _transmit_request(self, message: object, arrive: Callable[[], None]) -> None:
        land = partial(self._land, arrive)
        self._network.transmit(Packet("call", self._source, self._target, message, land, self._break))

    def _transmit_reply(self, message: object, arrive: Callable[[], None]) -> None:
        if self._process.listening:
            self._network.transmit(Packet("call reply", self._target, self._source, message, arrive, self._break))

    def _land(self, arrive: Callable[[], None]) -> None:
        machine = self._network.machines[self._target]
        # A connection that began while the machine had no power cannot go on with the process that runs there now.
        self._began_unheard |= self._process is None and not machine.powered
        if self._process is None and machine.listener is not None and not self._began_unheard:
            self._process = machine.listener
            self._process.calls[self] = None
            self._task = self._process.loop.create_task(self._run())
        if self._process is not None and self._process.listening:
            arrive()
        elif machine.powered:
            self.refuse()

    async def _run(self) -> None:
        async def write(reply) -> None:
            self._replies.send(reply)

        try:
            await self._serve(self._process.node, self._requests, write)
            self._replies.send(EOFError())
        except Fault as fault:
            self._replies.send(fault)
        except Exception as error:
            self._process.loop.call_exception_handler({"exception": error})
        finally:
            self._process.calls.pop(self, None)

    def _stop_serving(self) -> None:
        if self._task is not None:
            self._process.loop.call_soon(self._task.cancel)

    def _ping(self, missed_one: bool) -> None:
        process = self._process
        answers = process is not None and process.listening and not process.loop.frozen
        missed = not (answers and self._network.connects(self._source, self._target))
        if missed and missed_one:
            self._break()
        else:
            self._keepalive = self._loop.call_later(_KEEPALIVE_SECONDS, self._ping, missed)

    def _break(self) -> None:
        self._replies.put(ConnectionError(f"the connection to node {self._target} broke"))
        self.close()
