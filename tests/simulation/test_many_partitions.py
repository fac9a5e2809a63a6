"""What one topic does must not cost the others in proportion to its size, or to theirs."""

import asyncio
from functools import partial
from unittest import mock

from skidway.broker.node import follower_sessions
from skidway.broker.node.leader import LeaderReplica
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
