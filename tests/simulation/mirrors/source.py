"""A source's partition, which is only a table of records, and the checker of its copy."""

from __future__ import annotations

from skidway.wire.batch import iter_batches, seal_batch, stamp
from skidway.wire.records import decode_records
from tests.records import encode_values
from tests.simulation.cluster import Cluster
from tests.simulation.ledger import Ledger
from tests.simulation.loop import Violation

PRODUCED = b"produced"
"""The value of whatever a producer writes to the copy."""


class Source:
    def __init__(self, cluster: Cluster) -> None:
        self.records: dict[int, bytes] = {}
        self.end = 0
        self._batches: list[tuple[int, int, bytes]] = []
        self._cluster = cluster
        self._rng = cluster.fork_rng()

    def grow(self) -> None:
        """By one batch, with gaps such as transactions and compaction leave."""
        rng, now_ms = self._rng, self._cluster.wall_ms
        base = self.end + rng.choice((0, 0, 0, 1, 40))
        values = [(b"m%d" % (base + n)).ljust(rng.choice((8, 250)), b".") for n in range(rng.randint(1, 3))]
        self.records.update(enumerate(values, base))
        self.end = base + len(values) + rng.choice((0, 0, 1))
        batch = seal_batch(encode_values(values), len(values), now_ms, now_ms)
        self._batches.append((base + len(values), self.end, stamp(batch, base, 0)))

    def read(self, offset: int, batches: int) -> tuple[bytes, int]:
        """Some batches from an offset that is not within one, and the offset after what they cover."""
        found = [entry for entry in self._batches if entry[0] > offset][:batches]
        return b"".join(batch for _, _, batch in found), found[-1][1] if found else self.end

    def check_copy(self, ledger: Ledger, acknowledged: int) -> None:
        """Each replica holds the source's records, all and only those, up to where producers' begin."""
        for node_id in self._cluster.checker.replicas(ledger):
            machine = self._cluster.machines[node_id]
            log, held = machine.logs[ledger.key], {}
            offset = start = log.start_offset
            while offset < log.high_watermark:
                batches = machine.read_log(ledger.key, offset, log.high_watermark)
                held |= {record.offset: record.value for record in decode_records(batches, from_offset=offset)}
                offset = max(header.next_offset for _, header in iter_batches(batches))
            boundary = min((at for at, value in held.items() if value == PRODUCED), default=offset)
            expected = {at: value for at, value in self.records.items() if start <= at < boundary}
            expected |= dict.fromkeys(range(boundary, offset), PRODUCED)
            if wrong := sorted(at for at in {*held, *expected} if held.get(at) != expected.get(at)):
                at = wrong[0]
                raise Violation(
                    "wrong copy", f"{ledger}: node {node_id} has {held.get(at)} at {at}, and not {expected.get(at)}"
                )
            if start > ledger.deletable_below or (boundary < acknowledged and not ledger.exposure.was_breached):
                raise Violation("lost record", f"{ledger}: node {node_id} has {start} to {boundary} of {acknowledged}")
