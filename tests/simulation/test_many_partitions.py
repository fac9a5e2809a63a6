"""What one topic does must not cost the others in proportion to its size, or to theirs."""

import asyncio
from functools import partial
from unittest import mock

import pytest

from skidway.broker.node import follower_sessions
from skidway.broker.node.follower_sessions import FollowerSessions
from skidway.broker.node.leader import LeaderReplica
from skidway.broker.node.replicas import Replicas
from skidway.broker.node.writes import Acks
from tests.simulation import clients
from tests.simulation.story import new_partition, story


@story(nodes=2, voters=2)
async def test_a_write_is_not_replicated_behind_all_the_first_writes_to_another_topic(cluster):
    t = await new_partition(cluster, replicas=2)
    await t.write()
    leader, follower = t.replicas
    wide = await cluster.create_topic("wide", 60, 2, {})
    ledgers = [cluster.checker.ledgers[wide.id, p.index] for p in wide.partitions if p.leader == leader.node_id]
    await asyncio.sleep(1)
    replies = []

    def note(reply):
        updates = zip(reply.response.updates, reply.batches, strict=True)
        if topics := [update.topic_id for update, batches in updates if batches]:
            replies.append((topics.count(wide.id), t.ledger.topic.id in topics))

    async def write_all(node):
        batches = [*(clients.make_batch(cluster, ledger, [(None, 8)]) for ledger in ledgers), t.plain_batch()]
        return await asyncio.gather(*map(partial(clients.produce, acks=Acks.ALL, seconds=5, node=node), batches))

    t.stall(follower, note)
    with mock.patch.object(follower_sessions, "_NEW_LOGS_PER_REPLY", 3):
        assert await cluster.client.call(leader.node_id, write_all) == [0] * 30 + [1]
    assert replies == [(3, True)] + [(3, False)] * 9


@story(nodes=2, voters=2)
async def test_creating_a_topic_does_not_visit_the_leaders_of_the_others(cluster):
    t = await new_partition(cluster, replicas=2)
    with mock.patch.object(LeaderReplica, "on_metadata", autospec=True, side_effect=LeaderReplica.on_metadata) as told:
        other = await new_partition(cluster, "other", replicas=2)
        await other.write()
    assert [call for call in told.call_args_list if call.args[0].key == t.ledger.key] == []
    await t.write()


@pytest.mark.parametrize("late", ["leader", "follower"])
@story(nodes=3, voters=1)
async def test_a_new_topic_joins_the_sessions_that_exist_and_its_first_write_does_not_wait(cluster, late):
    t = await new_partition(cluster, replicas=2)
    await new_partition(cluster, "other-way", replicas=2)
    await t.write()
    await asyncio.sleep(1)
    loop = asyncio.get_running_loop()
    apply, accept, named = Replicas.apply, FollowerSessions.accept, []

    def apply_late(replicas, image):
        leads = "new" in image.topics and image.topics["new"].partitions[0].leader == replicas._node_id
        if leads == (late == "leader"):
            asyncio.get_running_loop().call_later(0.05, lambda: apply(replicas, replicas._membership.image))
        else:
            apply(replicas, image)

    def note(sessions, request):
        named.extend(position.topic_id for position in request.positions)
        return accept(sessions, request)

    with mock.patch.object(Replicas, "apply", apply_late), mock.patch.object(FollowerSessions, "accept", note):
        new = await new_partition(cluster, "new", replicas=3)
        began = loop.time()
        await new.write()
    assert loop.time() - began < 0.15
    assert t.ledger.topic.id not in named
