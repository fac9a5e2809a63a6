"""Running the programs that read the files in deploy/."""

import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

DEPLOY = Path(__file__).parents[3] / "deploy"


def needs(*programs):
    missing = [name for name in programs if shutil.which(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {missing}")


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def background(command, log, **options):
    with open(log, "ab") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
