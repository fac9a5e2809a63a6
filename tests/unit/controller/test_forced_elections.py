"""Forcing many elections at once loses no more than it must."""

from skidway.internal.v1 import peer_pb2 as pb
from skidway.wire.errors import Code
from tests.unit.controller.office import Office


def test_the_longest_live_replica_is_elected_once_all_of_them_have_reported():
    office = Office()
    office.create(settings={"min.insync.replicas": "1"})
    lost, shorter, longer = office.partition.replicas
    office.kill(shorter, longer)
    office.kill(lost)
    office.start(shorter)
    office.start(longer)
    office.create("healthy", replicas=2)
    healthy = office.image.topics["healthy"]

    office.report_end(shorter, 0, 5)
    office.ask(force_elections=pb.ForceElections())
    assert office.partition.leader is None

    office.report_end(longer, 0, 9)
    office.ask(force_elections=pb.ForceElections(topic="healthy"))
    assert office.ask(force_elections=pb.ForceElections(topic="")).code is Code.UNKNOWN_TOPIC
    assert office.partition.leader is None

    office.ask(force_elections=pb.ForceElections())
    assert (office.partition.leader, office.partition.isr) == (longer, (longer,))
    assert office.image.topics["healthy"] == healthy
