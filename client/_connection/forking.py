"""What becomes of a process's clients when it forks.

gRPC's threads do not survive a fork, and a child that touches what they left hangs. So all connections are closed
before a fork and made again after it, and a child for which that did not work refuses at once.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import weakref
from typing import Protocol

from skidway.client._connection import io_thread, link, native

_QUIET_TIMEOUT = 2.0


class Client(Protocol):
    def _after_fork(self) -> None:
        """In the child: forget whatever belongs to the parent."""


class _Fork:
    """Its locks never let another greenlet run, which could fork too."""

    def __init__(self) -> None:
        self.quiet, self.over = native.new_lock(), native.new_lock()
        self.quiet.acquire()
        self.over.acquire()
        self.grpc_was_running = False


is_child = False
_one_at_a_time = native.new_reentrant_lock()
_under_way: list[_Fork] = []
_clients: weakref.WeakSet[Client] = weakref.WeakSet()
# Freeing these in a child would run clean-up code on the parent's sockets.
_inherited: list[object] = []


def register(client: Client) -> None:
    _clients.add(client)


def keep_inherited(thing: object) -> None:
    _inherited.append(thing)


async def _stand_still(fork: _Fork) -> None:
    paused = list(io_thread.state.residents)
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_QUIET_TIMEOUT):
                await asyncio.gather(*(resident.pause() for resident in paused))
        with link.held_back():
            await link.release_grpc(_QUIET_TIMEOUT)
            fork.quiet.release()
            fork.over.acquire()  # Blocks the loop on purpose: the child must not inherit a thread's half-done work.
    finally:
        for resident in paused:
            resident.resume()


def _before() -> None:
    _one_at_a_time.acquire()
    _under_way.append(fork := _Fork())
    if io_thread.started() and not io_thread.is_current():
        io_thread.Job(_stand_still(fork))
        fork.quiet.acquire(timeout=3 * _QUIET_TIMEOUT)
    fork.grpc_was_running = link.grpc_is_running()


def _in_parent() -> None:
    _under_way.pop().over.release()
    _one_at_a_time.release()


def _in_child() -> None:
    global is_child, _one_at_a_time
    is_child, _one_at_a_time = True, native.new_reentrant_lock()
    _inherited.extend([io_thread.state, *link.forget_all()])
    io_thread.state = io_thread.State(unusable=io_thread.state.unusable or _under_way.pop().grpc_was_running)
    native.forget_threads()
    for client in list(_clients):
        client._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
