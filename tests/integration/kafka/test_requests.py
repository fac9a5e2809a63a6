"""Requests that go to the wrong broker, that are not served, or that are well formed and make no sense."""

import random

import pytest

from skidway.broker.kafka_api.apis import SASL, SERVED
from skidway.wire.kafka.messages import APIS
from tests.integration.kafka.wire import Wire, as_dict, batch, error_codes
from tests.kafka_samples import sample
from tests.waiting import wait_for


def fields_of(api, version, rng):
    message = sample(api.request_type(), version, rng)
    return {name: getattr(message, name) for name in message.__slots__}


def test_a_broker_that_does_not_lead_names_the_one_that_does(cluster, admin, name):
    admin.create_topic(name, partitions=1)
    leader = cluster.nodes[admin.describe_topic(name).partitions[0].leader]
    other = next(node for node in cluster.nodes.values() if node is not leader)
    with Wire(other.kafka_address) as wire:
        data = [{"name": name, "partition_data": [{"records": batch(b"v")}]}]
        written = wire.call("Produce", 10, acks=1, topic_data=data)
        fetched = wire.call("Fetch", 16, topics=[wire.naming(name, "topic", True) | {"partitions": [{}]}])
    results = written.responses[0].partition_responses[0], fetched.responses[0].partitions[0]
    for reply, result in zip((written, fetched), results, strict=True):
        assert (result.error_code, as_dict(result.current_leader)) == (
            6,
            {"leader_id": leader.node_id, "leader_epoch": 0},
        )
        endpoints = [(e.node_id, f"{e.host}:{e.port}") for e in reply.node_endpoints]
        assert endpoints == [(leader.node_id, leader.kafka_address)]


def test_a_request_that_is_not_served_is_refused_in_its_own_reply(broker):
    rng = random.Random(1)
    with Wire(broker.kafka_address) as wire:
        advertised = {api.api_key for api in wire.call("ApiVersions", 0).api_keys}
        unserved = [api for key, api in APIS.items() if key not in advertised and key not in SASL]
        for api in unserved:
            for version in range(api.newest + 1):
                reply = wire.call(api.name, version, **fields_of(api, version, rng))
                assert error_codes(as_dict(reply)) - {0} == {35}, (api.name, version)
        entity = [{"entity_type": "user", "entity_name": "ann"}]

        def is_logged():
            """Only a few refusals are logged in a second, and those above may have used that up."""
            (refused,) = wire.call("AlterClientQuotas", 1, entries=[{"entity": entity}]).entries
            assert refused.error_message == "Skidway does not serve AlterClientQuotas"
            return refused.error_message in broker.log()

        wait_for(is_logged, "the refusal in the log")


@pytest.mark.parametrize("version", range(4))
def test_a_fetch_for_the_old_record_formats_is_refused_by_partition(broker, name, version):
    with Wire(broker.kafka_address) as wire:
        wire.create(name)
        wire.produce(name, batch(b"v"))
        fetched = wire.fetch(name, 0, version=version, min_bytes=1, max_wait_ms=200_000)
    assert (fetched.error_code, fetched.records) == (35, b"")


def test_random_requests_are_all_answered(skidway_broker):
    rng = random.Random(2)
    with Wire(skidway_broker.kafka_address) as wire:
        for api in (api for key, api in SERVED.items() if key not in SASL):
            for version in [*range(api.newest + 1)] * 4:
                wire.call(api.name, version, **fields_of(api, version, rng))
    assert '"exception"' not in skidway_broker.log()
