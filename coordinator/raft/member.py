"""One voter, with no thread, socket, clock or random source of its own.

Calls only queue their input; `tick` does all the work. Each tick takes the input, syncs the journal once, and only
then lets the library commit and the messages leave, so nothing that a peer or the state machine sees can be undone
by a crash.
"""

import random
from collections.abc import Callable, Sequence
from contextlib import suppress

import structlog

from skidway.coordinator.raft.admission import Admission
from skidway.coordinator.raft.api import (
    MAX_MESSAGE_BYTES,
    MAX_PAYLOAD_BYTES,
    MAX_SNAPSHOT_BYTES,
    RaftListener,
    RaftStatus,
    RaftStoreError,
    StateMachine,
    StoreHealth,
)
from skidway.coordinator.raft.election import Election
from skidway.coordinator.raft.engine import Engine
from skidway.coordinator.raft.follower import Follower
from skidway.coordinator.raft.inbox import Inbox
from skidway.coordinator.raft.journal import Journal
from skidway.coordinator.raft.leader import Leader
from skidway.coordinator.raft.links import Links
from skidway.coordinator.raft.store import (
    Contents,
    RaftStore,
    Snapshot,
    Standing,
    StoreDamagedError,
    StoreFailedError,
    StoreFullError,
    VoterState,
)
from skidway.coordinator.raft.timing import Timing
from skidway.internal.v1.raft_pb2 import RaftMessage

__all__ = ["RaftMember", "Timing"]

_log = structlog.get_logger()

_DEFAULT_TIMING = Timing()


class RaftMember:
    """Implements `Raft`. Call `tick` about every 50 ms and after any other call.

    `rng` names a new store, so it must not repeat what it gave an earlier member with the same id.
    """

    def __init__(
        self,
        node_id: int,
        voters: Sequence[int],
        store: RaftStore,
        machine: StateMachine,
        listener: RaftListener,
        *,
        may_found: bool,
        clock: Callable[[], float],
        rng: random.Random,
        timing: Timing = _DEFAULT_TIMING,
    ) -> None:
        if node_id not in voters or len(set(voters)) != len(voters):
            raise ValueError(f"the voters {list(voters)} must be distinct and include node {node_id}")
        self._store = store
        self._machine = machine
        self._listener = listener
        self._clock = clock
        self._timing = timing
        self._journal = journal = _open_journal(node_id, tuple(sorted(voters)), store, rng, may_found=may_found)
        if journal.snapshot is not None:
            machine.restore(journal.snapshot.data)
        self._links = links = Links(journal, listener.send)
        self._engine = engine = Engine(node_id, links.peers, journal, self._apply)
        self._admission = Admission(engine, journal, links, timing, may_found=may_found)
        self._election = Election(engine, journal, links, timing, rng)
        self._follower = Follower(engine, journal, machine)
        self._leader: Leader | None = None

        self._messages: Inbox[tuple[int, bytes]] = Inbox()
        self._proposals: Inbox[tuple[int, bytes]] = Inbox()
        self._refusals: Inbox[int] = Inbox()
        self._status: RaftStatus | None = None
        self._last_reading = clock()
        #: Seconds for which this member has been running.
        self._now = 0.0
        self._step_down_requested = False
        self._retired_at: float | None = None
        #: When to try the store again; None while it takes writes.
        self._store_retry_at: float | None = None
        self._store_failure: str | None = None
        self._compact_at = 0.0
        self._bytes_since_snapshot = 0
        self._stopped = False
        # A store that can never be written fails the start. A full one is the first tick's business.
        with suppress(StoreFullError):
            journal.sync()

    @property
    def status(self) -> RaftStatus | None:
        """What the listener was last told; None before the first tick."""
        return self._status

    @property
    def stopped(self) -> bool:
        return self._stopped

    def receive(self, sender: int, message: bytes) -> None:
        if len(message) <= MAX_MESSAGE_BYTES:
            self._messages.put((sender, message), len(message))

    def propose(self, payload: bytes) -> None:
        if len(payload) > MAX_PAYLOAD_BYTES:
            raise ValueError(f"a Raft payload of {len(payload)} bytes is over the limit of {MAX_PAYLOAD_BYTES}")
        status = self._status
        if status is not None and status.leading:
            self._proposals.put((status.term, payload), len(payload))

    def peer_refused(self, node_id: int) -> None:
        if node_id in self._links.peers:
            self._refusals.put(node_id, 0)

    def step_down(self) -> None:
        # A sole voter has nobody to hand over to.
        self._step_down_requested = bool(self._links.peers)

    def store_health(self) -> StoreHealth:
        return StoreHealth(self._journal.committing, self._store_failure)

    def close(self) -> None:
        if not self._stopped:
            self._stopped = True
            # Only so that the next start applies more before it hears from a leader.
            with suppress(RaftStoreError):
                if self._journal.synced:
                    self._journal.save_commit_index()
                    self._journal.sync()
        self._store.close()

    def tick(self) -> None:
        if self._stopped:
            return
        try:
            self._tick()
        except Exception as error:
            # The library would retry a half-applied entry for ever, so it is never ticked again.
            self._stopped = True
            self._listener.failed(error)

    def _tick(self) -> None:
        reading = self._clock()
        self._now += min(reading - self._last_reading, self._timing.max_tick_gap)
        self._last_reading = reading
        # Read before the proposals are, so that those made before the request still go out.
        stepping_down = self._step_down_requested

        self._take_input()
        if stepping_down and self._retired_at is None:
            self._retired_at = self._now
        self._admission.tick(self._now)
        self._election.tick(self._now, may_stand=self._may_stand())
        self._check_office()

        synced = self._sync()
        if not synced and self._links.peers and self._engine.is_leader:
            self._election.leader_is_gone(self._now)
        leader = self._office()
        if leader is None:
            if self._engine.applied_index < self._journal.commit_index:
                self._engine.advance()
        elif synced:
            if self._engine.applied_index < self._journal.last_index:
                self._engine.advance()
            leader.replicate(self._now)
            if self._retired_at is not None:
                leader.hand_over(self._now)
        self._links.flush()
        self._publish_status()
        if synced:
            self._compact_if_due()

    def _take_input(self) -> None:
        for sender, data in self._messages.take():
            message = self._links.decode(sender, data, self._now)
            if message is not None:
                self._on_message(sender, message)
        for peer in self._refusals.take():
            if self._engine.leader == peer:
                self._election.leader_is_gone(self._now)
        for term, payload in self._proposals.take():
            # The term too, as a payload was decided on a state that another leader may have changed since.
            if self._engine.is_leader and term == self._engine.term and self._may_stand():
                self._engine.propose(payload)

    def _on_message(self, sender: int, message: RaftMessage) -> None:
        self._admission.observe(message)
        if message.term > self._engine.term:
            self._engine.adopt_term(sender, message.term)
            self._election.term_began(self._now)
        if not message.voting and self._engine.is_leader:
            # Whatever it acknowledged before may have gone with its store.
            self._engine.forget_match(sender)
        body = message.WhichOneof("body")
        if body == "probe":
            if message.probe.wants_new_term and message.term == self._engine.term and self._engine.is_leader:
                self._election.campaign(self._now)
            self._admission.on_probe(sender, message)
        elif body == "report":
            self._admission.on_report(sender, message)
        elif message.term == self._engine.term:
            self._on_current_message(sender, message, body)
        elif body in ("append", "snapshot_chunk", "vote_request"):
            self._links.post(sender, RaftMessage())

    def _on_current_message(self, sender: int, message: RaftMessage, body: str | None) -> None:
        now = self._now
        if body in ("append", "snapshot_chunk"):
            if self._engine.is_leader:
                raise RuntimeError(f"nodes {sender} and {self._links.node_id} both lead Raft term {message.term}")
            self._election.leader_is_alive(now)
            if body == "append":
                ack = self._follower.on_append(sender, message.append)
            else:
                ack = self._follower.on_snapshot_chunk(sender, message.snapshot_chunk)
            self._links.post(sender, RaftMessage(ack=ack))
        elif body == "ack":
            if (leader := self._office()) is not None:
                leader.on_ack(sender, message.ack, voting=message.voting, now=now)
        elif body == "vote_request" and self._admission.voting:
            self._election.on_vote_request(sender, message, now)
        elif body == "vote" and self._may_stand():
            self._election.on_vote(sender, message.vote, now)
        elif body == "hand_over" and self._may_stand() and self._engine.leader == sender:
            self._election.campaign(now)

    def _may_stand(self) -> bool:
        return self._admission.voting and self._retired_at is None and self._store_retry_at is None

    def _office(self) -> Leader | None:
        """The replication state of the term that this voter leads, if it leads."""
        if not self._engine.is_leader:
            self._leader = None
        elif self._leader is None or self._leader.term != self._engine.term:
            self._leader = Leader(self._engine, self._journal, self._links, self._timing, self._now)
            self._election.leader_is_alive(self._now)
        return self._leader

    def _check_office(self) -> None:
        leader = self._office()
        if leader is None:
            return
        if not leader.has_majority(self._now):
            _log.warning("no majority of the voters answers: resigning as Raft leader", node=self._links.node_id)
            self._election.leader_is_gone(self._now)
        elif self._retired_at is not None and self._now - self._retired_at >= self._timing.min_silence:
            self._election.leader_is_gone(self._now)

    def _sync(self) -> bool:
        if self._store_retry_at is not None and self._now < self._store_retry_at:
            return False
        try:
            self._journal.sync()
        except (StoreFullError, StoreFailedError) as error:
            self._store_failure = str(error) if isinstance(error, StoreFailedError) else None
            if self._store_retry_at is None:
                _log.error("Raft cannot write, and waits until it can", node=self._links.node_id, reason=str(error))
            self._store_retry_at = self._now + self._timing.store_retry
            return False
        if self._store_retry_at is not None:
            _log.info("Raft can write again", node=self._links.node_id)
            self._store_retry_at = self._store_failure = None
        return True

    def _apply(self, payload: bytes) -> None:
        self._bytes_since_snapshot += len(payload)
        self._machine.apply(payload)

    def _publish_status(self) -> None:
        engine = self._engine
        status = RaftStatus(
            term=engine.term,
            leader=engine.leader,
            leading=engine.is_leader and self._journal.term_at(engine.applied_index) == engine.term,
            voting=self._admission.voting,
            waiting_for=self._admission.waiting_for,
        )
        if status != self._status:
            self._status = status
            self._listener.status_changed(status)

    def _compact_if_due(self) -> None:
        index = self._engine.applied_index
        entries = index - self._journal.snapshot_index
        timing = self._timing
        due = entries >= timing.compact_after_entries or self._bytes_since_snapshot >= timing.compact_after_bytes
        if not due or entries == 0 or self._now < self._compact_at:
            return
        term = self._journal.term_at(index)
        if term is None:
            raise RuntimeError(f"applied Raft entry {index} is not in the log")
        data = self._machine.snapshot()
        reason = f"its {len(data)} bytes are over the limit of {MAX_SNAPSHOT_BYTES}"
        if len(data) <= MAX_SNAPSHOT_BYTES:
            try:
                self._journal.compact(Snapshot(index, term, data))
                self._bytes_since_snapshot = 0
                return
            except (StoreFullError, StoreFailedError) as error:
                reason = str(error)
        # The log does the same job, and small commits may still fit where a snapshot does not.
        _log.error("cannot store a Raft snapshot: keeping the log", node=self._links.node_id, reason=reason)
        self._compact_at = self._now + 60 * timing.store_retry


def _open_journal(
    node_id: int, voters: tuple[int, ...], store: RaftStore, rng: random.Random, *, may_found: bool
) -> Journal:
    sole = len(voters) == 1
    standing = Standing.BLANK
    try:
        contents = store.load()
    except StoreDamagedError as error:
        if sole:
            raise RaftStoreError(
                f"{error}. This node is the only voter, so there is no other copy: "
                "restore the data directory from a backup"
            ) from error
        _log.error("setting the Raft store aside, to recover from the other voters", node=node_id, reason=str(error))
        store.set_aside()
        contents, standing = None, Standing.RECOVERING
    if sole and not may_found and (contents is None or contents.state.standing is not Standing.VOTER):
        raise RaftStoreError(
            "the Raft store is empty, although this data directory has belonged to a cluster. This node is the only "
            "voter, so there is no other copy: restore the data directory from a backup, or start with an empty one"
        )
    if contents is None:
        state = VoterState(node_id, voters, incarnation=rng.getrandbits(64), standing=standing)
        return Journal(store, Contents(state, None, ()), stored=False)
    state = contents.state
    if (state.node_id, state.voters) != (node_id, voters):
        if state.standing is Standing.BLANK:
            # It has taken part in nothing, so a mistyped flag can still be put right.
            return Journal(store, Contents(VoterState(node_id, voters, rng.getrandbits(64)), None, ()), stored=False)
        raise RaftStoreError(
            f"the Raft store belongs to node {state.node_id} of the voters {list(state.voters)}, not to node "
            f"{node_id} of {list(voters)}: start it with the --node-id and --voters that it had, "
            "or use another data directory"
        )
    return Journal(store, contents, stored=True)
