from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from skidway.coordinator.groups import Partition, TopicShape
from skidway.coordinator.groups.assignor import assign

MEMBERS = list("abcdefg")


@st.composite
def situations(draw, same_topics):
    counts = draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    topics = {f"t{index}": TopicShape(f"t{index}", count) for index, count in enumerate(counts)}
    names = st.just(list(topics)) if same_topics else st.lists(st.sampled_from([*topics, "gone"]), unique=True)
    members = draw(st.dictionaries(st.sampled_from(MEMBERS), names.map(tuple), min_size=1))
    partitions = [Partition(shape.id, number) for shape in topics.values() for number in range(shape.partitions)]
    return members, topics, draw(st.dictionaries(st.sampled_from(partitions), st.sampled_from(MEMBERS)))


@given(situations(same_topics=False))
def test_every_partition_goes_to_a_reader_evenly_and_then_stays(situation):
    members, topics, current = situation
    target = assign(members, topics, current)
    read = {name for names in members.values() for name in names if name in topics}
    assert set(target) == {Partition(name, number) for name in read for number in range(topics[name].partitions)}
    loads = Counter(target.values())
    for partition, owner in target.items():
        assert partition.topic_id in members[owner]
        assert all(loads[owner] - loads[other] < 2 for other in members if partition.topic_id in members[other])
    assert assign(members, topics, target) == target


@given(situations(same_topics=True))
def test_no_more_partitions_move_than_evenness_needs(situation):
    members, topics, current = situation
    target = assign(members, topics, current)
    share, extra = divmod(len(target), len(members))
    had = sorted((list(current.values()).count(member) for member in members), reverse=True)
    can_stay = sum(min(count, share + (rank < extra)) for rank, count in enumerate(had))
    assert sum(target[partition] == owner for partition, owner in current.items()) == can_stay


def test_a_newcomer_takes_some_of_each_topic():
    topics = {"busy": TopicShape("busy", 4), "idle": TopicShape("idle", 4)}
    both = ("busy", "idle")
    target = assign({"a": both, "b": both}, topics, assign({"a": both}, topics, {}))
    assert Counter(partition.topic_id for partition, owner in target.items() if owner == "b") == {"busy": 2, "idle": 2}
