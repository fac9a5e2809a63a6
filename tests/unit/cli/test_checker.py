import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skidway.client.cli.verify.checker import Checker
from skidway.client.cli.verify.runs import Runs

ALL = [0, 1, 2, 3, 4]


def judge(*, acked=ALL, live=ALL, final=ALL, refused=(), unknown=(), finished=True, shared=False):
    """Each log lists, by offset, a record's number, other bytes, or None for an offset that is not there."""
    checker = Checker("run", 1, 50, shared_topic=shared)
    _, values = checker.issue(0, 5)
    for reader, log in (("live", live), ("final", final)):
        for offset, entry in enumerate(log):
            if entry is not None:
                value = entry(values) if callable(entry) else entry if isinstance(entry, bytes) else values[entry]
                checker.read(reader, 0, offset, value)
    for offset, number in enumerate(acked):
        if number is not None:
            checker.acknowledged(0, number, [offset], 0, 0)
    for outcome, numbers in (("not_written", refused), ("unknown", unknown)):
        for number in numbers:
            checker.failed(0, number, 1, outcome, 0, 0)
    if finished:
        checker.finished(0)
    return checker.findings()


def broken(findings):
    return {kind: count for kind, count in findings.violations.items() if count}


def everywhere(log):
    return {"live": log, "final": log}


def test_a_faithful_log_passes():
    findings = judge()
    assert (findings.verdict, findings.acknowledged, findings.read_live, findings.read_final) == ("passed", 5, 5, 5)
    assert findings.examples == []


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        (everywhere([0, 1, 2]), {"lost": 2}),
        (everywhere([]), {"lost": 5}),
        (everywhere([0, None, 2, 3, 4]), {"lost": 1}),
        ({"final": [0, 1, 2, 3]}, {"lost": 1}),
        ({"acked": [0, 1, 2, 3], "unknown": [4], "final": [0, 1, 2, 3]}, {"lost": 1}),
        ({"acked": [0, 1, 2, 3], "unknown": [4], **everywhere([0, 1, 2, 4])}, {"lost": 1}),
        (everywhere([*ALL, 3, 4]), {"duplicated": 2}),
        ({"live": [*ALL, 4]}, {"duplicated": 1}),
        ({"acked": [0, 2, 1, 3, 4], **everywhere([0, 2, 1, 3, 4])}, {"reordered": 1}),
        ({"final": [0, 2, 1, 3, 4]}, {"reordered": 1, "moved": 2}),
        (everywhere([0, 1, 2, None, 3, 4]), {"moved": 2}),
        ({"acked": [], "unknown": ALL, "live": [0, 1, 2, 3, None, 4]}, {"moved": 1}),
        ({"live": [0, None, 2]}, {"skipped": 1}),
        ({"acked": [0, 1, 2, 3], "refused": [4]}, {"phantom": 1}),
        ({"final": [0, 1, 2, 3, lambda values: values[4][:-1] + b"!"]}, {"corrupt": 1, "lost": 1}),
        ({"shared": True, "final": [*ALL, lambda values: values[4][:-1]]}, {"corrupt": 1}),
        (everywhere([*ALL, b"stray"]), {"corrupt": 1}),
        (everywhere([*ALL, Checker("run", 1, 50).issue(0, 6)[1][5]]), {"corrupt": 1}),
        (everywhere([*ALL, Checker("run", 2, 50).issue(1, 1)[1][0]]), {"corrupt": 1}),
    ],
)
def test_each_violation_is_caught(history, expected):
    findings = judge(**history)
    assert broken(findings) == expected
    assert findings.verdict == "violated"
    assert {example.split(":")[0] for example in findings.examples} == expected.keys()


def test_an_example_says_where_to_look():
    assert judge(final=[0, 1, 2]).examples == [
        "lost: partition 0, records 3 to 4 (acknowledged at offset 3, read live at offset 3)"
    ]


def test_failed_sends_may_be_absent_and_unknown_ones_present():
    findings = judge(acked=[0, None, 4], refused=[1], unknown=[2, 3], **everywhere([0, 3, 4]))
    assert (findings.verdict, findings.not_written, findings.unknown, findings.unknown_found) == ("passed", 1, 2, 1)


def test_a_live_reader_that_is_behind_has_skipped_nothing():
    assert judge(live=[0, 1]).verdict == "passed"


def test_other_writers_may_share_a_topic():
    log = [b"theirs", 0, 1, Checker("other", 1, 50).issue(0, 1)[1][0], 2, 3, 4]
    assert judge(shared=True, acked=[None, 0, 1, None, 2, 3, 4], **everywhere(log)).verdict == "passed"


def test_nothing_checked_is_not_a_pass():
    assert judge(acked=[], refused=ALL, **everywhere([])).verdict == "inconclusive"


def test_an_unfinished_read_is_neither_a_loss_nor_a_pass():
    findings = judge(final=[0, 1], finished=False)
    assert (findings.verdict, findings.unfinished_partitions, broken(findings)) == ("inconclusive", [0], {})


def test_a_stall_spans_failures_but_not_idle_time_nor_other_partitions():
    checker = Checker("run", 2, 50)
    checker.acknowledged(1, 0, [0], sent_at=0, now=0.1)
    checker.acknowledged(1, 1, [1], sent_at=100, now=100.1)
    checker.failed(1, 2, 1, "unknown", sent_at=101, now=103)
    checker.acknowledged(0, 0, [0], sent_at=103, now=104)
    checker.acknowledged(1, 3, [2], sent_at=105, now=106)
    checker.acknowledged(1, 4, [3], sent_at=100, now=107)
    findings = checker.findings()
    assert (findings.longest_stall, findings.longest_stall_partition) == (5, 1)


def test_bookkeeping_does_not_grow_with_a_healthy_run():
    checker = Checker("run", 1, 50)
    for _ in range(200):
        first, values = checker.issue(0, 100)
        checker.acknowledged(0, first, range(first + 7, first + 107), 0, 0)
        for reader in ("live", "final"):
            for offset, value in enumerate(values, first + 7):
                checker.read(reader, 0, offset, value)
    checker.finished(0)
    assert (checker.findings().verdict, checker.promised_end(0)) == ("passed", 20_007)
    assert len(pickle.dumps(checker)) < 3000


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 8), st.integers(0, 1))), st.integers(0, 40))
def test_runs_agree_with_a_dictionary(additions, cut):
    runs, model = Runs(), {}
    for start, length, shift in additions:
        runs.add(start, start + length, shift)
        model = dict.fromkeys(range(start, start + length), shift) | model
    assert [runs.shift_of(n) for n in range(40)] == [model.get(n) for n in range(40)]
    assert runs.total() == len(model)
    assert len(list(runs)) == sum(model.get(n - 1) != shift for n, shift in model.items())
    assert [n for low, high in runs.gaps(5, cut) for n in range(low, high)] == [
        n for n in range(5, cut) if n not in model
    ]
