"""The body of a batch, for tests that build their own."""

from skidway.wire.records import encode_record


def encode_values(values):
    return b"".join(encode_record(index, 0, None, value) for index, value in enumerate(values))
