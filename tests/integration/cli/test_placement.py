"""Choosing replicas by hand, and the settings that come from Kafka."""

import pytest

from skidway.client import Admin, InvalidArgumentError
from tests.integration.cli.conftest import Shell


def test_replicas_are_assigned_and_moved(skidway_cluster):
    skidway = Shell(skidway_cluster.address)
    with Admin(skidway_cluster.address) as admin:

        def layout():
            return [partition.replicas for partition in admin.describe_topic("t").partitions]

        skidway("topic", "create", "t", "--assignment", "2,1", "--assignment", "3, 2")
        skidway("topic", "alter", "t", "--assignment", "1,3")
        assert layout() == [[2, 1], [3, 2], [1, 3]]
        (planned,) = admin.move_replicas({("t", 0): [3, 1], ("t", 1): [3, 2]}, dry_run=True)
        assert (planned.partition, planned.from_replicas, planned.to_replicas) == (0, [2, 1], [3, 1])
        with pytest.raises(InvalidArgumentError, match="names broker 9"):
            admin.move_replicas({("t", 0): [3, 1], ("t", 1): [9]})
        assert (layout(), admin.list_moves()) == ([[2, 1], [3, 2], [1, 3]], [])
        skidway("topic", "move", "t", 0, "--to", "3,1,2", "--wait")
        assert layout()[0] == [3, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"assignments": [1, 2]}, "list of node ids"),
        ({"assignments": ["1"]}, "list of node ids"),
        ({"assignments": None}, "must be a list"),
        ({"assignments": [[]]}, "has no replicas"),
        ({"assignments": [[1]], "replicas": 1}, "either replicas or assignments"),
        ({"assignments": [[1]], "partitions": 2}, "assign each"),
    ],
)
def test_a_wrong_assignment_is_refused_with_the_cause(admin, arguments, reason):
    with pytest.raises(InvalidArgumentError, match=reason):
        admin.create_topic("misplaced", **arguments)


def test_a_setting_without_effect_is_pointed_out(skidway, admin):
    said = skidway("topic", "create", "tuned", "--config", "local.retention.ms=-2", "--config", "cleanup.policy=")[1]
    assert said.endswith("Stored, but without effect on Skidway: local.retention.ms.\n")
    rows = [line.split(maxsplit=2) for line in skidway("topic", "describe", "tuned")[0].decode().splitlines()]
    assert ["local.retention.ms", "-2", "set, without effect"] in rows
    assert admin.describe_topic("tuned").config["cleanup.policy"] == ""
