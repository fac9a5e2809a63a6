"""For ShareFetch and ShareAcknowledge: acknowledgements become a queue's verdicts, and its answer their errors."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Protocol

from skidway.broker.kafka_api.errors import Error, Refusal, error_of, unknown_topic_id
from skidway.broker.kafka_api.session import Session
from skidway.broker.kafka_api.share_sessions import Place
from skidway.broker.operations import MAX_QUEUE_PARTITIONS, MAX_SETTLED, MAX_VERDICT_OFFSETS, Denied, Pacer
from skidway.v1 import queue_pb2 as pb
from skidway.wire.errors import Code, Fault

_GAP = 0
_OUTCOMES = {1: pb.OUTCOME_ACKNOWLEDGE, 2: pb.OUTCOME_RETRY, 3: pb.OUTCOME_REJECT, 4: pb.OUTCOME_EXTEND}
_PLAIN_ID_BYTES = 48
_MAX_OFFSET = 2**63 - 2


class Acknowledgements(Protocol):
    first_offset: int
    last_offset: int
    acknowledge_types: list[int]


class ShareRequest:
    def __init__(self, session: Session, group: str | None, member: str | None) -> None:
        """Raises unless the caller may be a member."""
        session.advertised.was_reached = True
        self.group, member = self.identity = group or "", member or ""
        session.operations.share_groups.admit(session.caller, self.group)
        if not member:
            raise Refusal(Error.INVALID_REQUEST, "the request has no member id")
        is_plain = member.isascii() and member.isprintable() and len(member) <= _PLAIN_ID_BYTES
        self.worker_id = "kafka:" + (member if is_plain else hashlib.sha256(member.encode()).hexdigest()[:32])
        self.verdicts: list[pb.Verdict] = []
        self.faults: dict[Place, Fault | None] = {}
        """How the acknowledgements of each partition ended."""
        self._session = session
        self._judged: dict[tuple[str, int], Place] = {}
        self._renewed: set[Place] = set()
        self._offsets = 0

    async def read(self, parts: Iterable[tuple[Place, Sequence[Acknowledgements]]]) -> None:
        pacer = Pacer()
        for place, batches in parts:
            if batches:
                try:
                    self._read_partition(place, batches)
                    self.faults.setdefault(place)
                except Refusal as refusal:
                    self.faults[place] = refusal
            if pacer.spend(1 + len(batches) // 16):
                await pacer.give_way()

    def _read_partition(self, place: Place, batches: Sequence[Acknowledgements]) -> None:
        if (topic := self._session.topic_name(place[0])) is None:
            raise unknown_topic_id(place[0])
        by_type: dict[int, list[int]] = defaultdict(list)
        end = 0
        for batch in batches:
            offset, count, types = (
                batch.first_offset,
                batch.last_offset + 1 - batch.first_offset,
                batch.acknowledge_types,
            )
            if offset < end or count <= 0 or batch.last_offset > _MAX_OFFSET or len(types) not in (1, count):
                raise Refusal(Error.INVALID_REQUEST, "acknowledgements must rise, with one type or one for each offset")
            if self._offsets + count > MAX_SETTLED:
                raise Refusal(Error.INVALID_REQUEST, f"a request may acknowledge {MAX_SETTLED:,} offsets: send several")
            self._offsets, end = self._offsets + count, offset + count
            for kind, run in groupby(types):
                length = count if len(types) == 1 else len(list(run))
                by_type[kind] += range(offset, offset := offset + length)
        by_type.pop(_GAP, None)  # Only offsets that have a record are ever leased.
        if unknown := by_type.keys() - _OUTCOMES.keys():
            raise Refusal(Error.INVALID_REQUEST, f"there is no acknowledgement of type {min(unknown)}")
        self._judged[topic, place[1]] = place
        for kind, offsets in by_type.items():
            if _OUTCOMES[kind] == pb.OUTCOME_EXTEND:
                self._renewed.add(place)
            for first in range(0, len(offsets), MAX_VERDICT_OFFSETS):
                some = offsets[first : first + MAX_VERDICT_OFFSETS]
                self.verdicts.append(pb.Verdict(topic=topic, partition=place[1], offsets=some, outcome=_OUTCOMES[kind]))

    def sources(self, places: Iterable[Place]) -> dict[Place, pb.QueueSource]:
        """Of those whose topics exist."""
        names = ((place, self._session.topic_name(place[0])) for place in places)
        return {place: pb.QueueSource(topic=name, partition=place[1]) for place, name in names if name is not None}

    async def settle(self, release: Iterable[Place] = ()) -> None:
        """Afterwards the member holds nothing of the partitions in `release`."""
        session, only = self._session, list(self.sources(release).values())[:MAX_QUEUE_PARTITIONS]
        if self.verdicts or only:
            request = pb.SettleRequest(
                queue=self.group, worker_id=self.worker_id, verdicts=self.verdicts, release_all=bool(only), only=only
            )
            request.started = True  # A consumer that closes may do so because a record made it fail.
            try:
                self.note_stale(
                    (await session.operations.queues.settle(session.caller, request, session.deadline())).stale
                )
            except Fault as fault:
                self.note_failure(fault)

    def note_stale(self, stale: Iterable[pb.StaleVerdict]) -> None:
        """That a record is finished already is no error: it is the answer to a verdict that a broker had to repeat."""
        for each in stale:
            if each.lease_id or (place := self._judged.get((each.topic, each.partition))) is None:
                continue
            if late := [*each.lost, *(each.finished if place in self._renewed else ())]:
                reason = f"the member no longer holds offset {late[0]}: acknowledge sooner, or raise the queue's lease"
                self.faults[place] = Refusal(Error.INVALID_RECORD_STATE, reason)

    def note_failure(self, fault: Fault) -> None:
        self.faults.update(dict.fromkeys(self._judged.values(), fault))


def partition_error(fault: Fault | None) -> Error:
    """Share consumers give up on a code that they do not expect for a partition."""
    if fault is None or isinstance(fault, Refusal | Denied):
        return error_of(fault)
    if fault.code is Code.UNKNOWN_QUEUE:  # The member's next heartbeat makes it again, or is told why it cannot.
        return Error.UNKNOWN_TOPIC_OR_PARTITION
    return Error.NOT_LEADER_OR_FOLLOWER if fault.code.retriable else Error.UNKNOWN_SERVER_ERROR
