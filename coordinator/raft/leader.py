"""A leader's side of replication, for one term: paces what the library sends and screens the answers that it counts.

Each follower has one batch or snapshot chunk in flight, plus heartbeats. Only a follower's newest answer is heeded,
and only a voting follower's answer counts toward a commit or keeps the leader in office.
"""

import math
import zlib
from dataclasses import dataclass

from skidway.coordinator.raft.engine import Engine
from skidway.coordinator.raft.journal import Journal, payload_of
from skidway.coordinator.raft.links import Links
from skidway.coordinator.raft.store import Snapshot
from skidway.coordinator.raft.timing import Timing
from skidway.internal.v1.raft_pb2 import RaftAck, RaftAppend, RaftHandOver, RaftMessage, RaftSnapshotChunk

#: More than an entry's term, tags and lengths take on the wire.
_ENTRY_OVERHEAD_BYTES = 32


@dataclass
class _Transfer:
    snapshot: Snapshot
    checksum: int
    offset: int = 0


@dataclass
class _Progress:
    heard_at: float
    heartbeat_at: float = -math.inf
    #: Sequence numbers: of the last message sent, the newest answered, the last that carried data, and the last one
    #: sent before the follower made us go back.
    sent: int = 0
    answered: int = 0
    loaded: int = 0
    rewound: int = 0
    commit_index_sent: int = 0
    transfer: _Transfer | None = None


class Leader:
    def __init__(self, engine: Engine, journal: Journal, links: Links, timing: Timing, now: float) -> None:
        self._engine = engine
        self._journal = journal
        self._links = links
        self._timing = timing
        self.term = engine.term
        self._followers = {peer: _Progress(heard_at=now) for peer in links.peers}
        self._hand_over_at = now
        self._hand_overs = 0

    def has_majority(self, now: float) -> bool:
        heard = sum(now - progress.heard_at < self._timing.quorum_timeout for progress in self._followers.values())
        return heard + 1 >= self._links.majority

    def on_ack(self, peer: int, ack: RaftAck, *, voting: bool, now: float) -> None:
        progress = self._followers[peer]
        if not progress.answered < ack.sequence <= progress.sent or ack.matched_index > self._journal.last_index:
            return
        progress.answered = ack.sequence
        if voting:
            progress.heard_at = now
        outcome = ack.WhichOneof("outcome")
        if outcome == "matched_index":
            next_index = max(self._engine.next_index(peer), ack.matched_index + 1)
            if voting:
                self._engine.count_ack(peer, ack.matched_index)
            self._engine.set_next_index(peer, next_index)
        elif outcome == "retry_index" and ack.sequence > progress.rewound:
            progress.rewound, progress.loaded = progress.sent, 0
            self._engine.set_next_index(peer, min(ack.retry_index, self._journal.last_index + 1))
        elif outcome == "snapshot_bytes" and progress.transfer is not None:
            progress.transfer.offset = min(ack.snapshot_bytes, len(progress.transfer.snapshot.data))

    def replicate(self, now: float) -> None:
        journal = self._journal
        for peer, progress in self._followers.items():
            next_index = self._engine.next_index(peer)
            idle = progress.answered >= progress.loaded
            behind = next_index <= journal.last_index or progress.commit_index_sent < journal.commit_index
            if now < progress.heartbeat_at and not (idle and behind):
                continue
            # A little early, so that a tick which falls on the period is not missed by a rounding error.
            progress.heartbeat_at = now + 0.95 * self._timing.heartbeat
            progress.sent += 1
            if next_index <= journal.first_index and journal.snapshot is not None:
                self._send_chunk(peer, progress, journal.snapshot, with_data=idle)
            else:
                self._send_append(peer, progress)

    def hand_over(self, now: float) -> None:
        """Tells a follower that holds the whole log to stand. Tries the next if that one is dead or leaving too."""
        if now < self._hand_over_at:
            return
        current = [peer for peer in self._followers if self._engine.match_index(peer) == self._journal.last_index]
        if current:
            if self._hand_overs == 0:
                self._hand_overs = current.index(max(current, key=lambda peer: self._followers[peer].heard_at))
            self._links.post(current[self._hand_overs % len(current)], RaftMessage(hand_over=RaftHandOver()))
            self._hand_overs += 1
            self._hand_over_at = now + self._timing.repeat

    def _send_append(self, peer: int, progress: _Progress) -> None:
        progress.transfer = None
        whole = self._engine.next_append(peer)
        append = RaftAppend(
            sequence=progress.sent,
            previous_index=whole.previous_index,
            previous_term=whole.previous_term,
            commit_index=whole.commit_index,
        )
        size = 0
        for command, index, term in whole.records:
            size += len(command) + _ENTRY_OVERHEAD_BYTES
            if append.entries and size > self._timing.batch_bytes:
                self._engine.set_next_index(peer, index)
                break
            append.entries.add(term=term, payload=payload_of(command))
            progress.loaded = progress.sent
        progress.commit_index_sent = whole.commit_index
        self._links.post(peer, RaftMessage(append=append))

    def _send_chunk(self, peer: int, progress: _Progress, latest: Snapshot, *, with_data: bool) -> None:
        transfer = progress.transfer
        # A transfer under way keeps its snapshot, or a busy leader would restart it for ever.
        if transfer is None or (
            transfer.snapshot is not latest
            and with_data
            and (transfer.offset == 0 or self._engine.next_index(peer) > transfer.snapshot.index)
        ):
            transfer = progress.transfer = _Transfer(latest, zlib.crc32(latest.data))
        snapshot = transfer.snapshot
        chunk = RaftSnapshotChunk(
            sequence=progress.sent,
            last_index=snapshot.index,
            last_term=snapshot.term,
            size=len(snapshot.data),
            checksum=transfer.checksum,
            offset=transfer.offset,
        )
        if with_data:
            chunk.data = snapshot.data[transfer.offset : transfer.offset + self._timing.batch_bytes]
            progress.loaded = progress.sent
        self._links.post(peer, RaftMessage(snapshot_chunk=chunk))
