"""Prometheus evaluates the alert rules on made-up hours, one sample a minute."""

import re

import pytest
import yaml

from tests.interop.deploy.tools import DEPLOY, needs, output

pytestmark = needs("promtool")

RULES = DEPLOY / "monitoring" / "alerts.yaml"
LAG = 'skidway_group_lag_records{instance="a",group="g",topic="t"}'
MEMBERS = 'skidway_group_members{instance="a",group="g"}'
QUEUE = '{instance="a",queue="q"}'
BACKLOG = {
    f"skidway_queue_oldest_age_seconds{QUEUE}": "0+60x60",
    'skidway_queue_records{instance="a",queue="q",state="ready"}': "5+0x60",
}
OLDEST = 'skidway_oldest_transaction_seconds{instance="a"}'
HEALTHY = {
    **{f'up{{job="skidway",instance="{name}"}}': "1+0x60" for name in "abc"},
    **{f'skidway_ready{{instance="{name}"}}': "1+0x60" for name in "abc"},
    'skidway_unhealthy{instance="a",reason="disk_failing"}': "0+0x60",
    MEMBERS: "2+0x60",
    LAG: "0+100x60",
    **{f"skidway_queue_{name}{QUEUE}": "0+0x60" for name in ("paused", "stopped_partitions", "dead_letters_blocked")},
    **{f"skidway_queue_{name}_records{QUEUE}": "3+0x60" for name in ("dead", "removed")},
}


def from_minute_30(pattern, values):
    return {name: "1+0x29 " + values for name in HEALTHY if re.match(pattern, name)}


CRASHED = {MEMBERS: "2+0x29 0+0x30"}
HOURS = {
    "all is well": ({}, set()),
    "one broker is down": (
        from_minute_30('up.*"c"', "0+0x30") | from_minute_30('skidway_ready.*"c"', "stale"),
        {("SkidwayBrokerDown", "warning")},
    ),
    "every broker is down": (
        from_minute_30("up", "0+0x30") | from_minute_30("skidway", "stale"),
        {("SkidwayBrokerDown", "warning"), ("SkidwayClusterDown", "critical")},
    ),
    "every pod has left service discovery": (from_minute_30("", "stale"), {("SkidwayClusterDown", "critical")}),
    "no broker is live": (
        from_minute_30("skidway_ready", "0+0x30"),
        {("SkidwayBrokerDown", "warning"), ("SkidwayClusterDown", "critical")},
    ),
    "a disk fails": (from_minute_30("skidway_unhealthy", "1+0x30"), {("SkidwayBrokerUnhealthy", "warning")}),
    "a transaction uses all of its timeout": ({OLDEST: "0+0x25 60+60x14 0+0x20"}, set()),
    "a transaction hangs": ({OLDEST: "0+0x20 60+60x40"}, {("SkidwayTransactionStuck", "critical")}),
    "a group's members have crashed": (CRASHED, {("SkidwayGroupHasNoMembers", "warning")}),
    "and its coordinator has moved": (
        {
            MEMBERS: "2+0x29 0+0x5 stale",
            LAG: "0+100x35 stale",
            MEMBERS.replace('"a"', '"b"'): "_x36 0+0x24",
            LAG.replace('"a"', '"b"'): "_x36 3600+100x24",
        },
        {("SkidwayGroupHasNoMembers", "warning")},
    ),
    "a group has left a quiet topic": (CRASHED | {LAG: "7+0x60"}, set()),
    "a group's members restart": ({MEMBERS: "2+0x37 0+0x2 2+0x20"}, set()),
    "a queue has no workers": (BACKLOG, {("SkidwayQueueFallingBehind", "warning")}),
    "a queue is paused": (BACKLOG | {f"skidway_queue_paused{QUEUE}": "1+0x60"}, set()),
    "a record dies": (from_minute_30("skidway_queue_dead_r", "4+0x30"), {("SkidwayQueueHasNewDeadLetters", "warning")}),
    "dead letters are redriven": (from_minute_30("skidway_queue_dead_r", "0+0x30"), set()),
    "dead letters cannot be written": (
        {f"skidway_queue_dead_letters_blocked{QUEUE}": "0+0x29 1+0x30"},
        {("SkidwayQueueIsStuck", "critical")},
    ),
    "retention overtakes a queue": (
        from_minute_30("skidway_queue_removed", "9+0x30"),
        {("SkidwayQueueLostRecords", "critical")},
    ),
}


@pytest.mark.parametrize(("changes", "firing"), HOURS.values(), ids=HOURS)
def test_the_alerts_that_fire_at_minute_40(changes, firing, tmp_path):
    check = {
        "expr": 'group by (alertname, severity) (ALERTS{alertstate="firing"})',
        "eval_time": "40m",
        "exp_samples": [{"labels": f'{{alertname="{name}",severity="{level}"}}', "value": 1} for name, level in firing],
    }
    series = [{"series": name, "values": values} for name, values in (HEALTHY | changes).items()]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]}))
    assert "SUCCESS" in output("promtool", "test", "rules", tmp_path / "test.yaml")
