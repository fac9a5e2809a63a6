import pytest

from skidway.client import Receipt, Record
from skidway.client.cli.verify.queue.checker import Attempt, Checker
from skidway.client.cli.verify.queue.tasks import KEYS, key_of, value_of
from skidway.wire.queue_headers import FATE_HEADERS, PLACE_HEADERS

REJECTED = 107


def attempt(number, attempt=1, lease=1, early_ms=0, succeeds=True):
    return Attempt(value_of(number, 20), attempt, lease, early_ms, succeeds)


def letter(number=REJECTED, offset=REJECTED, error="rejected on purpose", size=20):
    added = ("t", 0, offset, "id", 0, "q", 1, error)
    headers = tuple(
        (name, str(value).encode()) for name, value in zip(PLACE_HEADERS + FATE_HEADERS, added, strict=True)
    )
    return Record("t.dead", 0, 0, 0, key_of(number), value_of(number, size), headers)


@pytest.mark.parametrize(
    ("written", "events", "found"),
    [
        ([0, KEYS], [attempt(KEYS, lease=3), attempt(0, 2, lease=2), attempt(0, succeeds=False)], {}),
        ([REJECTED], [letter(), letter()], {}),
        ([0], [letter(0, 0, "its lease ran out")], {}),
        ([0], [attempt(0, succeeds=False)], {"lost": 1}),
        ([], [attempt(0), attempt(KEYS, lease=2), attempt(0, 2, lease=3)], {"out_of_order": 1}),
        ([], [attempt(0), attempt(0, lease=2), attempt(1, 6)], {"miscounted": 2}),
        ([], [attempt(0, early_ms=400)], {"early": 1}),
        ([REJECTED], [letter(offset=1), letter(error="other"), letter(size=21)], {"bad_dead_letter": 3}),
        ([], [attempt(0)._replace(value=b"0 changed")], {"corrupt": 1}),
    ],
)
def test_each_violation_is_told_apart(written, events, found):
    checker = Checker("t", 20)
    checker.issue(1000)
    for number in written:
        checker.written(number, Receipt(0, number))
    for event in events:
        checker.attempted(event) if isinstance(event, Attempt) else checker.dead(event)
    assert {name: count for name, count in checker.finish(is_drained=True).violations.items() if count} == found
