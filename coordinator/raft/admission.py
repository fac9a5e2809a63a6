"""How a voter with an empty store earns its vote: by founding the cluster with all the others, or by recovering.

Raft assumes that a voter remembers its votes and entries. An empty store may be new or may have lost them, and the
incarnation, a random number stored before the first message, tells which:

- Founding. A blank voter that hears from every other that it is blank too stores the list of their incarnations, and
  every message carries that list from then on. A blank voter that finds itself in the list has forgotten nothing and
  votes at once, so it does not matter who crashes when. One that is not in the list recovers.
- Recovering. The voter follows without a vote until a majority of the others name one leader in the highest term
  that any reports, and it has committed all that this leader held when it first answered. That covers whatever the
  lost store acknowledged. It then counts its vote in that term as spent.
- The lost store may also have voted in a later term, for a candidate that has not answered. A candidate needs a
  majority in the term before its own, so that is at most one term later. Unless every other voter has answered,
  recovery therefore waits for a new term, and asks the leader for one.

Only reports that repeat our incarnation count, as those were written after the old store was lost.
"""

from dataclasses import replace

import structlog

from skidway.coordinator.raft.engine import Engine
from skidway.coordinator.raft.journal import Journal
from skidway.coordinator.raft.links import Links
from skidway.coordinator.raft.store import Standing
from skidway.coordinator.raft.timing import Timing
from skidway.internal.v1.raft_pb2 import RaftMessage, RaftProbe, RaftReport

_log = structlog.get_logger()


class Admission:
    def __init__(self, engine: Engine, journal: Journal, links: Links, timing: Timing, *, may_found: bool) -> None:
        self._engine = engine
        self._journal = journal
        self._links = links
        self._timing = timing
        self._may_found = may_found
        self._quorum = len(links.peers) // 2 + 1
        self._reports: dict[int, RaftMessage] = {}
        self._probe_at = 0.0
        #: The term when a majority of the others had first answered, and the time.
        self._first_quorum: tuple[int, float] | None = None
        #: The term of the latest leader to answer, and its last index when it first did.
        self._target = (0, 0)

    @property
    def voting(self) -> bool:
        return self._journal.state.standing is Standing.VOTER

    @property
    def waiting_for(self) -> tuple[int, ...]:
        standing = self._journal.state.standing
        if standing is Standing.VOTER:
            return ()
        ready = self._ready_to_found() if standing is Standing.BLANK and self._may_found else self._confirming()
        return tuple(peer for peer in self._links.peers if peer not in ready)

    def observe(self, message: RaftMessage) -> None:
        """Learns from any message that the cluster exists."""
        state = self._journal.state
        if state.founders or not message.founders:
            return
        founder = state.standing is Standing.BLANK and state.incarnation in message.founders
        standing = Standing.VOTER if founder else Standing.RECOVERING
        self._journal.state = replace(state, standing=standing, founders=tuple(message.founders))
        if not founder:
            _log.warning("the Raft store is empty: catching up before voting", node=state.node_id)

    def on_probe(self, sender: int, message: RaftMessage) -> None:
        report = RaftReport(
            asker=message.incarnation,
            ready_to_found=self._may_found and self._journal.state.standing is Standing.BLANK,
            leader=self._engine.leader,
            last_index=self._journal.last_index,
        )
        self._links.post(sender, RaftMessage(report=report))

    def on_report(self, sender: int, message: RaftMessage) -> None:
        if self.voting or message.report.asker != self._journal.state.incarnation:
            return
        self._reports[sender] = message
        if _leader_in(message) == sender and message.term > self._target[0]:
            self._target = (message.term, message.report.last_index)

    def tick(self, now: float) -> None:
        standing = self._journal.state.standing
        if standing is Standing.BLANK:
            self._try_founding()
        elif standing is Standing.RECOVERING:
            self._try_recovering(now)
        if not self.voting and now >= self._probe_at:
            self._probe_at = now + self._timing.repeat
            for peer in self._links.peers:
                self._links.post(peer, RaftMessage(probe=RaftProbe(wants_new_term=self._wants_new_term(now))))

    def _ready_to_found(self) -> list[int]:
        return [peer for peer, message in self._reports.items() if message.report.ready_to_found]

    def _try_founding(self) -> None:
        if self._may_found and len(self._ready_to_found()) == len(self._links.peers):
            state = self._journal.state
            founders = sorted([state.incarnation, *(message.incarnation for message in self._reports.values())])
            self._journal.state = replace(state, standing=Standing.VOTER, founders=tuple(founders))

    def _confirming(self) -> list[int]:
        """The voters that name our leader in our term, which is the highest that we have seen."""
        leader, term = self._engine.leader, self._engine.term
        return [
            peer
            for peer, message in self._reports.items()
            if leader is not None and message.voting and message.term == term and _leader_in(message) == leader
        ]

    def _may_have_voted_later(self) -> bool:
        if len(self._reports) == len(self._links.peers):
            return False
        return self._first_quorum is None or self._engine.term == self._first_quorum[0]

    def _wants_new_term(self, now: float) -> bool:
        # An election is a disturbance, so the silent voters get some time to answer first.
        return (
            self._first_quorum is not None
            and now - self._first_quorum[1] >= self._timing.max_silence
            and self._may_have_voted_later()
        )

    def _try_recovering(self, now: float) -> None:
        leader, term = self._engine.leader, self._engine.term
        if self._first_quorum is None and sum(message.voting for message in self._reports.values()) >= self._quorum:
            self._first_quorum = (term, now)
        if leader is None or len(self._confirming()) < self._quorum or self._may_have_voted_later():
            return
        target_term, target_index = self._target
        if target_term == term and self._journal.commit_index >= target_index:
            self._engine.spend_vote(leader)
            self._journal.state = replace(self._journal.state, standing=Standing.VOTER)
            _log.info("caught up with the Raft leader: voting again", node=self._links.node_id, leader=leader)


def _leader_in(message: RaftMessage) -> int | None:
    return message.report.leader if message.report.HasField("leader") else None
