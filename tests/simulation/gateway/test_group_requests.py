"""Listing and deleting groups through a broker that does not coordinate them."""

from skidway.v1 import admin_pb2 as pb
from skidway.wire.errors import Code
from tests.simulation.gateway.peer import gateway_of
from tests.simulation.gateway.stage import new_group
from tests.simulation.story import code_of, new_partition, story


async def stored_group(cluster):
    await new_partition(cluster)
    group = await new_group(cluster, replicas=4)
    assert await group.seek(offset=0) == 0
    return group


@story(nodes=5)
async def test_a_list_of_groups_waits_for_the_successor_of_a_frozen_coordinator(cluster):
    group = await stored_group(cluster)
    frozen, through = group.commits.leader, group.bystander.node_id
    frozen.pause()
    answer = await cluster.client.call(
        through, lambda node: gateway_of(node).groups.list_groups(pb.ListGroupsRequest(), cluster.now + 10), 10
    )
    assert [(summary.name, summary.coordinator) for summary in answer.groups] == [("g", group.commits.leader.node_id)]


@story(nodes=5)
async def test_a_deletion_whose_answer_is_lost_is_in_doubt_and_is_not_repeated(cluster):
    group = await stored_group(cluster)
    through = group.bystander.node_id
    replies = cluster.network.hold("call reply", group.commits.leader.node_id, through)
    request = pb.DeleteGroupRequest(name="g")
    answer = cluster.client.call(through, lambda node: gateway_of(node).groups.delete(request, cluster.now + 10), 10)
    await cluster.until(lambda: replies.packets)
    replies.drop()
    assert code_of(await answer) is Code.OUTCOME_UNKNOWN
    assert code_of(await group.describe()) is Code.UNKNOWN_GROUP
