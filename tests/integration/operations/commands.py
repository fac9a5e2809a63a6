"""The `skidway` command, and clusters whose later brokers join while they run."""

import subprocess
from contextlib import contextmanager

from skidway.broker.testing import Cluster
from tests.integration.broker.serving import SKIDWAY, clean_environment


def skidway(*arguments, code=0, **environment):
    done = subprocess.run(
        [SKIDWAY, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=170,
        env=clean_environment(**environment),
    )
    assert done.returncode == code, done.stderr
    return done


@contextmanager
def voters_only(directory, brokers, **options):
    """A cluster of which only the three voters are started."""
    cluster = Cluster(directory, brokers, **options)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        for node in (1, 2, 3):
            cluster.nodes[node]._launch()
        for node in (1, 2, 3):
            cluster.nodes[node]._await([1, 2, 3])
        yield cluster
    finally:
        cluster.__exit__()
