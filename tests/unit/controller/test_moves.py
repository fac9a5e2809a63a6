import random
from collections import Counter
from dataclasses import replace

import pytest

from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.internal.v1 import peer_pb2 as pb
from skidway.wire.errors import Code
from tests.unit.controller.office import Office
from tests.unit.controller.test_topics import spread


def catch_up(office):
    """Every leader has its new replicas copy everything."""
    for node in office.live:
        proposals = [
            pb.IsrProposal(
                topic_id=topic.id,
                partition=p.index,
                partition_epoch=p.partition_epoch,
                isr=[n for n in p.replicas if n in office.live],
                joiner_epochs=office.image.live_epochs,
            )
            for topic, p in office.image.moving()
            if p.leader == node
        ]
        office.report(node, proposals=proposals)


def copies(office):
    return sum(len(set(p.target) - set(p.origin)) for _, p in office.image.moving())


@pytest.fixture
def draining_three():
    office = Office()
    office.create()
    office.start(4)
    assert office.ask(move=pb.Move(drain=3)).code is None
    return office


def test_a_move_removes_the_old_replica_only_once_the_new_one_is_in_sync(draining_three):
    office = draining_three
    office.wait(20)
    assert (office.partition.replicas, office.partition.isr) == ((1, 2, 3, 4), (1, 2, 3))
    epoch = office.partition.leader_epoch
    catch_up(office)
    assert (office.partition.replicas, office.partition.isr, office.partition.target) == ((1, 2, 4), (1, 2, 4), ())
    assert office.partition.leader_epoch > epoch


def test_a_move_does_not_end_while_the_old_replica_is_needed_to_take_writes(draining_three):
    office = draining_three
    office.kill(2, 1)
    catch_up(office)
    assert (office.partition.replicas, office.partition.isr) == ((1, 2, 3, 4), (3, 4))
    office.start(1)
    catch_up(office)
    assert (office.partition.replicas, office.partition.isr) == ((1, 2, 4), (1, 4))


def test_cancelling_drops_the_new_replicas_and_ends_the_drain(draining_three):
    office = draining_three
    assert office.ask(move=pb.Move(cancel=True)).number == 1
    assert (office.partition.replicas, office.image.brokers[3].draining) == ((1, 2, 3), False)


def test_a_move_whose_new_replica_is_needed_is_not_cancelled():
    office = Office()
    office.create(replicas=1)
    office.ask(alter_topic=pb.AlterTopic(name="t", replicas=3))
    office.propose([1, 2])
    office.kill(1)
    assert office.ask(move=pb.Move(cancel=True)).number == 0
    assert (office.partition.leader, len(office.partition.replicas)) == (2, 3)


def with_only_node_four_eligible(office):
    office.image = office.image.map_partitions(lambda _, p: replace(p, isr=(1,), eligible=(4,)))


def test_cancelling_never_drops_the_only_other_complete_replica(draining_three):
    with_only_node_four_eligible(draining_three)
    assert draining_three.ask(move=pb.Move(cancel=True)).number == 0
    assert draining_three.partition.eligible == (4,)


def test_fewer_replicas_keeps_the_eligible_before_those_that_are_behind():
    office = Office(4)
    office.create(replicas=4)
    with_only_node_four_eligible(office)
    office.ask(alter_topic=pb.AlterTopic(name="t", replicas=3))
    assert (len(office.partition.replicas), office.partition.eligible) == (3, (4,))


def test_writes_go_on_while_one_replica_becomes_three():
    office = Office()
    office.create(replicas=1)
    office.ask(alter_topic=pb.AlterTopic(name="t", replicas=3))
    assert office.topic.min_isr(office.partition) == 1
    catch_up(office)
    assert (office.topic.min_isr(office.partition), office.partition.isr) == (2, (1, 2, 3))


def test_fewer_replicas_keeps_those_in_sync():
    office = Office()
    office.create(partitions=6)
    office.kill(2)
    office.ask(alter_topic=pb.AlterTopic(name="t", replicas=2))
    assert {tuple(sorted(p.replicas)) for p in office.topic.partitions} == {(1, 3)}


def test_a_dead_broker_is_drained_and_then_forgotten():
    office = Office()
    office.start(4)
    office.create(partitions=8)
    office.kill(4)
    assert "broker 4 is down" in office.ask(move=pb.Move(rebalance=True)).message
    office.ask(move=pb.Move(drain=4))
    office.wait(5)
    assert 4 in office.image.brokers
    catch_up(office)
    assert list(office.image.brokers) == [1, 2, 3]
    assert all(sorted(p.isr) == [1, 2, 3] for p in office.topic.partitions)
    # Its port opened before its first heartbeat, when nobody knew whose port that was.
    office.running[4] = {"incarnation": "again"}
    office.settle()
    assert office.live == [1, 2, 3, 4]


def test_a_drain_that_leaves_too_few_brokers_is_refused():
    office = Office()
    office.create()
    assert office.ask(move=pb.Move(drain=3)).code is Code.INVALID_REPLICAS
    assert office.ask(move=pb.Move(drain=9)).code is Code.INVALID_ARGUMENT
    assert not office.image.brokers[3].draining


def test_the_commits_topic_gains_replicas_as_brokers_join():
    office = Office(1)
    office.create(COMMITS_TOPIC, 12)
    for node, replicas in [(2, 2), (3, 3), (4, 3)]:
        office.start(node)
        office.wait(6)
        catch_up(office)
        assert {len(p.isr) for p in office.image.topics[COMMITS_TOPIC].partitions} == {replicas}


@pytest.mark.parametrize("seed", range(20))
def test_a_rebalance_is_even_moves_little_and_then_has_nothing_to_do(seed):
    rng = random.Random(seed)
    office, brokers = Office(), rng.randint(4, 8)
    for number in range(rng.randint(1, 12)):
        office.create(f"t{number}", rng.choice([1, 1, 2, 3, 6, 20]), replicas=rng.randint(1, 3))
    for node in range(4, brokers + 1):
        office.start(node)
    office.ask(move=pb.Move(rebalance=True))
    copied = copies(office)
    catch_up(office)
    everything = [p for _, p in office.image.partitions()]
    holds = Counter(node for p in everything for node in p.replicas)
    assert spread(holds, brokers) <= 1
    assert copied <= sum(holds[node] for node in range(4, brokers + 1)) + 1
    assert spread(Counter(p.leader for p in everything), brokers) <= 2
    for topic in office.image.topics.values():
        assert spread(Counter(node for p in topic.partitions for node in p.replicas), brokers) <= 1
        assert spread(Counter(p.leader for p in topic.partitions), brokers) <= 1
    settled = office.image.topics
    office.ask(move=pb.Move(rebalance=True))
    assert office.image.topics == settled


def test_replicas_go_to_different_racks_when_made_and_when_rebalanced():
    office = Office()
    for node in (4, 5, 6):
        office.start(node)
    office.create("before", 12)
    racks = {1: "a", 2: "a", 3: "b", 4: "b", 5: "c", 6: "c"}
    brokers = {node: replace(broker, rack=racks[node]) for node, broker in office.image.brokers.items()}
    office.image = replace(office.image, brokers=brokers)

    def separated(name):
        return all(len({racks[node] for node in p.replicas}) == 3 for p in office.image.topics[name].partitions)

    office.create("after", 12)
    assert separated("after") and not separated("before")
    office.ask(move=pb.Move(rebalance=True))
    catch_up(office)
    assert separated("after") and separated("before")
    assert spread(Counter(node for _, p in office.image.partitions() for node in p.replicas), 6) == 0
