"""A short chaos run of each family of faults. `make chaos` is the long one."""

import pytest

from tests.chaos import faults
from tests.chaos.namespaces import why_unavailable
from tests.chaos.run import FEATURES, Plan, run


def survive(directory, *kinds, features=()):
    # Each fault outlasts a broker's session, so that leaders change.
    plan = Plan(seed=1, kinds=kinds, faults=len(kinds), shortest_hold=3.5, longest_hold=4, rate=500, features=features)
    result = run(plan, directory)
    assert result.report["verdict"] == "passed"
    assert result.records == result.report["read_final"] >= result.report["acknowledged"] > 0
    assert [report["verdict"] for report in result.feature_reports.values()] == ["passed"] * len(features)


@pytest.mark.slow
def test_features_keep_their_promises_through_kills_and_freezes(tmp_path):
    survive(tmp_path, faults.freeze_one, faults.kill_all, features=tuple(FEATURES))


def test_no_acknowledged_record_is_lost_to_kills_freezes_and_restarts(tmp_path):
    survive(tmp_path, faults.kill_all, faults.freeze_one, faults.rolling_restart)


def test_no_acknowledged_record_is_lost_to_partitions(tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    survive(tmp_path, faults.isolate, faults.one_way_deaf, faults.drop_replies)
