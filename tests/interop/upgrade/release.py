"""The previous release, installed from this repository's history, and a cluster whose brokers run either version."""

import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from skidway.broker.testing import Broker, Cluster
from tests.integration.broker.serving import clean_environment
from tests.interop.programs import ROOT

COMMIT = "9ff7f55"
OLD = ROOT / "build" / f"release-{COMMIT}" / "bin"
NEW = Path(sys.executable).parent
_OLD_SETTINGS = {
    *("node-id", "voters", "listen", "http-listen", "kafka-listen", "data-dir", "auto-create-topics"),
    *("auth", "tls-cert", "tls-key", "tls-ca", "cluster-secret-file", "admin-secret-file"),
}


def install():
    """Into an environment of its own, with its own dependencies, which is kept for the next run."""
    stamp = OLD.parent / "install.stamp"
    if stamp.exists():
        return
    archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT], capture_output=True)
    if archive.returncode:
        pytest.fail(
            f"the upgrade test installs commit {COMMIT}, which this checkout lacks: clone the whole history, or run "
            f"`git fetch --unshallow`. git said: {archive.stderr.decode().strip()}",
            pytrace=False,
        )
    with tempfile.TemporaryDirectory() as source, tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it since 3.11.4.
        files.extractall(source)
        pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", "--python", OLD / "python"]
        subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", OLD.parent], check=True)
        subprocess.run([*pip, "install", f"{source}[kafka]"], check=True, env=clean_environment(SKIDWAY_COMPILE="0"))
    stamp.touch()


class MixedBroker(Broker):
    version = OLD
    """The folder of the programs that its next start runs."""

    def restart_as(self, version):
        self.stop()
        self.version = version
        self.start()

    def _launch(self):
        settings = {
            name: value for name, value in self._settings.items() if self.version == NEW or name in _OLD_SETTINGS
        }
        python = str(self.version / "python")
        with mock.patch.object(self, "_settings", settings), mock.patch.object(sys, "executable", python):
            super()._launch()


class MixedCluster(Cluster):
    def _broker(self, settings):
        return MixedBroker(settings, self._directory / f"node-{settings['node-id']}.log", self._has_quorum)
