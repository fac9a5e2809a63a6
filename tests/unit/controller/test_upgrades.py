"""The feature level rises only once no broker could be harmed, and until then the metadata holds nothing new."""

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from skidway.coordinator.controller import topics, upgrades
from skidway.coordinator.controller.controller import Controller
from skidway.coordinator.metadata import levels
from skidway.coordinator.metadata.access import Permission, User
from skidway.coordinator.metadata.changes import encode_change, encode_snapshot
from skidway.coordinator.metadata.image import Broker, Image, Outcome
from skidway.internal.v1 import metadata_pb2, users_pb2
from skidway.internal.v1 import peer_pb2 as pb
from skidway.v1 import errors_pb2
from skidway.wire.errors import Code, Fault
from tests.unit.controller.office import Office

UNREPORTED = 0


def upgrade(office, *nodes, level=2):
    for node in nodes:
        office.kill(node)
        office.start(node, clean=True, level=level)


def refusal(office):
    with pytest.raises(Fault) as caught:
        upgrades.require_level(office.image, office.sessions, 2, "a queue", office.now)
    return caught.value.message


def test_a_new_cluster_starts_at_the_highest_level_that_all_its_nodes_know():
    office = Office()
    assert office.image.feature_level == levels.LATEST_LEVEL
    for reported, level in [(UNREPORTED, 1), (2, 2)]:
        office.beat(2, office.running[2]["incarnation"], known_level=reported)
        assert office.controller.decide(Image(), office.now).feature_level == level


def test_the_level_rises_with_the_last_broker_and_a_refusal_names_those_before():
    office = Office(level=UNREPORTED)
    upgrade(office, 1)
    assert "a queue needs feature level 2" in refusal(office)
    assert [f"broker {node} " in refusal(office) for node in (1, 2, 3)] == [False, True, True]
    upgrade(office, 2)
    upgrade(office, 1, level=UNREPORTED)
    upgrade(office, 3)
    assert "broker 1 runs an earlier release" in refusal(office)
    upgrade(office, 1)
    assert office.image.feature_level == 2


def test_an_upgraded_broker_that_is_down_holds_the_level_back():
    office = Office(level=UNREPORTED)
    upgrade(office, 1, 2)
    office.kill(1)
    upgrade(office, 3)
    office.wait(10)
    assert "broker 1 is down" in refusal(office)
    office.start(1)
    assert office.image.feature_level == 2


def test_a_voter_that_never_registered_holds_the_level_back_until_it_does():
    office = Office(level=UNREPORTED)
    office.image = office.image.with_broker(Broker(4, "host4:1"))
    upgrade(office, 1, 2, 3)
    assert "broker 4 is down" in refusal(office)
    office.start(4)
    assert office.image.feature_level == 2


def test_a_broker_turned_back_as_the_level_rose_is_not_registered():
    office = Office()
    epoch = office.image.brokers[3].epoch
    upgrade(office, 3, level=UNREPORTED)
    assert (office.image.feature_level, office.live, office.image.brokers[3].epoch) == (2, [1, 2], epoch)


@pytest.mark.parametrize(("level", "known", "founded"), [(1, UNREPORTED, 1), (1, 2, 1), (2, 2, 2), (2, 1, None)])
def test_a_change_of_voters_keeps_the_level_and_waits_for_voters_that_know_it(level, known, founded):
    seed = encode_snapshot(Office(brokers=1, level=level).image)
    office = Office(level=known)
    office.beat(1, office.running[1]["incarnation"], known_level=2, seed=seed)
    first = Controller(0, dict.fromkeys((1, 2, 3), ""), office.sessions, office.controller._rng, 0).decide(Image(), 0)
    assert (first and first.feature_level) == founded


def test_a_setting_of_a_later_release_is_refused_until_the_level_has_risen(monkeypatch):
    monkeypatch.setattr(topics, "check_settings", lambda settings, _: dict(settings))
    office = Office(level=UNREPORTED)
    upgrade(office, 1, 2)
    refused = office.create(settings={"later.ms": "1"})
    assert "the topic setting later.ms needs feature level 2" in refused.message and "broker 3 " in refused.message
    assert not office.image.topics
    upgrade(office, 3)
    assert office.create(settings={"later.ms": "1"}).code is None


def test_an_error_code_of_a_later_release_keeps_only_its_message(monkeypatch):
    def refuse(*_):
        raise Fault(Code.LOG_TRUNCATED, "no such queue")

    monkeypatch.setattr(topics, "delete_topic", refuse)
    outcome = Office(level=UNREPORTED).ask(delete_topic=pb.DeleteTopic(name="t"))
    assert outcome == Outcome(Code.INVALID_ARGUMENT, "no such queue")


@pytest.mark.parametrize(
    "later",
    [
        {"outcomes": {"id": Outcome(999)}},
        {"users": {"ann": User("ann", permissions=(Permission(4, "*", 1),))}},
        {"users": {"ann": User("ann", permissions=(Permission(1, "*", 4),))}},
        {"brokers": {1: Broker(1, "host:1", state=4)}},
    ],
)
def test_nothing_that_the_first_release_cannot_read_is_encoded_at_its_level(later):
    with pytest.raises(RuntimeError, match="at feature level 1"):
        encode_change(Image(), Image(**later))
    assert metadata_pb2.Change.FromString(encode_change(Image(), Image(**later, feature_level=2))).format == 2


def test_a_field_added_to_a_stored_message_needs_the_next_level():
    pool = descriptor_pool.DescriptorPool()
    for module in (errors_pb2, users_pb2, metadata_pb2):
        file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for message in file.message_type:
            if message.name == "PartitionRecord":
                message.field.add(name="later_offset", number=999, type=descriptor_pb2.FieldDescriptorProto.TYPE_INT64)
        pool.Add(file)
    change = message_factory.GetMessageClass(pool.FindMessageTypeByName("skidway.internal.v1.Change"))(format=1)
    partition = change.topics.add(overrides={"flush.ms": "1"}).partitions.add(index=1)
    assert levels.beyond_level(change) is None
    partition.later_offset = 1
    assert levels.beyond_level(change) == "storing later offset"
