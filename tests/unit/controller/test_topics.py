from collections import Counter
from dataclasses import replace

import pytest

from skidway.coordinator.controller.brokers import fence
from skidway.coordinator.controller.topics import MAX_PARTITIONS
from skidway.coordinator.metadata.changes import NewerMetadata, apply_change, encode_change
from skidway.coordinator.metadata.image import Partition, Topic
from skidway.coordinator.metadata.levels import LATEST_LEVEL
from skidway.coordinator.metadata.topic_settings import SETTINGS
from skidway.coordinator.raft.api import MAX_PAYLOAD_BYTES
from skidway.internal.v1 import metadata_pb2
from skidway.internal.v1 import peer_pb2 as pb
from tests.unit.controller.office import Office


def spread(counts, brokers):
    values = [counts[node] for node in range(1, brokers + 1)]
    return max(values) - min(values)


@pytest.mark.parametrize(("brokers", "replicas"), [(3, 1), (3, 2), (3, 3), (4, 3), (5, 2), (5, 3), (7, 3)])
def test_replicas_and_leaders_are_even_in_each_topic_and_overall(brokers, replicas):
    office = Office(brokers)
    for partitions in (1, 1, 2, 6, 1, 7, 50, 3, 4):
        name = f"t{len(office.image.topics)}"
        office.create(name, partitions, replicas=replicas)
        topic, everything = office.image.topics[name].partitions, [p for _, p in office.image.partitions()]
        assert all(len(set(p.replicas)) == replicas and p.leader == p.replicas[0] for p in topic)
        for scope in (topic, everything):
            assert spread(Counter(p.leader for p in scope), brokers) <= 1
        assert spread(Counter(node for p in topic for node in p.replicas), brokers) <= 1
        assert spread(Counter(node for p in everything for node in p.replicas), brokers) <= 2


def test_the_partitions_of_a_dead_broker_are_shared_among_the_others():
    office = Office()
    office.create(partitions=12)
    office.kill(1)
    assert Counter(p.leader for p in office.topic.partitions) == {2: 6, 3: 6}


def test_a_broker_that_is_down_gets_replicas_only_if_they_are_needed():
    office = Office()
    office.kill(3)
    office.create("two", 4, replicas=2)
    office.create("three", 3)
    assert all(3 not in p.replicas for p in office.image.topics["two"].partitions)
    assert all(3 in p.replicas and sorted(p.isr) == [1, 2] for p in office.image.topics["three"].partitions)


def test_a_late_repeat_of_a_request_does_nothing():
    office = Office()
    create = pb.CreateTopic(name="t", partitions=1)
    office.ask("create", create_topic=create)
    office.ask(delete_topic=pb.DeleteTopic(name="t"))
    assert office.ask("create", create_topic=create).number == 1
    assert not office.image.topics


def test_a_change_decided_on_another_version_does_nothing():
    office = Office()
    before = office.image
    office.create("a")
    stale = encode_change(before, office.image)
    office.ask(delete_topic=pb.DeleteTopic(name="a"))
    assert apply_change(office.image, stale) is office.image


def test_metadata_of_a_newer_format_is_refused():
    with pytest.raises(NewerMetadata):
        apply_change(Office().image, metadata_pb2.Change(format=LATEST_LEVEL + 1).SerializeToString())


def test_the_largest_change_fits_in_one_raft_entry():
    nodes = (1, 2, 3)
    partitions = (Partition(0, nodes, nodes, 1, 10**6, 10**6),)
    names = [f"{number:0249}" for number in range(MAX_PARTITIONS)]
    settings = dict.fromkeys(SETTINGS, "1") | {"cleanup.policy": "delete"}
    image = replace(Office().image, topics={name: Topic(name, name[-32:], settings, partitions) for name in names})
    fenced = fence(image, image.brokers[1])
    change = encode_change(image, fenced)
    assert len(change) < MAX_PAYLOAD_BYTES / 2
    assert apply_change(image, change) == fenced


def delete(office, name="t"):
    assert office.ask(delete_topic=pb.DeleteTopic(name=name)).code is None


def test_a_topic_that_is_made_again_has_no_leader_epoch_of_the_one_before():
    office = Office()
    office.create(partitions=3)
    office.kill(office.topic.partitions[2].leader)
    highest = max(p.leader_epoch for p in office.topic.partitions)
    assert highest > office.partition.leader_epoch
    delete(office)
    office.create(partitions=1)
    office.ask(alter_topic=pb.AlterTopic(name="t", partitions=3))
    assert [p.leader_epoch for p in office.topic.partitions] == [highest + 1] * 3
    office.create("other")
    assert office.image.topics["other"].partitions[0].leader_epoch == 0


def test_the_names_of_deleted_topics_are_bounded_and_their_epochs_still_never_return(monkeypatch):
    monkeypatch.setattr("skidway.coordinator.controller.topics.DELETED_NAMES_KEPT", 3)
    office, used = Office(), {}
    for name in "aaabcdabcdefaa":
        office.create(name)
        epoch = office.image.topics[name].partitions[0].leader_epoch
        assert epoch > used.get(name, -1)
        used[name] = epoch
        delete(office, name)
        assert len(office.image.first_leader_epochs) <= 3


def test_deleting_a_topic_stores_nothing_new_while_a_broker_is_of_the_first_release():
    office = Office(level=1)
    office.create()
    delete(office)
    assert (office.image.feature_level, office.image.first_leader_epochs) == (1, {})


def test_deleting_by_id_spares_a_new_topic_of_the_same_name():
    office = Office()
    office.create()
    old = office.topic.id
    assert office.ask(delete_topic=pb.DeleteTopic(name="t", topic_id=old)).code is None
    office.create()
    assert office.ask(delete_topic=pb.DeleteTopic(name="t", topic_id=old)).code.name == "UNKNOWN_TOPIC"
    assert "t" in office.image.topics
