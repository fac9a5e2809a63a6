import pytest

from skidway.wire.batch import DELETE_HORIZON, BatchHeader, assemble
from skidway.wire.mirrored import adopt
from skidway.wire.records import decode_records, encode_record


@pytest.mark.parametrize(
    "horizon", [5000, 2**62, -(2**63) + 4000], ids=["a date", "Skidway's last", "Kafka's overflow"]
)
def test_a_batch_with_tombstones_keeps_its_timestamps_whatever_their_horizon(horizon):
    deltas = [(timestamp - horizon + 2**63) % 2**64 - 2**63 for timestamp in (1000, 2000)]
    body = b"".join(encode_record(number, delta, b"k", None) for number, delta in enumerate(deltas))
    batch = assemble(BatchHeader(0, 0, 0, DELETE_HORIZON, 1, horizon, 2000, -1, -1, -1, 2), body)
    for _ in range(2):  # A copy can be copied.
        ((batch, _),) = adopt(batch, 0, 2, 1000)
        assert [(record.timestamp_ms, record.value) for record in decode_records(batch)] == [(1000, None), (2000, None)]
