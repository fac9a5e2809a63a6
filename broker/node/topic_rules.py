"""What a topic's settings ask of a batch besides being sound: the codec that it is stored in, and its records' size."""

from __future__ import annotations

from skidway.coordinator.metadata.topic_config import TopicConfig
from skidway.wire.batch import CODEC_MASK, HEADER_BYTES, BatchHeader, assemble, read_body, read_header
from skidway.wire.compression import Codec, compress
from skidway.wire.errors import Code, Fault
from skidway.wire.validation import validate_batch
from skidway.wire.varint import read_varint


def admit(batch: bytes, config: TopicConfig, now_ms: int) -> tuple[bytes, BatchHeader]:
    """The batch as the topic stores it, and its header; or raises a Fault. It may take long, on any thread."""
    batch, header = validate_batch(
        batch,
        max_bytes=config.max_message_bytes,
        needs_key=config.compacts,
        now_ms=now_ms,
        bounds=config.timestamp_bounds,
    )
    limits_records = config.limits_records and header.codec is not Codec.NONE
    codec = header.codec if config.codec is None else config.codec
    if codec is header.codec and not limits_records:
        return batch, header
    body = read_body(batch, 0, header)
    if limits_records:
        _check_record_sizes(body, config.max_decompressed_message_bytes)
    return (batch, header) if codec is header.codec else _recompressed(header, body, codec, config)


def _check_record_sizes(body: bytes, limit: int) -> None:
    at = index = 0
    while len(body) - at > limit:
        size, start = read_varint(body, at)
        if size > limit:
            raise Fault(
                Code.INVALID_RECORD,
                f"the batch was refused: record {index} is {size} bytes once decompressed and the limit is {limit}; "
                "send smaller records or raise the topic's max.decompressed.message.bytes",
            )
        at, index = start + size, index + 1


def _recompressed(header: BatchHeader, body: bytes, codec: Codec, config: TopicConfig) -> tuple[bytes, BatchHeader]:
    payload, room = compress(codec, body), config.max_message_bytes - HEADER_BYTES
    if len(payload) > room >= len(body):  # Compression can make data larger, and every consumer reads it plain.
        codec, payload = Codec.NONE, body
    if len(payload) > room:
        raise Fault(
            Code.RECORD_TOO_LARGE,
            f"with the topic's compression.type={config.compression_type} the batch is {HEADER_BYTES + len(payload)} "
            f"bytes and the limit is {config.max_message_bytes}; send smaller batches or raise its max.message.bytes",
        )
    batch = assemble(header._replace(attributes=header.attributes & ~CODEC_MASK | codec), payload)
    return batch, read_header(batch)
