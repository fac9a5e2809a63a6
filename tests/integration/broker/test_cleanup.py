"""Retention and compaction on a running cluster, with nothing else going on."""

import grpc
import pytest

from skidway.client import Admin
from tests.integration.broker.serving import Stubs, reason
from tests.waiting import wait_for


def bytes_stored(broker, topic):
    return b"".join(p.read_bytes() for p in sorted(broker.data_dir.glob(f"logs/{topic}/*/*.log")))


def everywhere(cluster, condition):
    return lambda: all(condition(broker) for broker in cluster.nodes.values())


def test_old_records_expire_keys_are_compacted_and_offsets_carry_on(skidway_cluster):
    cluster = skidway_cluster
    with Admin(cluster.address) as admin, Stubs(cluster.nodes[1].address) as api:
        admin.create_topic("timed", config={"retention.ms": 1000})
        admin.create_topic("sized", config={"retention.bytes": 10_000, "segment.bytes": 2000})
        admin.create_topic(
            "keyed", config={"cleanup.policy": "compact", "delete.retention.ms": 1000, "segment.ms": 1000}
        )
        api.produce("timed", *[b"expires"] * 10)
        for _ in range(40):
            api.produce("sized", bytes(1000))
        for key, value in [(b"kept", b"first"), (b"gone", b"doomed"), (b"kept", b"second"), (b"gone", None)]:
            api.produce("keyed", value, key=key)

        wait_for(everywhere(cluster, lambda broker: not bytes_stored(broker, "timed")), "retention by time")
        wait_for(everywhere(cluster, lambda broker: 10_000 <= len(bytes_stored(broker, "sized")) < 13_000), "retention")
        wait_for(everywhere(cluster, lambda broker: b"gone" not in bytes_stored(broker, "keyed")), "compaction")
        assert [(r.offset, r.value) for r in api.read_all("keyed")] == [(2, b"second")]
        with pytest.raises(grpc.RpcError) as caught:
            api.fetch("timed", offset=0)
        assert reason(caught.value) == "OFFSET_OUT_OF_RANGE"

    cluster.kill()
    cluster.start()
    with Admin(cluster.address) as admin, Stubs(cluster.nodes[1].address) as api:
        wait_for(lambda: admin.describe_cluster().under_replicated_partitions == 0, "the replicas to be in sync")
        assert api.produce("timed", b"next")[0].offset == 10
        assert api.produce("keyed", b"next", key=b"new")[0].offset == 4
