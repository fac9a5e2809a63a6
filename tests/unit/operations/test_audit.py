"""What the audit log keeps, and what it does with a flood."""

import asyncio
import contextlib
from unittest.mock import patch

import pytest
from structlog.testing import capture_logs

from skidway.broker.operations.audit import LINES_PER_SECOND, REPEATED_COMMIT_SECONDS, AuditLog
from skidway.broker.security.caller import Caller, LoginMethod, Origin
from skidway.v1.group_pb2 import CommittedOffset
from skidway.wire.errors import Code, Fault

ALICE, BOB = (Caller(name, LoginMethod.SECRET, b"id", Origin("grpc", "10.0.0.1")) for name in ("alice", "bob"))


@pytest.fixture
def logged():
    with capture_logs() as lines:
        yield lines


def refuse(refusals):
    """All within one second, after which the timers fire."""

    async def run():
        audit = AuditLog(lambda: 0.0)
        with patch.object(asyncio.get_running_loop(), "call_later") as call_later:
            for caller, reason in refusals:
                audit.refused(caller, Fault(Code.PERMISSION_DENIED, reason))
        for timer in call_later.call_args_list:
            timer.args[1]()

    asyncio.run(run())


def test_a_flood_of_refusals_is_counted_and_not_logged(logged):
    refuse((ALICE, f"topic {number}") for number in range(1000))
    assert [line["event"] for line in logged] == ["refused a caller"] * LINES_PER_SECOND + ["refused more callers"]
    assert logged[-1]["count"] == 1000 - LINES_PER_SECOND


def test_a_client_that_retries_in_a_loop_hides_nobody_else(logged):
    refuse([*[(ALICE, "the same")] * 1000, (BOB, "the same")])
    assert [line.get("user") for line in logged] == ["alice", "bob", None]


@pytest.mark.parametrize(
    ("ending", "outcomes"),
    [
        (None, ["done"]),
        (Fault(Code.TOPIC_EXISTS, ""), []),
        (Fault(Code.TIMED_OUT, ""), ["unknown"]),
        (asyncio.CancelledError(), ["unknown"]),
    ],
)
def test_a_change_is_logged_unless_it_certainly_did_not_happen(logged, ending, outcomes):
    with contextlib.suppress(Fault, asyncio.CancelledError), AuditLog(lambda: 0.0).change(ALICE, "create topic"):
        if ending:
            raise ending
    assert [line["outcome"] for line in logged] == outcomes


def test_a_line_is_short_whatever_the_caller_wrote(logged):
    long = "x" * 100_000
    with AuditLog(lambda: 0.0).change(ALICE, "alter topic", topic=long, settings={long: long}, reset=["a"] * 100_000):
        pass
    assert len(str(logged)) < 10_000


def test_a_consumer_that_commits_from_outside_is_logged_once_a_minute(logged):
    now = 0.0
    audit = AuditLog(lambda: now)
    for time, caller, group in [
        (0, ALICE, "g"),
        (1, ALICE, "g"),
        (2, BOB, "g"),
        (3, ALICE, "h"),
        (REPEATED_COMMIT_SECONDS, ALICE, "g"),
    ]:
        now = time
        with audit.outside_commit(caller, group, [CommittedOffset(topic="t", offset=round(time))]):
            pass
    assert [line["offsets"] for line in logged] == [["t:0=0"], ["t:0=2"], ["t:0=3"], ["t:0=60"]]


@pytest.mark.parametrize(("code", "outcomes"), [(Code.GROUP_NOT_EMPTY, ["done"]), (Code.TIMED_OUT, ["unknown"])])
def test_commits_that_fail_neither_hide_the_next_nor_flood_the_log(logged, code, outcomes):
    audit = AuditLog(lambda: 0.0)
    for _ in range(3):
        with contextlib.suppress(Fault), audit.outside_commit(ALICE, "g", []):
            raise Fault(code, "")
    with audit.outside_commit(ALICE, "g", []):
        pass
    assert [line["outcome"] for line in logged] == outcomes
