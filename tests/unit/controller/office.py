"""A controller whose brokers are played by the test, and whose every change goes through its stored form."""

import itertools
import random

from skidway.coordinator.controller.controller import Controller
from skidway.coordinator.controller.sessions import Sessions
from skidway.coordinator.metadata.changes import apply_change, decode_snapshot, encode_change, encode_snapshot
from skidway.coordinator.metadata.image import Image
from skidway.coordinator.metadata.levels import LATEST_LEVEL
from skidway.internal.v1 import peer_pb2 as pb


class Office:
    def __init__(self, brokers=3, level=LATEST_LEVEL):
        self.now = 0.0
        self.image = Image()
        self.sessions = Sessions(0, self.now)
        voters = {node: f"host{node}:1" for node in range(1, brokers + 1)}
        self.controller = Controller(0, voters, self.sessions, random.Random(1), self.now)
        self.running = {}
        self.reports = {}
        self._numbers = itertools.count(1)
        for node in voters:
            self.start(node, level=level)

    def start(self, node, clean=False, level=LATEST_LEVEL):
        clean_epoch = self.image.brokers[node].epoch if clean else 0
        self.running[node] = {"incarnation": f"process {next(self._numbers)}", "clean_epoch": clean_epoch}
        self.running[node]["known_level"] = level
        self.reports[node] = {}
        self.sessions.connected(node)
        self.settle()

    def kill(self, *nodes):
        for node in nodes:
            del self.running[node]
            self.sessions.refused(node)
        self.settle()

    def report(self, node, **fields):
        self.reports[node] = fields
        self.settle()

    def report_end(self, node, last_epoch, end_offset):
        where = {"topic_id": self.topic.id, "leader_epoch": self.partition.leader_epoch}
        self.report(node, log_ends=[pb.LogEnd(**where, last_epoch=last_epoch, end_offset=end_offset)])

    def propose(self, isr, node=None, epoch=None, joiners=None):
        p = self.partition
        proposal = pb.IsrProposal(
            topic_id=self.topic.id,
            partition_epoch=p.partition_epoch if epoch is None else epoch,
            isr=isr,
            joiner_epochs=joiners or {n: self.image.brokers[n].epoch for n in isr if n not in p.isr},
        )
        self.report(node or p.leader, proposals=[proposal])

    def ask(self, request_id=None, **kind):
        request = pb.Request(id=request_id or str(next(self._numbers)), **kind)
        self.controller.submit(request)
        self.settle()
        return self.image.outcomes[request.id]

    def create(self, name="t", partitions=1, **fields):
        return self.ask(create_topic=pb.CreateTopic(name=name, partitions=partitions, **fields))

    def wait(self, seconds):
        for _ in range(round(seconds * 4)):
            self.now += 0.25
            self.settle()

    def settle(self):
        for _ in range(10):
            for node, process in self.running.items():
                self.beat(node, **process, **self.reports[node])
            decided = self.controller.decide(self.image, self.now)
            if decided is None:
                return
            self.image = apply_change(self.image, encode_change(self.image, decided))
            assert self.image == decided == decode_snapshot(encode_snapshot(decided))
        raise AssertionError("the controller keeps changing its mind")

    def beat(self, node, incarnation, **fields):
        broker = self.image.brokers.get(node)
        usual = {"version": self.image.version, "known_epoch": broker.epoch if broker else 0, "hears": [0]}
        usual |= {"echoes": {0: self.now}, "known_level": LATEST_LEVEL}
        if self.sessions.admit(node, incarnation, self.now):
            self.sessions.record(node, pb.Status(sequence=next(self._numbers), **usual | fields), self.now)

    @property
    def topic(self):
        return self.image.topics["t"]

    @property
    def partition(self):
        return self.topic.partitions[0]

    @property
    def live(self):
        return list(self.image.live_epochs)
