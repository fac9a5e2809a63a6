"""Server processes, and what Linux says that they have used."""

import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from tests import waiting


def wait_for(condition, what, step=0.05):
    """With the patience for a JVM that starts on a busy machine."""
    return waiting.wait_for(condition, what, 400.0, step)


def _cpu_seconds(stat):
    fields = stat.rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def cpu_seconds(pid):
    return _cpu_seconds(Path(f"/proc/{pid}/stat").read_text())


def compiler_seconds(pid):
    """The CPU time of a JVM's just-in-time compilers."""
    total = 0.0
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):  # It has ended.
            stat = (thread / "stat").read_text()
            total += _cpu_seconds(stat) if " CompilerThre" in stat else 0.0
    return total


def peak_mib(pid):
    """The most resident memory since the process began, or since `forget_peak`."""
    return _status_mib(pid, "VmHWM")


def resident_mib(pid):
    return _status_mib(pid, "VmRSS")


def _status_mib(pid, name):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) / 1024


def forget_peak(pid):
    Path(f"/proc/{pid}/clear_refs").write_text("5")


class Server:
    def __init__(self, command, port, log):
        self.port = port
        self.log = log
        self._command = [str(word) for word in command]
        self._process = None

    @property
    def pid(self):
        """None while it is down."""
        return self._process.pid if self._process and self._process.poll() is None else None

    def launch(self):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("SKIDWAY_")}
        with self.log.open("ab") as log:
            # In its own session, as a service is, so that a JVM's many threads do not crowd out its client.
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
            )

    def await_port(self, step=0.05):
        def listens():
            if self.pid is None:
                raise RuntimeError(f"{self._command[0]} exited: {self.log.read_text(errors='replace')[-600:]}")
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_for(listens, f"port {self.port} to open", step=step)

    def stop(self):
        self._process.terminate()
        self._process.wait(60)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()
