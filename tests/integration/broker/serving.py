"""`skidway serve` as a user runs it, and a broker's API through generated stubs alone."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import grpc
from google.rpc import error_details_pb2, status_pb2

from skidway.v1 import admin_pb2_grpc, broker_pb2, broker_pb2_grpc

SKIDWAY = str(Path(sys.executable).with_name("skidway"))


def clean_environment(**added):
    return {name: value for name, value in os.environ.items() if not name.startswith(("SKIDWAY_", "PYTEST_"))} | added


@contextmanager
def running(*arguments, log, **environment):
    with open(log, "ab") as output:
        process = subprocess.Popen(
            [SKIDWAY, *map(str, arguments)], stdout=output, stderr=output, env=clean_environment(**environment)
        )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()


def refusal(*arguments, **environment):
    """The last line on stderr of a command that must fail by itself, without a traceback."""
    done = subprocess.run(
        [SKIDWAY, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=60,
        env=clean_environment(**environment),
    )
    assert done.returncode in (1, 2), done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stderr.splitlines()[-1]


class Stubs:
    def __init__(self, address):
        self.channel = grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)])
        self.broker = broker_pb2_grpc.BrokerServiceStub(self.channel)
        self.admin = admin_pb2_grpc.AdminServiceStub(self.channel)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.channel.close()

    def produce(self, topic, *values, partition=None, key=None, **fields):
        records = [broker_pb2.NewRecord(value=value, key=key, partition=partition) for value in values]
        return self.broker.Produce(
            broker_pb2.ProduceRequest(topic=topic, records=records, **fields), timeout=60
        ).results

    def fetch(self, topic, partition=0, offset=0, **fields):
        request = broker_pb2.FetchRequest(topic=topic, partition=partition, offset=offset, **fields)
        return self.broker.Fetch(request, timeout=60)

    def read_all(self, topic, partition=0, offset=0):
        records = []
        while True:
            reply = self.fetch(topic, partition, offset)
            records += reply.records
            offset = reply.next_offset
            if offset >= reply.high_watermark:
                return records


def reason(error):
    """The ErrorInfo reason of a failed call."""
    status = status_pb2.Status.FromString(dict(error.trailing_metadata())["grpc-status-details-bin"])
    info = error_details_pb2.ErrorInfo()
    assert status.details[0].Unpack(info)
    assert info.domain == "skidway"
    return info.reason
