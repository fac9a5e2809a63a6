"""A `Cluster` on loopback in which `sickness[node]` steers that broker's disk and its clock."""

import os
from unittest import mock

from skidway.broker.testing import Cluster
from tests.chaos.sickness import Sickness


class SicklyCluster(Cluster):
    def __init__(self, directory, brokers=3, **options):
        super().__init__(directory, brokers, **options)
        self.sickness = {}
        for node, broker in self.nodes.items():
            self.sickness[node] = Sickness(directory / f"node-{node}.sickness", broker.data_dir)
            broker._launch = mock.patch.dict(os.environ, self.sickness[node].environment)(broker._launch)

    def heal(self):
        for sickness in self.sickness.values():
            sickness.heal()

    def stop(self):
        self.heal()
        super().stop()
