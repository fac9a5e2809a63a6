"""A voter's messages: what comes in is checked before anything acts on it, and what goes out waits for the store."""

from collections.abc import Callable, Sequence

import structlog
from google.protobuf.message import DecodeError

from skidway.coordinator.raft.api import MAX_PAYLOAD_BYTES, MAX_SNAPSHOT_BYTES
from skidway.coordinator.raft.journal import Journal
from skidway.coordinator.raft.store import ORIGIN_INDEX, Standing
from skidway.internal.v1.raft_pb2 import RaftMessage

_log = structlog.get_logger()

_COMPLAINT_INTERVAL = 30.0
#: Terms and indexes stay well inside the store's signed 64 bits.
_MAX_NUMBER = 1 << 62


class Links:
    def __init__(self, journal: Journal, send: Callable[[int, bytes], None]) -> None:
        self._journal = journal
        self._send = send
        self._voters = list(journal.state.voters)
        self.node_id = journal.state.node_id
        self.peers: Sequence[int] = tuple(voter for voter in self._voters if voter != self.node_id)
        self.majority = len(self._voters) // 2 + 1
        self._outbox: list[RaftMessage] = []
        self._complained_at: dict[int | None, float] = {}

    def post(self, to: int, message: RaftMessage) -> None:
        """Stamps the message and holds it until the next flush."""
        state = self._journal.state
        message.voters.extend(self._voters)
        message.recipient = to
        message.term = state.term
        message.incarnation = state.incarnation
        message.founders.extend(state.founders)
        message.voting = state.standing is Standing.VOTER
        self._outbox.append(message)

    def flush(self) -> None:
        """Sends what was posted. Unless the journal is synced, whatever might promise something is dropped instead."""
        outbox, self._outbox = self._outbox, []
        for message in outbox:
            if not self._journal.synced:
                # Asking for entries promises nothing, and lets a voter with a full disk follow the log in memory.
                if message.ack.WhichOneof("outcome") not in ("retry_index", "snapshot_bytes"):
                    continue
                message.voting = False
            self._send(message.recipient, message.SerializeToString())

    def decode(self, sender: int, data: bytes, now: float) -> RaftMessage | None:
        if sender not in self.peers:
            self._complain(None, now, sender=sender, reason="the sender is not one of the other voters")
            return None
        try:
            message = RaftMessage.FromString(data)
        except DecodeError:
            self._complain(sender, now, sender=sender, reason="it is malformed")
            return None
        reason = self._objection(message)
        if reason is not None:
            self._complain(sender, now, sender=sender, reason=reason)
            return None
        return message

    def _objection(self, message: RaftMessage) -> str | None:
        if message.voters != self._voters:
            return (
                f"the sender's voters are {list(message.voters[:9])} and ours are {self._voters}: "
                "start every node with the same --voters"
            )
        if message.recipient != self.node_id:
            return f"it is meant for node {message.recipient}: check the addresses in --voters"
        founders = self._journal.state.founders
        # Two voters that found a cluster at the same moment may differ about a third whose store was just replaced.
        if founders and message.founders and not any(founder in founders for founder in message.founders):
            return "the sender belongs to another cluster: one of the two nodes has the wrong data directory"
        return None if self._well_formed(message) else "it is malformed"

    def _well_formed(self, message: RaftMessage) -> bool:
        body = message.WhichOneof("body")
        if message.term > _MAX_NUMBER:
            return False
        if not message.founders:
            return body in ("probe", "report") and not message.voting and message.term == 0
        if len(message.founders) != len(self._voters):
            return False
        if body == "append":
            append = message.append
            terms = [append.previous_term, *(entry.term for entry in append.entries), message.term]
            return (
                message.voting
                and ORIGIN_INDEX <= append.previous_index <= _MAX_NUMBER
                and terms == sorted(terms)
                and all(len(entry.payload) <= MAX_PAYLOAD_BYTES for entry in append.entries)
            )
        if body == "snapshot_chunk":
            chunk = message.snapshot_chunk
            return (
                message.voting
                and ORIGIN_INDEX < chunk.last_index <= _MAX_NUMBER
                and chunk.last_term <= message.term
                and chunk.offset + len(chunk.data) <= chunk.size <= MAX_SNAPSHOT_BYTES
            )
        return message.voting or body not in ("vote_request", "vote", "hand_over")

    def _complain(self, key: int | None, now: float, *, sender: int, reason: str) -> None:
        if key not in self._complained_at or now - self._complained_at[key] >= _COMPLAINT_INTERVAL:
            self._complained_at[key] = now
            _log.error("dropping a Raft message", node=self.node_id, sender=sender, reason=reason)
