"""A scrape asks the leaders about each partition and each batch once, however many groups read them."""

import asyncio
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

from skidway.broker.gateway import Gateway
from skidway.broker.operations.activity import Activity
from skidway.broker.operations.metrics import render_metrics
from skidway.coordinator.groups import Offset
from tests.simulation import clients
from tests.simulation.gateway.stage import new_group
from tests.simulation.story import new_partition, story


@story
async def test_ten_times_the_groups_take_no_more_requests_to_leaders(cluster):
    t, group = await new_partition(cluster), await new_group(cluster)
    for _ in range(2):
        await t.write(clients.make_batch(cluster, t.ledger, [(None, 8)] * 3))
        await asyncio.sleep(11)

    async def scrape(node, count):
        places = {f"g{number}": number % 7 for number in range(count)}
        for name, place in places.items():
            await node.groups.commit(name, "", 0, [Offset("t", 0, place, t.ledger.topic.id, "")], node.env.now() + 5)
        gateway = Gateway(node)
        router = gateway.partitions = mock.Mock(wraps=gateway.partitions)
        text = (await render_metrics(node, Activity(node), gateway)).decode()
        shown = {
            family.name: {sample.labels.get("group"): sample.value for sample in family.samples}
            for family in text_string_to_metric_families(text)
        }
        assert shown["skidway_group_lag_complete"] == {None: 1}
        assert shown["skidway_group_lag_records"] == {name: 6 - place for name, place in places.items()}
        tens_of_seconds = {name: seconds // 10 for name, seconds in shown["skidway_group_lag_seconds"].items()}
        assert tens_of_seconds == {name: 2 - place // 3 for name, place in places.items()}
        return [len(call.args[0]) for call in router.list_offsets.call_args_list], router.fetch.call_count

    for count in (7, 70):
        asked = await cluster.client.call(group.commits.leader.node_id, lambda node, n=count: scrape(node, n), 30)
        assert asked == ([1], 2)
