"""The fixed set of seeds. `make simulate` runs more."""

import pytest

from tests.simulation.seeds import Run


@pytest.mark.parametrize("seed", range(40))
def test_the_cluster_keeps_its_promises(seed):
    """To see a failure unfold: python -m tests.simulation SEED --trace"""
    Run(seed).play()
