"""The transactional ids that live in one partition of the transactions topic.

This is a state machine as `coordinator.state_machine` describes. An id's transaction goes from OPEN to COMMITTING or
ABORTING, and that record is the decision: once it is replicated, the runtime tells the participants. The id's next
transaction cannot open until all of them know, so a participant never holds two of one producer's at once.

Whoever ends a transaction without its producer raises the epoch, or the producer could go on and commit the rest.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from skidway.coordinator.state_machine import Notice, StateRecord
from skidway.coordinator.transactions import limits, records
from skidway.coordinator.transactions.model import (
    Busy,
    Ending,
    Entry,
    NeedsProducerId,
    OldConnection,
    Outcome,
    Participant,
    Producer,
    Protocol,
    Transaction,
    TransactionView,
    Verified,
)
from skidway.coordinator.transactions.model import TransactionState as State
from skidway.wire.errors import Code, Fault
from skidway.wire.markers import NUMBERS

ENDINGS = ("endings",)
"""The key that changes when `take_endings` has more. The other keys are transactional ids."""

_TAKEOVERS_KEPT = 8
_COMPLETION_DELAY = 0.5
_LEAST_IDLE_AFTER_LOAD = 3600.0  # The stored dates may be those of a wrong clock.
_EXPIRIES_AT_ONCE = 500


class Ready(NamedTuple):
    records: list[StateRecord]
    changed: list[Hashable]
    timed_out: list[tuple[str, int]]

    def notices(self) -> Iterator[Notice]:
        for transactional_id, timeout_ms in self.timed_out:
            yield Notice("transaction timed out", {"transactional_id": transactional_id, "timeout_ms": timeout_ms})


class Shard:
    """`connection` numbers a V1 producer's connections to this node in the order in which they were made; 0 is none."""

    def __init__(self, decisions: Counter[str] | None = None) -> None:
        self._decisions = Counter() if decisions is None else decisions
        self._entries: dict[str, Entry] = {}
        self._ready = Ready([], [], [])
        self._endings: list[Ending] = []
        self._wall_ms_at_zero = 0
        self._aborts_at: dict[str, float] = {}
        self._unfinished: dict[str, None] = {}
        self._expires_at: dict[str, float] = {}  # The soonest first.
        # That a transaction has completed only saves the next coordinator from telling the participants again. So it is
        # stored after a pause, in which a busy producer's next record makes that needless. The soonest first.
        self._stores_at: dict[str, float] = {}

    def replay(self, record: StateRecord) -> None:
        name, entry = records.decode(record)
        if entry is None:
            self._entries.pop(name, None)
        else:
            self._entries[name] = entry

    def start(self, now: float, wall_ms: int) -> None:
        self._wall_ms_at_zero = wall_ms - round(now * 1000)
        for name, entry in sorted(self._entries.items(), key=lambda item: (item[1].changed_ms, item[0])):
            entry.epoch_step = entry.number_step = limits.SKIP_AFTER_LOAD
            idle = max(0, wall_ms - entry.changed_ms) / 1000
            self._expires_at[name] = now + max(limits.IDLE_SECONDS - idle, _LEAST_IDLE_AFTER_LOAD)
            if entry.state is State.OPEN:
                self._aborts_at[name] = now + (entry.timeout_ms - self._age_ms(entry, now)) / 1000
            elif entry.outcome is not None:
                self._endings.append(Ending(name, entry.outcome, entry.participants))
            if entry.participants:
                self._unfinished[name] = None

    def take(self) -> Ready:
        ready, self._ready = self._ready, Ready([], [], [])
        return ready

    @property
    def has_records(self) -> bool:
        """Whether the events since the last `take` store anything."""
        return bool(self._ready.records)

    def take_endings(self) -> list[Ending]:
        endings, self._endings = self._endings, []
        return endings

    def next_deadline(self) -> float | None:
        firsts = (islice(times.values(), 1) for times in (self._expires_at, self._stores_at))
        return min(chain(self._aborts_at.values(), *firsts), default=None)

    def expire(self, now: float) -> None:
        for name in [name for name, at in self._aborts_at.items() if at <= now]:
            entry = self._entries[name]
            self._ready.timed_out.append((name, entry.timeout_ms))
            self._abort(name, entry, f"it was open for longer than its timeout of {entry.timeout_ms} ms", now)
        for name in [name for name, at in self._stores_at.items() if at <= now]:
            self._store(name, self._entries[name], now)
        for name in [name for name, at in islice(self._expires_at.items(), _EXPIRIES_AT_ONCE) if at <= now]:
            if name in self._unfinished or name in self._stores_at:
                self._store(name, self._entries[name], now)
            else:
                del self._entries[name], self._expires_at[name]
                self._ready.records.append(records.encode(name, None))

    def init(
        self,
        name: str,
        timeout_ms: int,
        now: float,
        *,
        claimed: Producer | None = None,
        request_id: str = "",
        fresh_id: int | None = None,
        connection: int = 0,
    ) -> Transaction:
        """Takes the id over or, for its holder who names itself in `claimed`, starts a new epoch (KIP-360)."""
        limits.check_timeout(timeout_ms)
        takeover = int.from_bytes(hashlib.sha256(request_id.encode()).digest()[:8]) if request_id else 0
        entry = self._entries.get(name)
        if entry is None:
            limits.check_room(name, len(self._entries))
            entry = Entry(_first_epoch_of(fresh_id), timeout_ms, takeovers=(takeover,))
            self._entries[name] = entry
            self._store(name, entry, now)
        elif takeover and takeover in entry.takeovers:
            if takeover != entry.takeovers[-1] or entry.state is not State.EMPTY:
                raise Fault(
                    Code.PRODUCER_FENCED,
                    f"transactional id {name!r} has been in use since a request with this request_id took it over: "
                    "make up a new request_id for each start of the producer",
                )
        elif claimed not in (None, entry.producer, entry.previous):
            raise _fenced(name)
        elif entry.state is State.OPEN:
            self._abort(name, entry, "its transactional id was initialised again", now, successor=claimed is None)
            raise Busy(name)
        elif entry.outcome is not None:
            raise Busy(name)
        elif claimed is None or claimed == entry.producer:
            raised = Producer(entry.producer.id, entry.producer.epoch + entry.epoch_step)
            entry.producer = _first_epoch_of(fresh_id) if raised.epoch > limits.LAST_EPOCH else raised
            entry.epoch_step = 1
            entry.previous, entry.timeout_ms, entry.state, entry.abort_reason = claimed, timeout_ms, State.EMPTY, ""
            entry.takeovers = (*(earlier for earlier in entry.takeovers if earlier), takeover)[-_TAKEOVERS_KEPT:]
            self._store(name, entry, now)
        entry.connection = connection
        return self._hand_out(name, entry, fresh_id, now)

    def enlist(
        self, transaction: Transaction, participants: frozenset[Participant], now: float, *, connection: int = 0
    ) -> Verified:
        """Adds the participants, all or none. The first opens the transaction."""
        name, entry = transaction.transactional_id, self._held_by(transaction)
        if entry.outcome is not None:
            raise Busy(name)
        entry.connection = max(entry.connection, connection)
        if not participants <= entry.participants:
            limits.check_participants(together := entry.participants | participants)
            if entry.state is not State.OPEN:
                entry.number, entry.number_step = (entry.number + entry.number_step) % NUMBERS, 1
                entry.state, entry.previous = State.OPEN, None
                entry.opened_ms, entry.abort_reason = self._wall_ms(now), ""
                self._aborts_at[name] = now + entry.timeout_ms / 1000
                self._unfinished[name] = None
            entry.participants = together
            self._store(name, entry, now)
        return Verified(entry.number)

    def verify(self, transaction: Transaction, participants: frozenset[Participant]) -> Verified:
        entry = self._held_by(transaction)
        return Verified(entry.number, participants - entry.participants if entry.state is State.OPEN else participants)

    def end(
        self,
        transaction: Transaction,
        commit: bool,
        protocol: Protocol,
        now: float,
        *,
        fresh_id: int | None = None,
        connection: int = 0,
    ) -> Transaction:
        """Returns the producer's next transaction. A repeat gets the same answer."""
        name = transaction.transactional_id
        entry = self._find(name)
        if protocol is Protocol.V2 and transaction.producer == entry.previous and entry.committed is commit:
            return self._hand_out(name, entry, fresh_id, now)
        if transaction.producer == entry.previous and entry.committed is commit is False:
            return transaction  # The broker has aborted it. Kafka's producers go on with `init`.
        self._held_by(transaction)
        if 0 < connection < entry.connection:
            raise OldConnection(name)
        entry.connection = max(entry.connection, connection)
        if entry.state is State.OPEN:
            self._decisions["committed" if commit else "aborted"] += 1
            entry.previous = entry.producer if protocol is Protocol.V2 else None
            self._decide(name, entry, commit, protocol, now)
        elif protocol is Protocol.V1:
            if entry.committed is not commit:
                raise Fault(
                    Code.INVALID_TRANSACTION_STATE,
                    f"{name!r} has no open transaction to {'commit' if commit else 'abort'}: its last is "
                    f"{entry.state.name.lower()}",
                )
        elif commit:
            raise Fault(
                Code.INVALID_TRANSACTION_STATE,
                f"nothing has been written in this transaction of {name!r}, so there is nothing to commit: write "
                "first, or leave out the call",
            )
        elif entry.outcome is not None:
            raise Busy(name)
        else:  # A write may be on its way, and the new epoch keeps it out of the next transaction.
            entry.previous, entry.abort_reason = entry.producer, ""
            self._decide(name, entry, False, protocol, now)
        return self._hand_out(name, entry, fresh_id, now)

    def force_abort(self, transaction: Transaction, reason: str, now: float) -> bool:
        name = transaction.transactional_id
        entry = self._find(name)
        if entry.state is not State.OPEN or entry.producer != transaction.producer:
            return False
        self._abort(name, entry, reason, now)
        return True

    def note_told(self, ending: Ending, told: Collection[Participant], now: float) -> None:
        """These participants have replicated the outcome, or no longer exist."""
        name = ending.transactional_id
        entry = self._entries.get(name)
        if entry is not None and entry.outcome == ending.outcome:
            entry.participants = entry.participants.difference(told)
            if not entry.participants:
                entry.state, entry.outcome = State.COMMITTED if entry.committed else State.ABORTED, None
                del self._unfinished[name]
                self._stores_at[name] = now + _COMPLETION_DELAY
                self._ready.changed.append(name)

    def ending_of(self, name: str) -> Outcome | None:
        """The outcome that some participants have yet to be told."""
        return self._entries[name].outcome if name in self._entries else None

    def names(self, *, unfinished: bool = False) -> Collection[str]:
        return (self._unfinished if unfinished else self._entries).keys()

    def describe(self, name: str, now: float) -> TransactionView:
        entry = self._find(name)
        age_ms = max(0, self._wall_ms(now) - entry.opened_ms) if entry.participants else None
        return TransactionView(
            Transaction(name, *entry.producer), entry.state, entry.timeout_ms, age_ms, entry.participants
        )

    def views(self, names: Sequence[str], now: float) -> list[TransactionView]:
        """Of those that exist."""
        return [self.describe(name, now) for name in names if name in self._entries]

    def owners(self, waiting: Sequence[tuple[int, Participant]]) -> dict[int, str]:
        """Which id is going to tell each producer's participant an outcome, by place in `waiting`."""
        entries = ((name, self._entries[name]) for name in self._unfinished)
        writers = {e.outcome.producer_id if e.outcome else e.producer.id: (name, e) for name, e in entries}
        return {
            place: writers[producer_id][0]
            for place, (producer_id, participant) in enumerate(waiting)
            if producer_id in writers and participant in writers[producer_id][1].participants
        }

    def _find(self, name: str) -> Entry:
        if name not in self._entries:
            raise Fault(
                Code.UNKNOWN_TRANSACTIONAL_ID,
                f"transactional id {name!r} is not known: it was never initialised, or has been idle for 7 days",
            )
        return self._entries[name]

    def _held_by(self, transaction: Transaction) -> Entry:
        name = transaction.transactional_id
        entry = self._find(name)
        if transaction.producer == entry.producer and transaction.epoch <= limits.LAST_EPOCH:
            return entry
        if transaction.producer != entry.previous or entry.committed is None:
            raise _fenced(name)
        if entry.committed:
            raise Fault(
                Code.INVALID_TRANSACTION_STATE,
                f"this transaction of {name!r} has been committed: go on with the next, which the commit's reply holds",
            )
        raise Fault(
            Code.TRANSACTION_ABORTED,
            f"this transaction of {name!r} was aborted, as {entry.abort_reason or 'its producer asked'}, and nothing "
            "of it took effect: do its work again in the next",
        )

    def _abort(self, name: str, entry: Entry, reason: str, now: float, *, successor: bool = False) -> None:
        """Without the producer, which may go on with the next transaction unless it has a `successor`."""
        self._decisions["aborted_by_broker"] += 1
        entry.previous, entry.abort_reason = None if successor else entry.producer, reason
        self._decide(name, entry, False, Protocol.V2, now)

    def _decide(self, name: str, entry: Entry, commit: bool, protocol: Protocol, now: float) -> None:
        writer = entry.producer
        entry.producer = _next_epoch_of(writer) if protocol is Protocol.V2 else writer
        self._aborts_at.pop(name, None)
        if entry.participants:
            entry.state = State.COMMITTING if commit else State.ABORTING
            entry.outcome = Outcome(*writer, entry.producer.epoch, entry.number, commit)
            self._endings.append(Ending(name, entry.outcome, entry.participants))
            self._ready.changed.append(ENDINGS)
        else:
            entry.state = State.ABORTED
        self._store(name, entry, now)

    def _hand_out(self, name: str, entry: Entry, fresh_id: int | None, now: float) -> Transaction:
        if entry.producer.epoch > limits.LAST_EPOCH:
            entry.producer = _first_epoch_of(fresh_id)
            self._store(name, entry, now)
        return Transaction(name, *entry.producer)

    def _store(self, name: str, entry: Entry, now: float) -> None:
        entry.changed_ms = self._wall_ms(now)
        self._stores_at.pop(name, None)
        self._expires_at.pop(name, None)
        self._expires_at[name] = now + limits.IDLE_SECONDS
        self._ready.records.append(records.encode(name, entry))
        self._ready.changed.append(name)

    def _wall_ms(self, now: float) -> int:
        return self._wall_ms_at_zero + round(now * 1000)

    def _age_ms(self, entry: Entry, now: float) -> int:
        return min(max(0, self._wall_ms(now) - entry.opened_ms), entry.timeout_ms)


def _first_epoch_of(fresh_id: int | None) -> Producer:
    if fresh_id is None:
        raise NeedsProducerId
    return Producer(fresh_id, 0)


def _next_epoch_of(producer: Producer) -> Producer:
    return Producer(producer.id, producer.epoch + 1)


def _fenced(name: str) -> Fault:
    return Fault(
        Code.PRODUCER_FENCED,
        f"transactional id {name!r} has gone on to a later epoch: another producer has taken it over, so stop this "
        "one, and give each producer an id of its own",
    )
