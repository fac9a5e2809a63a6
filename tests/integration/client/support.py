"""What the client's tests share."""

import contextlib
import os
import subprocess
import sys
import textwrap

from skidway.client import Consumer, Producer
from tests.waiting import wait_for


def write(address, topic, count, first=0, **options):
    with Producer(address) as producer:
        return producer.send_many(topic, [b"%d" % n for n in range(first, first + count)], **options).result()


def read_all(address, topic, **options):
    with Consumer(address, [topic], to_end=True, **options) as consumer:
        return list(consumer)


def take(consumer, count):
    records = []

    def enough():
        if len(records) < count:
            records.extend(consumer.poll(0.2, count - len(records)))
        return len(records) == count

    wait_for(enough, f"{count} records")
    return records


def commits(admin, group):
    return [partition.committed_offset for partition in admin.describe_group(group).partitions]


@contextlib.contextmanager
def program(source, *arguments, first="", **options):
    """A Python program, whose arguments are in `argv`, that does not outlive the block. `first` runs first."""
    preamble = first + "import os, sys, time\nfrom skidway.client import *\nargv = sys.argv[1:]\n"
    command = [sys.executable, "-u", "-c", preamble + textwrap.dedent(source), *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # Python 3.12 warns of any fork in a process with threads.
    environment = options.pop("env", os.environ) | {"PYTHONWARNINGS": "ignore:This process:DeprecationWarning"}
    with subprocess.Popen(command, text=True, env=environment, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def run(source, *arguments, **options):
    """Runs a program that must succeed, and returns its stdout and stderr."""
    with program(source, *arguments, **options) as process:
        out, err = process.communicate(timeout=60)
    assert process.returncode == 0, f"exit code {process.returncode}: {err}"
    return out, err
