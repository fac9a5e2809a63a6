"""The layer as a node runs it: real threads, real time and SQLite."""

import threading

import pytest

from skidway.coordinator.raft.api import MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES, RaftStoreError
from skidway.coordinator.raft.thread import start_raft


class Node:
    def __init__(self, node_id, network):
        self.node_id, self.network = node_id, network
        self.applied, self.status, self.errors, self.threads = [], None, [], set()

    def apply(self, payload):
        self.threads.add(threading.current_thread().name)
        self.network.change(lambda: self.applied.append(payload))

    def snapshot(self):
        return b",".join(self.applied)

    def restore(self, data):
        self.threads.add(threading.current_thread().name)
        self.network.change(lambda: setattr(self, "applied", data.split(b",")))

    def send(self, to, message):
        assert len(message) < MAX_MESSAGE_BYTES
        if (raft := self.network.rafts.get(to)) is not None:
            raft.receive(self.node_id, message)
        elif (raft := self.network.rafts.get(self.node_id)) is not None:
            raft.peer_refused(to)

    def status_changed(self, status):
        self.network.change(lambda: setattr(self, "status", status))

    def failed(self, error):
        self.network.change(lambda: self.errors.append(error))


class Network:
    def __init__(self, root):
        self.root, self.nodes, self.rafts = root, {}, {}
        self._changed = threading.Condition()

    def start(self, node_id, voters, may_found=True):
        node = self.nodes[node_id] = Node(node_id, self)
        self.rafts[node_id] = start_raft(node_id, voters, self.root / str(node_id), node, node, may_found=may_found)

    def stop(self, node_id):
        self.rafts.pop(node_id).close()
        assert self.nodes.pop(node_id).errors == []

    def change(self, action):
        with self._changed:
            action()
            self._changed.notify_all()

    def wait(self, condition):
        with self._changed:
            result = self._changed.wait_for(condition, timeout=60)
        assert result, [(node.status, node.errors) for node in self.nodes.values()]
        return result

    def leader(self):
        return self.wait(lambda: [n.node_id for n in self.nodes.values() if n.status and n.status.leading])[0]

    def commit(self, payloads):
        """Proposes whatever is missing to each new leader, since a starved machine may hold an election."""
        while True:
            node = self.nodes[self.leader()]
            status, done = node.status, set(node.applied)
            if done.issuperset(payloads):
                break
            for payload in payloads:
                if status.leading and payload not in done:
                    self.rafts[node.node_id].propose(payload)
            self.wait(lambda node=node, status=status: node.status != status or node.applied[-1:] == payloads[-1:])
        self.wait(lambda: all(other.applied == node.applied for other in self.nodes.values()))


@pytest.fixture
def network(tmp_path):
    network = Network(tmp_path)
    yield network
    for raft in list(network.rafts.values()):
        raft.close()


def test_three_voters_survive_failover_a_damaged_store_and_a_restart_of_all(network):
    voters = [1, 2, 3]
    for node_id in voters:
        network.start(node_id, voters)
    first = [b"%d" % n for n in range(700)] + [b"x" * MAX_PAYLOAD_BYTES]
    network.commit(first)

    old = network.leader()
    network.stop(old)
    network.commit([b"after"])

    database = network.root / str(old) / "raft.db"
    database.write_bytes(database.read_bytes()[:5000])
    network.start(old, voters, may_found=False)
    network.wait(lambda: network.nodes[old].status and network.nodes[old].status.voting)
    assert (database.parent / "damaged-raft.db").stat().st_size == 5000

    for node_id in voters:
        network.stop(node_id)
    for node_id in voters:
        network.start(node_id, voters, may_found=False)
    network.commit([b"last"])
    for node_id, node in network.nodes.items():
        assert node.applied == [*first, b"after", b"last"]
        assert node.threads == {f"raft-{node_id}"}


def test_a_sole_voter_keeps_its_log_across_a_restart(network):
    network.start(1, [1])
    network.commit([b"a", b"", b"b"])
    network.stop(1)
    network.start(1, [1], may_found=False)
    network.leader()
    assert network.nodes[1].applied == [b"a", b"", b"b"]


def test_a_failed_start_raises_and_leaves_no_thread_or_lock(network):
    with pytest.raises(RaftStoreError, match="only voter"):
        network.start(1, [1], may_found=False)
    assert list((network.root / "1").iterdir()) == []
    assert "raft-1" not in [thread.name for thread in threading.enumerate()]
    network.start(1, [1])
    assert network.leader() == 1
