"""DeleteRecords through a broker that does not lead the partition."""

from skidway.broker.gateway.records.deletion import delete_records
from skidway.v1 import admin_pb2 as pb
from skidway.wire.errors import Code
from tests.simulation.gateway.stage import GATEWAY
from tests.simulation.story import code_of, new_partition, story


async def delete(cluster, t, offset, **fields):
    """The new start, or the code of the error."""
    request = pb.DeleteRecordsRequest(topic="t", partitions=[{"offset": offset}], **fields)
    t.ledger.deletable_below = max(t.ledger.deletable_below, offset)
    answer = await cluster.client.call(GATEWAY, lambda node: delete_records(node, request, node.env.now() + 20), 20)
    if isinstance(answer, Exception):
        return code_of(answer)
    (result,) = answer.results
    if result.HasField("error"):
        return Code(result.error.code)
    cluster.checker.saw_deletion(t.ledger, result.log_start_offset)
    return result.log_start_offset


@story
async def test_a_deletion_is_forwarded_once_and_only_to_the_topic_that_was_meant(cluster):
    t = await new_partition(cluster)
    await t.write_many(3)
    assert await delete(cluster, t, 2, topic_id="an earlier one") is Code.UNKNOWN_TOPIC
    assert await delete(cluster, t, 2, leader_only=True) is Code.NOT_LEADER
    assert t.log(t.leader).start_offset == 0
    assert await delete(cluster, t, 2, topic_id=t.ledger.topic.id) == 2
    assert await delete(cluster, t, 1) == 2
    assert [t.log(machine).start_offset for machine in t.replicas] == [2, 2, 2]


@story
async def test_a_deletion_whose_leader_dies_is_in_doubt_and_can_be_repeated(cluster):
    t = await new_partition(cluster)
    a, b, _ = t.replicas
    await t.write_many(3)
    a.kill()
    assert await delete(cluster, t, 2) is Code.OUTCOME_UNKNOWN
    await t.led_by(b)
    await t.write_many(1)
    assert await delete(cluster, t, 2) == 2
