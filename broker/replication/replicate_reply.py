"""A leader's reply to `Replicate`, with its batches beside the message and not in it.

Protobuf would copy them several times to encode a reply and twice to decode it. Here they are copied once in all, and
what travels is still a `ReplicateResponse`, whose `batches` field comes first.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from skidway.v1 import replication_pb2 as pb
from skidway.wire.batch import Bytes
from skidway.wire.fields import delimited, tag
from skidway.wire.varint import read_zigzag

_BATCHES_TAG = tag(pb.ReplicateResponse.BATCHES_FIELD_NUMBER)


class ReplicateReply(NamedTuple):
    response: pb.ReplicateResponse
    batches: Sequence[Bytes] = ()
    """One entry for each update."""

    @staticmethod
    def session_lost() -> ReplicateReply:
        return ReplicateReply(pb.ReplicateResponse(session_lost=True))

    def encode(self) -> bytes:
        return b"".join([*delimited(_BATCHES_TAG, self.batches), self.response.SerializeToString()])

    @staticmethod
    def decode(data: bytes) -> ReplicateReply:
        """Takes the fields in any order. Raises ValueError, IndexError or DecodeError if the reply is malformed."""
        size, start = read_zigzag(data, 1) if data.startswith(_BATCHES_TAG) else (0, 0)
        response = pb.ReplicateResponse.FromString(data[start + size :])
        batches = memoryview(response.batches) or memoryview(data)[start : start + size]
        ends = list(accumulate((update.batch_bytes for update in response.updates), initial=0))
        if ends[-1] != len(batches) or start + size > len(data):
            raise ValueError(f"its updates claim {ends[-1]} bytes of batches, and it holds {len(batches)}")
        return ReplicateReply(response, [batches[first:end] for first, end in pairwise(ends)])
