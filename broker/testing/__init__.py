"""Real brokers for tests. Installing Skidway adds the pytest fixtures `skidway_broker` and `skidway_cluster`."""

from skidway.broker.testing._cluster import Cluster
from skidway.broker.testing._process import Broker

__all__ = ["Broker", "Cluster"]
