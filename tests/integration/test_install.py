"""Installed outside the checkout, Skidway works the same."""

import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.integration.broker.serving import clean_environment

ROOT = Path(__file__).parents[2]
USER_TEST = """
import skidway
from skidway.client import Consumer, Producer

def test_round_trip(skidway_broker):
    assert "installed" in skidway.__file__
    with Producer(skidway_broker.address) as producer:
        producer.send("t", b"v")
    with Consumer(skidway_broker.address, ["t"], group="g") as consumer:
        assert next(iter(consumer)).value == b"v"
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=500, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_a_wheel_built_without_a_compiler_holds_every_file_and_runs(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT, env=clean_environment(CC="no-such-compiler"))
    (wheel,) = tmp_path.glob("skidway-*.whl")
    packed = set(zipfile.ZipFile(wheel).namelist())
    for folder in ("broker", "client", "coordinator", "protos/skidway"):
        for path in (ROOT / folder).rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                assert f"skidway/{path.relative_to(ROOT).as_posix().removeprefix('protos/skidway/')}" in packed

    environment = tmp_path / "installed"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    python = environment / "bin" / "python"
    run(*pip, "--python", python, "install", "--no-deps", wheel)
    # The dependencies are borrowed from this environment. Its own link to the checkout is not followed that way.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    (tmp_path / "test_user.py").write_text(USER_TEST)
    assert "1 passed" in run(python, "-m", "pytest", "test_user.py", cwd=tmp_path, env=clean_environment())
    assert "--voters" in run(environment / "bin" / "skidway", "serve", "--help", cwd=tmp_path)
