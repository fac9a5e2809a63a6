"""PySyncObj without our layer, in the shape of a member, to show that the fuzzer finds what the layer is for.

It gets every advantage: a journal that survives any crash, and no compaction.
"""

import copy
import random

import pysyncobj.syncobj
from pysyncobj import SyncObj, SyncObjConf, replicated
from pysyncobj.journal import MemoryJournal
from pysyncobj.node import Node
from pysyncobj.transport import Transport

from skidway.coordinator.raft.api import RaftStatus
from tests.unit.raft.cluster import Cluster, Packet


class PerfectJournal(MemoryJournal):
    def crash(self):
        """Nothing is lost."""


class Log(SyncObj):
    @replicated
    def put(self, payload):
        self.voter.apply(payload)


class StockMember(Transport):
    def __init__(self, voter, voters, timing):
        super().__init__(None, None, None)
        self.voter, self.inbox = voter, []
        conf = SyncObjConf(
            autoTick=False,
            appendEntriesPeriod=0.09,
            raftMinTimeout=timing.min_silence,
            raftMaxTimeout=timing.max_silence,
            leaderFallbackTimeout=timing.quorum_timeout,
        )
        peers = [Node(peer) for peer in voters if peer != voter.node_id]
        self.log = Log(Node(voter.node_id), peers, conf, nodeClass=Node, transport=self)
        self.log.voter = voter
        for peer in peers:
            self._onNodeConnected(peer)

    def send(self, node, message):
        self.voter.cluster.post(Packet(self.voter.node_id, node.id, copy.copy(message)))

    def receive(self, sender, message):
        self.inbox.append((sender, message))

    def propose(self, payload):
        self.log.put(payload)

    def peer_refused(self, node_id):
        """The library has only its timeout."""

    def step_down(self):
        self.log.transferLeadership()

    def tick(self):
        while self.inbox:
            sender, message = self.inbox.pop(0)
            self._onMessageReceived(Node(sender), message)
        self.log.doTick(0)
        leading = self.log._isLeader()
        leader = self.voter.node_id if leading else None
        self.voter.status_changed(RaftStatus(self.log.raftCurrentTerm, leader, leading, voting=True, waiting_for=()))


def stock_cluster_type(monkeypatch):
    class StockCluster(Cluster):
        def __init__(self, size, *, seed, **timing):
            super().__init__(size, seed=seed, **timing)
            monkeypatch.setattr(pysyncobj.syncobj, "monotonicTime", lambda: self.now)
            monkeypatch.setattr(pysyncobj.syncobj, "random", random.Random(seed))

        def new_store(self):
            return PerfectJournal()

        def new_member(self, voter, voters, may_found):
            monkeypatch.setattr(pysyncobj.syncobj, "createJournal", lambda _: self.stores[voter.node_id])
            return StockMember(voter, voters, self.timing)

    return StockCluster
