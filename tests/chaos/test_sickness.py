"""The preloaded library must really strike, or the tests that use it would pass on a healthy process."""

import errno
import os
import select
import subprocess
import sys
import time

import pytest

from tests.chaos.sickness import Calls, Sickness, why_unavailable

pytestmark = pytest.mark.skipif(why_unavailable() is not None, reason=str(why_unavailable()))

_EVALUATOR = """
import os, sqlite3, sys, time
root = sys.argv[1]
fd = os.open(root + "/file", os.O_RDWR | os.O_CREAT)
database = sqlite3.connect(root + "/database")
for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except (OSError, sqlite3.Error) as error:
        print("failed:", getattr(error, "errno", error), flush=True)
"""
_EXPRESSIONS = {
    Calls.READS: ["os.pread(fd, 1, 0)", "os.preadv(fd, [bytearray(1)], 0)"],
    Calls.WRITES: ["os.pwrite(fd, b'x', 0)", "os.truncate(root + '/file', 0)", "open(root + '/new', 'w').close()"],
    Calls.SYNCS: ["os.fsync(fd)", "os.fdatasync(fd)"],
    Calls.LOOKUPS: ["os.stat(root + '/file')", "os.listdir(root)", "os.statvfs(root)"],
}


@pytest.fixture
def sickness(tmp_path):
    return Sickness(tmp_path / "control", tmp_path)


@pytest.fixture
def process(tmp_path, sickness):
    command, env = [sys.executable, "-c", _EVALUATOR, tmp_path.resolve()], os.environ | sickness.environment
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as process:
        assert evaluate(process, "1") == "1"
        yield process
        process.kill()


def evaluate(process, expression):
    print(expression, file=process.stdin, flush=True)
    return process.stdout.readline().strip()


def test_only_the_chosen_calls_fail_and_only_under_the_chosen_path(sickness, process):
    for struck in _EXPRESSIONS:
        sickness.fail(errno.EROFS, struck)
        for calls, expressions in _EXPRESSIONS.items():
            for expression in expressions:
                assert (evaluate(process, expression) == f"failed: {errno.EROFS}") == (calls == struck), expression
    sickness.fail(calls=Calls.WRITES, under="database")
    assert evaluate(process, "database.execute('create table t (a)')") == "failed: disk I/O error"
    assert evaluate(process, "os.pwrite(fd, b'x', 0)") == "1"


def test_calls_lag_or_hang_until_the_disk_heals(sickness, process):
    sickness.slow(0.05)
    began = time.monotonic()
    assert evaluate(process, "os.fsync(fd)") == "None"
    assert time.monotonic() - began >= 0.05
    sickness.hang(Calls.SYNCS)
    print("os.fsync(fd)", file=process.stdin, flush=True)
    assert select.select([process.stdout], [], [], 0.2) == ([], [], [])
    sickness.heal()
    assert process.stdout.readline() == "None\n"


def test_the_wall_clock_moves_either_way(sickness, process):
    for seconds in (86_400, -86_400, 0):
        sickness.move_clock(seconds)
        assert float(evaluate(process, "time.time()")) == pytest.approx(time.time() + seconds, abs=600)
