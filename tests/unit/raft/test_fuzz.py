"""Set SKIDWAY_RAFT_SEEDS to a count, or to FIRST:END, to run other seeds."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.unit.raft.cluster import Violation
from tests.unit.raft.fuzzer import Fuzzer
from tests.unit.raft.stock import stock_cluster_type

SEEDS = range(*map(int, os.environ.get("SKIDWAY_RAFT_SEEDS", "60").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_no_mix_of_faults_loses_a_commit_or_stops_convergence(seed):
    assert Fuzzer(seed).run().cluster.history


def test_the_fuzzer_finds_the_stock_library_unsafe(monkeypatch):
    cluster_type = stock_cluster_type(monkeypatch)
    verdicts = set()
    for seed in range(200):
        try:
            Fuzzer(seed, cluster_type, disk_faults=False).run()
            verdicts.add("passed")
        except Violation as violation:
            verdicts.add(str(violation).split(":")[0])
        # Some seeds must pass, or the fault could lie in how the library is set up here.
        if verdicts >= {"passed", "diverged"}:
            return
    pytest.fail(f"found only {verdicts}")


def test_a_seed_replays_byte_for_byte_in_another_process():
    program = """
import hashlib
from tests.unit.raft.cluster import Cluster
from tests.unit.raft.fuzzer import Fuzzer

digest = hashlib.sha256()

class Traced(Cluster):
    def post(self, packet):
        digest.update(repr((self.now, packet)).encode())
        super().post(packet)

for seed in range(3):
    Fuzzer(seed, Traced).run()
print(digest.hexdigest())
"""
    digests = {
        subprocess.run(
            [sys.executable, "-c", program],
            cwd=Path(__file__).parents[3],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            capture_output=True,
            check=True,
        ).stdout.splitlines()[-1]
        for hash_seed in ("1", "2")
    }
    assert len(digests) == 1
