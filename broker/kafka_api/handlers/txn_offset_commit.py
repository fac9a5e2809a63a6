"""TxnOffsetCommit: offsets that take effect with a transaction. From version 5 it enlists the group itself."""

from __future__ import annotations

from skidway.broker.kafka_api.coordinators import group_error
from skidway.broker.kafka_api.errors import Error
from skidway.broker.kafka_api.session import Session
from skidway.broker.kafka_api.transactions import transaction_error, transactions
from skidway.broker.operations import MemberIdentity, Offset, Pacer, Protocol, Transaction, paced, paced_map
from skidway.wire.errors import Code, Fault
from skidway.wire.kafka.frames import Request
from skidway.wire.kafka.messages.txn_offset_commit import (
    TxnOffsetCommitRequest,
    TxnOffsetCommitRequestPartition,
    TxnOffsetCommitResponse,
    TxnOffsetCommitResponsePartition,
    TxnOffsetCommitResponseTopic,
)

_FIRST_OF_V2 = 5
_FIRST_WITH_IDS = 6
_AS_PRODUCERS_KNOW_IT = {
    Error.STALE_MEMBER_EPOCH: Error.ILLEGAL_GENERATION,
    Error.CONCURRENT_TRANSACTIONS: Error.COORDINATOR_LOAD_IN_PROGRESS,
}


async def handle(session: Session, request: Request[TxnOffsetCommitRequest]) -> TxnOffsetCommitResponse:
    body, response, pacer = request.body, TxnOffsetCommitResponse(), Pacer()
    has_ids = request.version >= _FIRST_WITH_IDS
    offsets: list[Offset] = []
    results: list[TxnOffsetCommitResponsePartition] = []
    async for topic in paced(body.topics, pacer):
        name = session.topic_name(topic.topic_id) if has_ids else topic.name
        answers = [
            TxnOffsetCommitResponsePartition(p.partition_index, Error.UNKNOWN_TOPIC_ID) for p in topic.partitions
        ]
        response.topics.append(TxnOffsetCommitResponseTopic(topic.name, topic.topic_id, answers))
        if name is not None:
            topic_id = topic.topic_id.hex() if has_ids else ""
            offsets += [_offset(name, topic_id, sent) async for sent in paced(topic.partitions, pacer)]
            results += answers
    transaction = Transaction(body.transactional_id, body.producer_id, body.producer_epoch)
    protocol = Protocol.V2 if request.version >= _FIRST_OF_V2 else Protocol.V1
    member = MemberIdentity(
        body.group_id, body.member_id, body.generation_id_or_member_epoch, body.group_instance_id or ""
    )
    try:
        faults = await transactions(session).commit_offsets(
            session.caller, transaction, protocol, member, offsets, session.deadline()
        )
        errors = await paced_map(_offset_error, faults)
    except Fault as fault:
        error = transaction_error(session, body.transactional_id, fault, knows_fenced=False, protocol=protocol)
        errors = [error] * len(results)
    for result, error in zip(results, errors, strict=True):
        result.error_code = _AS_PRODUCERS_KNOW_IT.get(error, error)
    return response


def _offset(topic: str, topic_id: str, sent: TxnOffsetCommitRequestPartition) -> Offset:
    metadata = sent.committed_metadata or ""
    return Offset(topic, sent.partition_index, sent.committed_offset, topic_id, metadata, sent.committed_leader_epoch)


def _offset_error(fault: Fault | None) -> Error:
    return Error.OFFSET_METADATA_TOO_LARGE if fault and fault.code is Code.LIMIT_EXCEEDED else group_error(fault)
