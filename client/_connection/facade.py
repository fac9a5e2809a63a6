"""Turns one asyncio implementation into a blocking method and an asyncio method, with its signature and docstring."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from skidway.client._connection import io_thread

P = ParamSpec("P")
T = TypeVar("T")
Core = TypeVar("Core")
Core_co = TypeVar("Core_co", covariant=True)


class Facade(Protocol[Core_co]):
    @property
    def _core(self) -> Core_co: ...


class RunOnIoThread(Protocol):
    """How a core, which runs in the application's thread, waits for work on the I/O thread."""

    def __call__(self, work: Coroutine[Any, Any, T], /) -> Coroutine[Any, Any, T]: ...


async def by_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Waits without ever suspending, so a core that waits only through this needs no event loop."""
    return io_thread.run_blocking(work)


by_awaiting = io_thread.run_async


def finish(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends."""
    try:
        work.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    work.close()
    raise RuntimeError("a blocking client's core tried to wait on an event loop")


def blocking(
    method: Callable[Concatenate[Core, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Facade[Core], P], T]:
    @functools.wraps(method)
    def call(self: Facade[Core], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(self._core, *args, **kwargs))

    return call


def awaitable(
    method: Callable[Concatenate[Core, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Facade[Core], P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: Facade[Core], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await method(self._core, *args, **kwargs)

    return call


def immediate(method: Callable[Concatenate[Core, P], T]) -> Callable[Concatenate[Facade[Core], P], T]:
    """For a method that never waits, and so is the same in both clients."""

    @functools.wraps(method)
    def call(self: Facade[Core], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(self._core, *args, **kwargs)

    return call
