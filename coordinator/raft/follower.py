"""A follower's side of replication: shields the library from appends and snapshots that would harm its log.

Given an append, the library cuts its log after the previous entry whether or not anything conflicts, and it commits
as far as it is told. So it gets only entries that it lacks, and a commit index only as far as the logs are known to
match. A snapshot is installed only when it is whole and the log does not already hold its last entry.
"""

import zlib

import structlog

from skidway.coordinator.raft.api import StateMachine
from skidway.coordinator.raft.engine import Append, Engine
from skidway.coordinator.raft.journal import Journal, command_of
from skidway.coordinator.raft.store import Snapshot
from skidway.internal.v1.raft_pb2 import RaftAck, RaftAppend, RaftSnapshotChunk

_log = structlog.get_logger()


class Follower:
    def __init__(self, engine: Engine, journal: Journal, machine: StateMachine) -> None:
        self._engine = engine
        self._journal = journal
        self._machine = machine
        self._incoming = bytearray()
        self._incoming_id: tuple[int, ...] | None = None

    def on_append(self, leader: int, append: RaftAppend) -> RaftAck:
        index, term, entries = append.previous_index, append.previous_term, append.entries
        held = 0
        if self._holds(index, term):
            while held < len(entries) and self._holds(index + 1, entries[held].term):
                index, term, held = index + 1, entries[held].term, held + 1
            self._discard_incoming()
            if held == len(entries):
                self._engine.follow(leader, min(append.commit_index, index))
                return RaftAck(sequence=append.sequence, matched_index=index)
        records = [
            (command_of(entry.payload if entry.HasField("payload") else None), position, entry.term)
            for position, entry in enumerate(entries[held:], index + 1)
        ]
        fitted, next_index = self._engine.append(leader, Append(index, term, records, append.commit_index))
        if fitted:
            return RaftAck(sequence=append.sequence, matched_index=next_index - 1)
        return RaftAck(sequence=append.sequence, retry_index=next_index)

    def on_snapshot_chunk(self, leader: int, chunk: RaftSnapshotChunk) -> RaftAck:
        self._engine.follow(leader)
        if not self._holds(chunk.last_index, chunk.last_term):
            data = self._collect(chunk)
            if data is None:
                return RaftAck(sequence=chunk.sequence, snapshot_bytes=len(self._incoming))
            self._machine.restore(data)
            self._engine.install(Snapshot(chunk.last_index, chunk.last_term, data))
        return RaftAck(sequence=chunk.sequence, matched_index=chunk.last_index)

    def _holds(self, index: int, term: int) -> bool:
        # What was compacted away was committed, so every later leader has the same.
        return index < self._journal.first_index or self._journal.term_at(index) == term

    def _collect(self, chunk: RaftSnapshotChunk) -> bytes | None:
        snapshot_id = (chunk.last_index, chunk.last_term, chunk.size, chunk.checksum)
        if snapshot_id != self._incoming_id:
            self._discard_incoming()
            self._incoming_id = snapshot_id
        if chunk.offset == len(self._incoming):
            self._incoming += chunk.data
        if len(self._incoming) < chunk.size:
            return None
        data = bytes(self._incoming)
        self._discard_incoming()
        if zlib.crc32(data) != chunk.checksum:
            _log.error("a Raft snapshot arrived damaged: asking for it again", node=self._journal.state.node_id)
            return None
        return data

    def _discard_incoming(self) -> None:
        self._incoming.clear()
        self._incoming_id = None
