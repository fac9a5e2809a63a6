"""Who is calling a consumer: which thread or task, and whether it has interrupted the program to do so."""

from __future__ import annotations

import asyncio
import inspect
import signal
import sys
import threading
from types import FrameType


def current() -> object:
    """The task that is running, or else the thread or greenlet."""
    loop = asyncio._get_running_loop()
    return (loop and asyncio.current_task(loop)) or threading.current_thread()


def on_behalf_of(reader: object) -> object:
    """`asyncio.wait_for(consumer.poll())` makes a task for the one call, on behalf of the only other, if so."""
    if isinstance(reader, asyncio.Task):
        frame = getattr(reader.get_coro(), "cr_frame", None)
        if frame is not None and frame.f_globals.get("__name__", "").startswith("skidway.client."):
            others = asyncio.all_tasks() - {reader}
            return others.pop() if len(others) == 1 else reader
    return reader


def is_under_main_module() -> bool:
    """False in a thread or a greenlet, and in an atexit handler."""
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_name in ("<module>", "_run_module_as_main")


def is_interrupting() -> bool:
    """Whether this code runs because the program is being stopped, wherever it had got to."""
    if not isinstance(sys.exception(), Exception | None):  # Ctrl-C, sys.exit or a cancelled task.
        return True
    if not threading.current_thread().is_alive():  # Python marks the main thread as ended before it runs atexit.
        return True
    # A handler that has deleted its arguments can still be known by its code.
    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in (signal.SIGTERM, signal.SIGINT)]
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "__del__" or frame.f_code in handlers or _is_signal_handler(frame):
            return True
        frame = frame.f_back
    return False


def _is_signal_handler(frame: FrameType) -> bool:
    """Python passes a signal handler the frame that it has interrupted, which is also the one below its own."""
    if frame.f_back is None or (frame.f_code.co_argcount < 2 and not frame.f_code.co_flags & inspect.CO_VARARGS):
        return False
    names, star, _, values = inspect.getargvalues(frame)
    more = values.get(star or "")
    return any(value is frame.f_back for value in [*map(values.get, names), *(more if type(more) is tuple else ())])
