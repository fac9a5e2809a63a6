"""When a voter stands for election. The library grants and counts the votes; this adds timers and a pre-vote.

A voter stands only once a majority in its own term has said that it has no leader either, so a voter that was cut off
or slow cannot depose a working leader. That makes it harmless to try early and often: with no leader known, voters
take turns a few tens of milliseconds apart.
"""

import random

from skidway.coordinator.raft.engine import Engine
from skidway.coordinator.raft.journal import Journal
from skidway.coordinator.raft.links import Links
from skidway.coordinator.raft.timing import Timing
from skidway.internal.v1.raft_pb2 import RaftMessage, RaftVote, RaftVoteRequest

_MAX_DOUBLINGS = 5


class Election:
    def __init__(self, engine: Engine, journal: Journal, links: Links, timing: Timing, rng: random.Random) -> None:
        self._engine = engine
        self._journal = journal
        self._links = links
        self._timing = timing
        self._rng = rng
        self._stand_at = self._turn(without=None)
        self._heard_leader_at = 0.0
        self._leaderless_since = 0.0
        self._terms_without_leader = 0
        #: When each pre-vote arrived; None while we ask for none.
        self._pre_votes: dict[int, float] | None = None
        self._votes: set[int] = set()

    def tick(self, now: float, *, may_stand: bool) -> None:
        if now < self._stand_at or self._engine.is_leader:
            return
        if self._engine.leader is not None:
            self._engine.drop_leader()
            self._leaderless_since = now
        if not may_stand:
            self._pre_votes = None
        elif not self._links.peers:
            self.campaign(now)
        else:
            self._stand_at = now + self._timing.stagger * self._rng.uniform(1, 2)
            if self._pre_votes is None:
                self._pre_votes = {}
            self._ask(pre_vote=True)

    def campaign(self, now: float) -> None:
        """Stands at once. Recovery relies on a majority having reached the current term before this is called."""
        self._engine.drop_leader()
        self._engine.campaign()
        self.term_began(now)
        self._ask(pre_vote=False)

    def term_began(self, now: float) -> None:
        self._pre_votes = None
        self._votes.clear()
        self._leaderless_since = now
        self._terms_without_leader += 1
        self._stand_at = now + self._patience()

    def leader_is_alive(self, now: float) -> None:
        self._pre_votes = None
        self._heard_leader_at = now
        self._terms_without_leader = 0
        self._stand_at = now + self._rng.uniform(self._timing.min_silence, self._timing.max_silence)

    def leader_is_gone(self, now: float) -> None:
        """The leader, which may be this voter, is known to lead no more: there is no silence to wait out."""
        self._stand_at = now + self._turn(without=self._engine.leader)
        self._leaderless_since = now
        self._engine.drop_leader()

    def on_vote_request(self, sender: int, message: RaftMessage, now: float) -> None:
        request = message.vote_request
        if request.pre_vote:
            granted = self._consider_pre_vote(sender, request, now)
        else:
            granted = self._engine.consider_vote(sender, message.term, request.last_index, request.last_term)
        if granted:
            vote = RaftVote(pre_vote=request.pre_vote, candidate=message.incarnation)
            self._links.post(sender, RaftMessage(vote=vote))

    def on_vote(self, sender: int, vote: RaftVote, now: float) -> None:
        if vote.candidate != self._journal.state.incarnation or self._engine.is_leader:
            return
        if not vote.pre_vote:
            if sender not in self._votes:
                self._votes.add(sender)
                self._engine.count_vote(sender)
        elif self._pre_votes is not None:
            self._pre_votes[sender] = now
            recent = sum(now - at < self._timing.min_silence for at in self._pre_votes.values())
            if recent + 1 >= self._links.majority:
                self.campaign(now)

    def _consider_pre_vote(self, sender: int, request: RaftVoteRequest, now: float) -> bool:
        if self._engine.leader == sender:
            # It won this term and now seeks the next, so it has restarted or resigned.
            self.leader_is_gone(now)
        if self._engine.is_leader:
            return False
        if self._engine.leader is not None and now - self._heard_leader_at < self._timing.min_silence:
            return False
        theirs = (request.last_term, request.last_index)
        ours = (self._journal.last_term, self._journal.last_index)
        if theirs < ours:
            return False
        # Of two that ask at once, one gives way, or they would split the vote. Not for long, though: the other may be
        # able to send but not to hear.
        outranked = self._pre_votes is None or theirs > ours or sender < self._links.node_id
        if outranked and now - self._leaderless_since < self._timing.min_silence:
            self._pre_votes = None
            self._stand_at = max(self._stand_at, now + self._patience())
        return True

    def _ask(self, *, pre_vote: bool) -> None:
        journal = self._journal
        request = RaftVoteRequest(pre_vote=pre_vote, last_index=journal.last_index, last_term=journal.last_term)
        for peer in self._links.peers:
            self._links.post(peer, RaftMessage(vote_request=request))

    def _turn(self, without: int | None) -> float:
        earlier = sum(peer < self._links.node_id and peer != without for peer in self._links.peers)
        return earlier * self._timing.stagger

    def _patience(self) -> float:
        """How long an election gets. It doubles with each that fails, until it outlasts a slow disk or network."""
        doublings = min(self._terms_without_leader, _MAX_DOUBLINGS)
        return self._timing.stagger * (1 << doublings) * self._rng.uniform(1, 2)
