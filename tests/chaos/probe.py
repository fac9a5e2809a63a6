"""Describes each topic named on stdin, as a line of JSON. It runs on a host that the test itself cannot reach from."""

import json
import sys
from dataclasses import asdict

from skidway.client import Admin, SkidwayError

if __name__ == "__main__":
    for line in sys.stdin:
        bootstrap, topic = line.split()
        try:
            with Admin(bootstrap, timeout=5) as admin:
                partitions = asdict(admin.describe_topic(topic))["partitions"]
        except SkidwayError:
            partitions = []
        print(json.dumps(partitions), flush=True)
