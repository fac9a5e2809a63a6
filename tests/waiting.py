"""Waiting for a real cluster: always on a condition, always with a deadline."""

import time

from skidway.client import ClosedError, InvalidArgumentError, SkidwayError


def wait_for(condition, what, timeout=60.0, step=0.02):
    """Return the first true value of `condition()`.

    A client error counts as not yet, unless it is a mistake of the caller's, which waiting cannot mend. So does a
    missing file: a broker may remove a segment between a listing and the read.
    """
    deadline = time.monotonic() + timeout
    while True:
        try:
            last = condition()
        except (InvalidArgumentError, ClosedError):
            raise
        except (SkidwayError, FileNotFoundError) as error:
            last = error
        else:
            if last:
                return last
        if time.monotonic() > deadline:
            raise AssertionError(f"still waiting for {what} after {timeout} s; last saw {last!r}")
        time.sleep(step)


def wait_until_in_sync(admin, topic):
    """Return the topic's partitions once every replica is in sync and every record is committed."""

    def settled():
        partitions = admin.describe_topic(topic).partitions
        whole = all(
            sorted(p.isr) == sorted(p.replicas) and p.error is None and p.high_watermark == p.log_end_offset
            for p in partitions
        )
        return partitions if whole else None

    return wait_for(settled, f"every replica of {topic} to be in sync")
