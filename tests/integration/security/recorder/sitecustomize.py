"""With this folder on its PYTHONPATH, a broker prints a line whenever a front end's request reaches the node.

Front ends are given only `Operations`, so it is enough to watch the node and the gateway that those are given.
"""

import os

from skidway.broker.operations import Operations, monitoring

NO_DATA = {"config", "env", "node_id", "tasks", "meters", "memory", "compute", "on_image", "is_ready", "health"}
PARTS = {
    "admin",
    "partitions",
    "groups",
    "classic",
    "queues",
    "records",
    "subscriptions",
    "transactions",
    "coordinator",
    "peers",
}


class Recorder:
    def __init__(self, target, path):
        self.target, self._path = target, path

    def __getattr__(self, name):
        value, path = getattr(self.target, name), f"{self._path}.{name}"
        if name in NO_DATA:
            return value
        if name in PARTS:
            return Recorder(value, path)
        if not callable(value):
            os.write(2, f"REACHED {path}\n".encode())
            return value

        def call(*arguments, **options):
            if arguments[:1] != ([],):  # What is left of a request whose every part was denied.
                os.write(2, f"REACHED {path}\n".encode())
            return value(*arguments, **options)

        return call


def construct(self, node, gateway, guard, original=Operations.__init__):
    original(self, Recorder(node, "node"), Recorder(gateway, "gateway"), guard)


def activity(node, original=monitoring.Activity):
    """It samples the node by itself, so what counts is a look at its samples."""
    return Recorder(original(node.target), "activity")


Operations.__init__, monitoring.Activity = construct, activity
