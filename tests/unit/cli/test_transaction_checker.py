import pytest

from skidway.client.cli.verify.transactions.checker import Checker


def judge(outcome, written, copied, **state):
    checker = Checker("run", 40)
    values = [*checker.issue(2), b"verify-run 0 0 changed"]
    checker.ended(outcome)
    for topic, indexes in (("input", written), ("copy", copied)):
        for index in indexes:
            checker.read(topic, values[index])
    report = checker.finish(**{"is_read": True, "is_copied": True} | state)
    return {name: count for name, count in report.violations.items() if count}


@pytest.mark.parametrize(
    ("outcome", "written", "copied", "found"),
    [
        ("committed", [0, 1], [1, 0], {}),
        ("unknown", [0, 1], [0, 1], {}),
        ("unknown", [], [], {}),
        ("aborted", [], [], {}),
        ("committed", [0], [0], {"lost": 1}),
        ("aborted", [0, 1], [0, 1], {"aborted_read": 2}),
        ("aborted", [], [1], {"aborted_read": 1}),
        ("unknown", [], [1], {"aborted_read": 1}),
        ("unknown", [1], [1], {"torn": 1}),
        ("committed", [0, 1, 1], [0, 1, 1], {"duplicated": 1}),
        ("committed", [0, 1], [0, 1, 1], {"repeated": 1}),
        ("committed", [0, 1], [0], {"skipped": 1}),
        ("committed", [0, 1], [0, 1, 2], {"corrupt": 1}),
    ],
)
def test_each_violation_is_told_apart(outcome, written, copied, found):
    assert judge(outcome, written, copied) == found


def test_nothing_is_called_missing_from_what_was_not_finished():
    assert judge("committed", [0], [], is_read=False) == judge("committed", [0, 1], [], is_copied=False) == {}
