"""A thread for the application's code that the client has to call by itself: log handlers and delivery callbacks.

Functions run one at a time, in order. Handing one over never blocks, so the I/O thread may do it. Under gevent or
eventlet this thread is a greenlet, as the application's code expects.
"""

from __future__ import annotations

import threading
import traceback
from collections import deque
from collections.abc import Callable

from skidway.client._connection import native
from skidway.client._connection.latch import Latch


class CallbackThread:
    def __init__(self, name: str) -> None:
        self._name = name
        self._calls: deque[Callable[[], object]] = deque()
        self._called = Latch()
        self._first: dict[None, threading.Thread] = {}
        self._stopping = False

    @property
    def backlog(self) -> int:
        return len(self._calls)

    def start(self) -> None:
        """From an application thread, any number of times."""
        if not self._first:
            thread = threading.Thread(target=self._run, name=self._name, daemon=True)
            if self._first.setdefault(None, thread) is thread:
                thread.start()

    def submit(self, function: Callable[[], object]) -> None:
        self._calls.append(function)
        self._called.set()

    def stop(self) -> None:
        """It ends when it has run what it has been given."""
        self._stopping = True
        self._called.set()

    def caught_up(self) -> Latch:
        """Set when all that has been submitted so far has run, and at once for a caller that is part of that."""
        latch = Latch()
        thread = self._first.get(None)
        if not self._calls or thread is None or thread is threading.current_thread():
            latch.set()
        else:
            self.submit(latch.set)
            if not self._first:  # It has just ended, so there was nothing left.
                latch.set()
        return latch

    def _run(self) -> None:
        while True:
            try:
                return self._serve()
            except (SystemExit, KeyboardInterrupt, Exception) as error:
                # A signal handler runs on whichever greenlet it interrupts, and what it raises is not meant for us.
                if not native.raise_in_main_greenlet(error):
                    raise

    def _serve(self) -> None:
        while True:
            self._called = called = Latch()
            stopping = self._stopping
            while self._calls:
                try:
                    self._calls[0]()
                except BaseException:  # Even sys.exit() must not cost the calls behind it.
                    traceback.print_exc()
                self._calls.popleft()
            if stopping:
                self._first.clear()
                if not self._calls or self._first.setdefault(None, me := threading.current_thread()) is not me:
                    return
            else:
                called.wait()
