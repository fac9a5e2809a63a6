"""One broker in a child process."""

from __future__ import annotations

import json
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

_START_SECONDS = 60.0
_STOP_SECONDS = 30.0


class Broker:
    """A broker of a `Cluster`. It keeps its address and its data when it is killed and started again."""

    def __init__(self, settings: Mapping[str, str], log_file: Path | None, has_quorum: Callable[[], bool]) -> None:
        self.node_id = int(settings["node-id"])
        self.address = settings["listen"]
        self.console_url = f"{'https' if 'tls-cert' in settings else 'http'}://{settings['http-listen']}"
        self.data_dir = Path(settings["data-dir"])
        self._settings = settings
        self._log_file = log_file
        self._has_quorum = has_quorum
        self._process: subprocess.Popen[bytes] | None = None
        self._paused = False
        self._said = b""

    @property
    def kafka_address(self) -> str:
        """For Kafka clients."""
        return self._settings["kafka-listen"]

    @property
    def pid(self) -> int | None:
        """The process id, or None while the broker is down."""
        return self._process.pid if self._process is not None and self._process.poll() is None else None

    def start(self) -> None:
        """Start the broker. Returns once it is live or, if too few voters run for that, once it listens."""
        self._launch()
        self._await([self.node_id] if self._has_quorum() else [])

    def kill(self) -> None:
        """As `kill -9`."""
        self._signal(signal.SIGKILL)
        self._reap()

    def stop(self) -> None:
        """Stop cleanly, handing partitions over first."""
        self._terminate()
        self._reap()

    def pause(self) -> None:
        """Freeze the process, as a long stall of its machine would."""
        self._signal(signal.SIGSTOP)
        self._paused = True

    def resume(self) -> None:
        self._signal(signal.SIGCONT)
        self._paused = False

    def log(self) -> str:
        """All that the broker has logged: one JSON object a line."""
        return self._log_file.read_text(errors="replace") if self._log_file and self._log_file.exists() else ""

    def _launch(self) -> None:
        if self.pid is not None:
            raise RuntimeError(f"broker {self.node_id} is running already")
        self._reap()
        log = os.open(self._log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644) if self._log_file else None
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "skidway.broker.commands.child", json.dumps(self._settings)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        finally:
            if log is not None:
                os.close(log)
        self._paused, self._said = False, b""

    def _await(self, live: Collection[int]) -> None:
        """Until the broker has started, and sees these brokers live."""
        if self._process is None or self._process.stdout is None:
            raise RuntimeError(f"broker {self.node_id} is not running")
        deadline = time.monotonic() + _START_SECONDS
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            while not self._said or not set(live) <= set(map(int, self._said.splitlines()[-1].split()[1:])):
                if not selector.select(deadline - time.monotonic()):
                    raise RuntimeError(self._failure(f"did not join its cluster in {_START_SECONDS:.0f} s"))
                said = os.read(self._process.stdout.fileno(), 65536)
                if not said:
                    raise RuntimeError(self._failure(f"exited with status {self._process.wait()}"))
                self._said = said

    def _failure(self, what: str) -> str:
        return "\n".join([f"broker {self.node_id} {what}", *self.log().splitlines()[-20:]])

    def _signal(self, number: signal.Signals) -> None:
        if self._process is not None:
            self._process.send_signal(number)

    def _terminate(self) -> None:
        self._signal(signal.SIGTERM)
        self.resume()

    def _reap(self) -> None:
        process = self._process
        if process is None:
            return
        try:
            process.communicate(timeout=_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.communicate()
            raise RuntimeError(self._failure(f"did not stop in {_STOP_SECONDS:.0f} s, and was killed")) from None
        finally:
            self._process = None
