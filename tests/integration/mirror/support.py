from contextlib import contextmanager

from skidway.client import Consumer
from tests.integration.cli.conftest import Shell
from tests.waiting import wait_for


@contextmanager
def shell_for(address):
    shell = Shell(address)
    try:
        yield shell
    finally:
        for process in shell.started:
            with process:
                process.kill()


def bounds(admin, topic):
    return [(p.log_start_offset, p.high_watermark) for p in admin.describe_topic(topic).partitions]


def commits(admin, group):
    return {(p.topic, p.partition): p.committed_offset for p in admin.describe_group(group).partitions}


def read(cluster, topic, count):
    """The first `count` records, with all that they hold, by partition and offset."""
    found = []
    with Consumer(cluster.address, topic, start="earliest") as consumer:
        wait_for(lambda: found.extend(consumer.poll(0.1)) or len(found) >= count, f"{count} records of {topic}")
    return sorted((r.partition, r.offset, r.key, r.value, list(r.headers), r.timestamp_ms) for r in found)
