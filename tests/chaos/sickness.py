"""Makes one real process's disk fail, hang or lag, and moves its wall clock, by preloading `sickness.c`.

Needs Linux with glibc, and a C compiler. Each order about the disk replaces the one before.

    sickness = Sickness(directory / "control", data_dir)
    subprocess.Popen(command, env=os.environ | sickness.environment)
    sickness.fail(errno.EROFS, Calls.WRITES | Calls.SYNCS)
    sickness.heal()
"""

import atexit
import enum
import errno
import functools
import os
import platform
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

_CLOCK = struct.Struct("q")
_DISK = struct.Struct("qqq4096s")
_HANG = -1


class Calls(enum.IntFlag):
    READS = 1
    WRITES = 2
    """Also making, cutting, renaming and removing files."""
    SYNCS = 4
    LOOKUPS = 8
    """Opening, `stat` and listing."""
    ALL = READS | WRITES | SYNCS | LOOKUPS


def why_unavailable():
    """Why this machine cannot make a process sick, or None if it can."""
    if platform.libc_ver()[0] != "glibc":
        return "disk and clock faults need Linux with glibc"
    return None if shutil.which("cc") else "disk and clock faults need a C compiler, as `cc`"


class Sickness:
    def __init__(self, control_file, data_dir):
        self._control_file = control_file
        self._data_dir = data_dir.resolve()
        control_file.write_bytes(bytes(_CLOCK.size + _DISK.size))

    @property
    def environment(self):
        return {"LD_PRELOAD": str(_library()), "SICKNESS_CONTROL": str(self._control_file)}

    def fail(self, error=errno.EIO, calls=Calls.ALL, under=""):
        """`under` narrows the fault to one file or folder of the data directory."""
        self._order_disk(calls, error, 0, under)

    def hang(self, calls=Calls.ALL, under=""):
        """The calls go ahead once the next order frees them."""
        self._order_disk(calls, 0, _HANG, under)

    def slow(self, seconds, calls=Calls.ALL, under=""):
        self._order_disk(calls, 0, round(seconds * 1e6), under)

    def move_clock(self, seconds):
        """To this far ahead of the true time; behind it if negative."""
        self._write(0, _CLOCK.pack(round(seconds)))

    def heal(self):
        self._order_disk(0, 0, 0, "")
        self.move_clock(0)

    def _order_disk(self, calls, error, delay_us, under):
        self._write(_CLOCK.size, _DISK.pack(calls, error, delay_us, bytes(self._data_dir / under)))

    def _write(self, position, data):
        with self._control_file.open("r+b") as file:
            os.pwrite(file.fileno(), data, position)


@functools.cache
def _library():
    directory = Path(tempfile.mkdtemp(prefix="skidway-sickness-"))
    atexit.register(shutil.rmtree, directory)
    library, source = directory / "sickness.so", Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-U_FORTIFY_SOURCE", "-o", library, source, "-ldl"], check=True)
    return library
