"""A broker that measures the longest turn of its own event loop, in processor time, which load does not add to.

Each turn is compared with a fixed piece of work in the same process, so a slower processor is allowed more time. A
virtual machine's speed changes from one second to the next, so that work is done again after each long turn.
"""

import struct
from contextlib import contextmanager

from skidway.client import Admin
from skidway.v1 import broker_pb2, group_pb2, group_pb2_grpc
from tests.integration.broker.serving import Stubs
from tests.integration.kafka.wire import Wire
from tests.integration.limits.lowered import one_broker

# These requests take seconds in all, so a loop that never gives way is far beyond this. The steps that cannot be
# divided take up to two references, and up to twice that when the host is slow to provide memory.
_REFERENCES = 5

# Collections of garbage are left out: which turn they fall in is chance.
_PROBE = """
import asyncio, gc, mmap, struct, time
with open(%r, "r+b") as file:
    shared = mmap.mmap(file.fileno(), 16)
def reference():
    began = time.thread_time()
    sum(len(str(n)) for n in range(400_000))
    return time.thread_time() - began
usual = reference()
collecting = [0.0]
def on_collection(phase, info):
    if asyncio._get_running_loop():
        collecting[0] += time.thread_time() * (1 if phase == "stop" else -1)
gc.callbacks.append(on_collection)
run_once = asyncio.BaseEventLoop._run_once
def measured(loop):
    began = time.thread_time() - collecting[0]
    run_once(loop)
    spent = time.thread_time() - collecting[0] - began
    longest, its_reference = struct.unpack_from("dd", shared)
    if spent * its_reference >= longest * usual:
        now = max(usual, reference()) if spent > usual else usual
        if spent * its_reference >= longest * now:
            struct.pack_into("dd", shared, 0, spent, now)
asyncio.BaseEventLoop._run_once = measured
"""


class MeasuredBroker(Stubs):
    """It has the topic "t", and the group "g" with a commit."""

    def __init__(self, server, admin, kafka, turns):
        super().__init__(server.address)
        self.groups = group_pb2_grpc.GroupServiceStub(self.channel)
        self.kafka, self.create_topic, self.http_address = kafka, admin.create_topic, server.http_address
        self._turns = turns
        admin.create_topic("t")
        self.groups.Commit(group_pb2.CommitRequest(group="g", offsets=[{"topic": "t"}]), timeout=60)

    @contextmanager
    def short_turns(self):
        with self._turns.open("r+b") as file:
            file.write(bytes(8))
        yield
        self.broker.Metadata(broker_pb2.MetadataRequest(), timeout=60)  # The last turn has then been measured.
        longest, reference = struct.unpack("dd", self._turns.read_bytes())
        print(f"the longest turn took {longest * 1000:.0f} ms, and the reference {reference * 1000:.0f} ms")
        assert longest < _REFERENCES * reference


@contextmanager
def measured_broker(directory):
    turns = directory / "turns"
    turns.write_bytes(bytes(16))
    with (
        one_broker(directory, _PROBE % str(turns)) as server,
        Admin(server.address) as admin,
        Wire(server.kafka_address) as kafka,
        MeasuredBroker(server, admin, kafka, turns) as broker,
    ):
        yield broker
