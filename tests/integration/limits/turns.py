"""A broker that measures the longest turn of its own event loop, in processor time, which load does not add to.

Each turn is compared with a fixed piece of work in the same process, so a slower processor is allowed more time.
"""

import struct
from contextlib import contextmanager

from skidway.client import Admin
from skidway.v1 import broker_pb2, group_pb2, group_pb2_grpc
from tests.integration.broker.serving import Stubs
from tests.integration.kafka.wire import Wire
from tests.integration.limits.lowered import one_broker

# Collections of garbage are left out: which turn they fall in is chance.
_PROBE = """
import asyncio, gc, mmap, struct, time
with open(%r, "r+b") as file:
    shared = mmap.mmap(file.fileno(), 16)
began = time.thread_time()
sum(len(str(n)) for n in range(400_000))
struct.pack_into("d", shared, 8, time.thread_time() - began)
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
    if spent > struct.unpack_from("d", shared)[0]:
        struct.pack_into("d", shared, 0, spent)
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
    def short_turns(self, references=2):
        with self._turns.open("r+b") as file:
            file.write(bytes(8))
        yield
        self.broker.Metadata(broker_pb2.MetadataRequest(), timeout=60)  # The last turn has then been measured.
        longest, reference = struct.unpack("dd", self._turns.read_bytes())
        print(f"the longest turn took {longest * 1000:.0f} ms, and the reference {reference * 1000:.0f} ms")
        assert longest < references * reference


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
