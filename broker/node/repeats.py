"""Tells a repeat of a unary `Produce` from another request that reuses its sequence number.

A log takes a batch for a repeat if its producer, sequence and number of records match. Client libraries count for
themselves, so that is enough. But people write unary requests by hand, and one who forgets to raise `sequence` would
be acknowledged for records that were never stored. So there the records are compared too, which costs a first try
nothing.
"""

from __future__ import annotations

from functools import partial

from skidway.broker.node.leader import LeaderReplica
from skidway.broker.storage.disk import Offload
from skidway.wire.batch import HEADER_BYTES, read_header
from skidway.wire.errors import Code, Fault
from skidway.wire.records import decode_records

FIRST_UNARY_PRODUCER_ID = 1 << 62
"""The ids that the controller hands out stay below it."""


async def check_is_repeat(leader: LeaderReplica, batch: bytes, base_offset: int, offload: Offload) -> None:
    """`base_offset` is where the log has the original. What it has deleted since cannot be compared, and passes."""
    log = leader.log
    if base_offset < log.start_offset:
        return
    stored = await log.read_from_disk(base_offset, 1, log.end_offset)
    if leader.resigned:  # The log may have been cut, and these be a new leader's records.
        raise Fault(Code.NOT_LEADER, f"the leader of {leader.name} has changed: try again")
    if stored[HEADER_BYTES:] != batch[HEADER_BYTES:] and not await offload(partial(_agree, stored, batch, base_offset)):
        raise Fault(Code.OUT_OF_ORDER_SEQUENCE, "the sequence has been used for other records")


def _agree(stored: bytes, batch: bytes, base_offset: int) -> bool:
    """Compaction may have removed some records, and a timestamp that a broker supplies differs from try to try."""
    first = read_header(batch).base_offset
    sent = {base_offset + r.offset - first: (r.key, r.value, r.headers) for r in decode_records(batch)}
    return all(sent[r.offset] == (r.key, r.value, r.headers) for r in decode_records(stored) if r.offset in sent)
