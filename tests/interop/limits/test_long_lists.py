"""Requests whose lists are as long as the limits allow do not hold the event loop."""

import grpc
import pytest
from google.protobuf import message_factory

from skidway.v1 import access_pb2, admin_pb2, broker_pb2, group_pb2
from skidway.wire.fields import delimited, tag
from tests.integration.broker.serving import reason
from tests.integration.limits.turns import measured_broker


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with measured_broker(tmp_path_factory.mktemp("turns")) as measured:
        yield measured


@pytest.fixture(autouse=True)
def short_turns(broker):
    with broker.short_turns():
        yield


_LISTS = {
    f"{method.name}.{field.name}": (method, field)
    for module in (access_pb2, admin_pb2, broker_pb2, group_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
    for field in method.input_type.fields
    if field.is_repeated
}


def longest_list(field):
    if field.message_type and field.message_type.GetOptions().map_entry:
        return b"".join(tag(field.number) + b"\x08\x0a\x06%06d" % n for n in range(490_000))
    if field.type in (field.TYPE_MESSAGE, field.TYPE_STRING):
        return (tag(field.number) + b"\0") * 999_000
    return b"".join(delimited(tag(field.number), [bytes(1_990_000)]))


@pytest.mark.parametrize("name", _LISTS)
def test_a_grpc_request_of_a_million_fields(broker, name):
    method, field = _LISTS[name]
    plausible = {"topic": "t", "name": "g" if "Group" in method.name else "t", "group": "g", "offset": 0}
    if method.name == "Heartbeat":
        plausible |= {"member_id": "m", "group": "members", "topics": ["t"]}
    fields = {key: value for key, value in plausible.items() if key in method.input_type.fields_by_name}
    request = message_factory.GetMessageClass(method.input_type)(**fields).SerializeToString() + longest_list(field)
    call = broker.channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
    try:
        list(call(iter([request]), timeout=120))
    except grpc.RpcError as error:
        assert reason(error) != "INTERNAL"


_WIDE = range(60_000)
_KAFKA = {
    "Produce": (
        8,
        lambda: {"acks": 1, "topic_data": [{"name": "no", "partition_data": [{"index": n} for n in _WIDE]}]},
        lambda r: r.responses[0].partition_responses,
    ),
    "Fetch": (
        11,
        lambda: {
            "topics": [{"topic": "t", "partitions": [{"partition": 0, "current_leader_epoch": -1} for n in _WIDE]}]
        },
        lambda r: r.responses[0].partitions,
    ),
    "ListOffsets": (
        5,
        lambda: {"topics": [{"name": "t", "partitions": [{"partition_index": n, "timestamp": -1} for n in _WIDE]}]},
        lambda r: r.topics[0].partitions,
    ),
    "Metadata": (
        9,
        lambda: {"topics": [{"name": f"no-{n}"} for n in _WIDE], "allow_auto_topic_creation": False},
        lambda r: r.topics,
    ),
    "OffsetCommit": (
        7,
        lambda: {
            "group_id": "k",
            "generation_id_or_member_epoch": -1,
            "topics": [{"name": "t", "partitions": [{"partition_index": n} for n in _WIDE]}],
        },
        lambda r: r.topics[0].partitions,
    ),
    "OffsetFetch": (
        5,
        lambda: {"group_id": "g", "topics": [{"name": "t", "partition_indexes": list(_WIDE)}]},
        lambda r: r.topics[0].partitions,
    ),
    "OffsetDelete": (
        0,
        lambda: {"group_id": "g", "topics": [{"name": "t", "partitions": [{"partition_index": n + 1} for n in _WIDE]}]},
        lambda r: r.topics[0].partitions,
    ),
    "OffsetForLeaderEpoch": (
        3,
        lambda: {"topics": [{"topic": "t", "partitions": [{"partition": n} for n in _WIDE]}]},
        lambda r: r.topics[0].partitions,
    ),
    "DeleteRecords": (
        1,
        lambda: {"topics": [{"name": "no", "partitions": [{"partition_index": n} for n in _WIDE]}]},
        lambda r: r.topics[0].partitions,
    ),
    "LeaveGroup": (
        3,
        lambda: {"group_id": "k", "members": [{"member_id": f"m{n}"} for n in _WIDE]},
        lambda r: r.members,
    ),
    "DescribeGroups": (4, lambda: {"groups": [f"no-{n}" for n in _WIDE]}, lambda r: r.groups),
    "DeleteGroups": (1, lambda: {"groups_names": [f"no-{n}" for n in _WIDE]}, lambda r: r.results),
    "CreateTopics": (4, lambda: {"topics": [{"name": f"?{n}", "assignments": []} for n in _WIDE]}, lambda r: r.topics),
    "DescribeConfigs": (
        3,
        lambda: {"resources": [{"resource_type": 2, "resource_name": f"no-{n}"} for n in _WIDE]},
        lambda r: r.results,
    ),
    "AlterConfigs": (
        1,
        lambda: {"resources": [{"resource_type": 4, "resource_name": f"{n}"} for n in _WIDE]},
        lambda r: r.responses,
    ),
}


@pytest.mark.parametrize("api", _KAFKA)
def test_a_kafka_request_of_60000_items(broker, api):
    version, fields, answers = _KAFKA[api]
    assert len(answers(broker.kafka.call(api, version, **fields()))) == len(_WIDE)
