"""PySyncObj, driven by hand. Every use of the library, and of its private names, is in this file.

The library keeps the roles, grants and counts votes, matches logs, and decides what is committed. Its timeouts are
set beyond any uptime, so its clock decides nothing, and it sees a peer as connected only while we ask it for that
peer's next append. It is never given a forwarded command, a snapshot or a split entry, which it would unpickle.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pysyncobj import SyncObj, SyncObjConf
from pysyncobj.node import Node
from pysyncobj.transport import Transport

from skidway.coordinator.raft.journal import PAYLOAD_KIND, Journal, Record, payload_of
from skidway.coordinator.raft.store import Snapshot

_NEVER = 1e12
_UNLIMITED = 1 << 62
_FOLLOWER = 0

#: The private attributes that this file overrides, reads or sets, without their `_SyncObj__` prefix.
PRIVATE_NAMES = (
    "connectedToAnyone",
    "doApplyCommand",
    "generateRaftTimeout",
    "raftCommitIndex",
    "raftElectionDeadline",
    "raftLastApplied",
    "raftLeader",
    "raftLog",
    "raftMatchIndex",
    "raftNextIndex",
    "sendAppendEntries",
    "setCurrentTerm",
    "setState",
)

_Message = dict[str, Any]


class Append(NamedTuple):
    previous_index: int
    previous_term: int
    records: Sequence[Record]
    commit_index: int


class _Mailbox(Transport):  # type: ignore[misc]
    """Hands the library one message at a time and collects what it sends in return."""

    def __init__(self) -> None:
        super().__init__(None, None, None)
        self.sent: list[_Message] = []

    def send(self, node: Node, message: _Message) -> bool:
        self.sent.append(message)
        # The library sends to a peer until it has nothing left or the peer is gone. This ends its loop.
        self._onNodeDisconnected(node)
        return True

    def connect(self, node: Node) -> None:
        self._onNodeConnected(node)

    def deliver(self, node: Node, message: _Message) -> list[_Message]:
        self._onMessageReceived(node, message)
        return self.take()

    def take(self) -> list[_Message]:
        sent, self.sent = self.sent, []
        return sent


class _Hooked(SyncObj):  # type: ignore[misc]
    def __init__(
        self, me: Node, peers: Sequence[Node], journal: Journal, mailbox: _Mailbox, apply: Callable[[bytes], None]
    ) -> None:
        self._journal = journal
        self._apply = apply
        conf = SyncObjConf(
            autoTick=False,
            appendEntriesPeriod=_NEVER,
            raftMinTimeout=4 * _NEVER,
            raftMaxTimeout=5 * _NEVER,
            connectionTimeout=5 * _NEVER,
            leaderFallbackTimeout=5 * _NEVER,
            logCompactionMinTime=_NEVER,
            logCompactionMinEntries=_UNLIMITED,
            appendEntriesBatchSizeBytes=_UNLIMITED,
        )
        super().__init__(me, peers, conf, nodeClass=Node, transport=mailbox)

    @property
    def _SyncObj__raftLog(self) -> Journal:
        return self._journal

    @_SyncObj__raftLog.setter
    def _SyncObj__raftLog(self, discarded: object) -> None:
        """The base constructor assigns a journal of its own, and has no argument for another."""

    def _SyncObj__generateRaftTimeout(self) -> float:
        return math.inf

    def _SyncObj__connectedToAnyone(self) -> bool:
        return True

    def _SyncObj__doApplyCommand(self, command: bytes) -> None:
        payload = payload_of(command)
        if payload is not None:
            self._apply(payload)


class Engine:
    def __init__(self, node_id: int, peers: Sequence[int], journal: Journal, apply: Callable[[bytes], None]) -> None:
        self._journal = journal
        # Integer ids, because the library iterates over sets of nodes and the order must replay.
        self._nodes = {peer: Node(peer) for peer in peers}
        self._mailbox = _Mailbox()
        self._raft = _Hooked(Node(node_id), list(self._nodes.values()), journal, self._mailbox, apply)
        known = vars(SyncObj).keys() | vars(self._raft).keys() | set(SyncObj.__init__.__code__.co_names)
        missing = [name for name in PRIVATE_NAMES if f"_SyncObj__{name}" not in known]
        if missing:
            raise RuntimeError(f"this PySyncObj has no {', '.join(missing)}: install pysyncobj==0.3.17")
        self._raft._SyncObj__raftLastApplied = journal.snapshot_index

    @property
    def term(self) -> int:
        return self._journal.state.term

    @property
    def leader(self) -> int | None:
        node = self._raft._getLeader()
        return None if node is None else int(node.id)

    @property
    def is_leader(self) -> bool:
        return bool(self._raft._isLeader())

    @property
    def applied_index(self) -> int:
        return int(self._raft.raftLastApplied)

    def advance(self) -> None:
        """Commits and applies what it can. A leader counts its own log, so that must be synced first."""
        self._raft.doTick(0)

    # Elections

    def campaign(self) -> None:
        """Stands in the next term. The caller asks for the votes."""
        self._raft._SyncObj__raftElectionDeadline = -math.inf
        self._raft.doTick(0)
        self._mailbox.take()

    def consider_vote(self, candidate: int, term: int, last_index: int, last_term: int) -> bool:
        request = {"type": "request_vote", "term": term, "last_log_index": last_index, "last_log_term": last_term}
        return bool(self._mailbox.deliver(self._nodes[candidate], request))

    def count_vote(self, voter: int) -> None:
        """The library counts without looking at the voter, so the caller passes each one once."""
        self._mailbox.deliver(self._nodes[voter], {"type": "response_vote", "term": self.term})

    def adopt_term(self, peer: int, term: int) -> None:
        # A request that cannot be granted is the one message that moves the library to a term and does nothing else.
        self.consider_vote(peer, term, last_index=-1, last_term=-1)

    def spend_vote(self, candidate: int) -> None:
        self._raft._SyncObj__setCurrentTerm(self.term, candidate)

    def drop_leader(self) -> None:
        """Becomes a follower of nobody, in the same term."""
        self._raft._SyncObj__setState(_FOLLOWER)
        self._raft._SyncObj__raftLeader = None

    # Following

    def follow(self, leader: int, commit_index: int = 0) -> None:
        """Acknowledges `leader` and leaves the log alone. The library takes `commit_index` on trust."""
        message = {"type": "append_entries", "term": self.term, "commit_index": commit_index}
        self._mailbox.deliver(self._nodes[leader], message)

    def append(self, leader: int, append: Append) -> tuple[bool, int]:
        """Returns whether the append fitted, and the index wanted next. Cuts the log after `previous_index`."""
        message = {
            "type": "append_entries",
            "term": self.term,
            "prevLogIdx": append.previous_index,
            "prevLogTerm": append.previous_term,
            "entries": append.records,
            "commit_index": append.commit_index,
        }
        (reply,) = self._mailbox.deliver(self._nodes[leader], message)
        return reply["success"], reply["next_node_idx"]

    def install(self, snapshot: Snapshot) -> None:
        self._journal.install(snapshot)
        self._raft._SyncObj__raftCommitIndex = self._raft._SyncObj__raftLastApplied = snapshot.index

    # Leading

    def propose(self, payload: bytes) -> None:
        if not self.is_leader:
            raise RuntimeError("only the Raft leader takes proposals")
        self._raft._applyCommand(payload, None, PAYLOAD_KIND)
        self._raft._checkCommandsToApply()

    def next_append(self, peer: int) -> Append:
        """Returns everything from the peer's next index on, which the log must still hold."""
        self._mailbox.connect(self._nodes[peer])
        self._raft._SyncObj__sendAppendEntries()
        (message,) = self._mailbox.take()
        return Append(message["prevLogIdx"], message["prevLogTerm"], message["entries"], message["commit_index"])

    def count_ack(self, peer: int, matched_index: int) -> None:
        ack = {"type": "next_node_idx", "next_node_idx": matched_index + 1, "success": True, "reset": False}
        self._mailbox.deliver(self._nodes[peer], ack)

    def next_index(self, peer: int) -> int:
        return int(self._raft._SyncObj__raftNextIndex[self._nodes[peer]])

    def set_next_index(self, peer: int, index: int) -> None:
        self._raft._SyncObj__raftNextIndex[self._nodes[peer]] = index

    def match_index(self, peer: int) -> int:
        return int(self._raft._SyncObj__raftMatchIndex[self._nodes[peer]])

    def forget_match(self, peer: int) -> None:
        self._raft._SyncObj__raftMatchIndex[self._nodes[peer]] = 0
