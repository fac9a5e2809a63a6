import time
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skidway.client.cli.errors import UsageError
from skidway.client.cli.units import (
    format_duration,
    format_size,
    parse_duration,
    parse_milliseconds,
    parse_size,
    parse_time,
)

NOW = datetime(2025, 7, 10, 12, 0, tzinfo=UTC)


@pytest.fixture
def new_york():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "seconds"),
    {
        "7d": 604800,
        " 7 Days ": 604800,
        "7\u00a0D": 604800,
        "1h30m": 5400,
        "1H30M": 5400,
        "1 hour and 30 minutes": 5400,
        "1h, 30min": 5400,
        "1.5h": 5400,
        "1,5h": 5400,
        "PT1H30M": 5400,
        "P1DT1S": 86401,
        "an hour": 3600,
        "500ms": 0.5,
        ".5": 0.5,
        "30": 30,
        "0": 0,
        "2w": 1209600,
    }.items(),
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "d", "-1s", "1h30", "1x", "nan", "inf", "1M", "1 month", "P1M", "P", "1,500s"])
def test_unclear_durations_are_refused(text):
    with pytest.raises(UsageError):
        parse_duration(text)


def test_a_bare_number_in_a_millisecond_setting_is_exact_milliseconds():
    assert parse_milliseconds("9223372036854775807") == 2**63 - 1
    assert parse_milliseconds("86,400,000") == parse_milliseconds("86_400_000") == parse_milliseconds("1d")
    with pytest.raises(UsageError, match="whole number"):
        parse_milliseconds("1.5")


@pytest.mark.parametrize(
    ("text", "size"),
    {
        "1GiB": 2**30,
        "1 gib": 2**30,
        "1Gi": 2**30,
        "1G": 2**30,
        "1GB": 10**9,
        "1.5 KiB": 1536,
        "1,5kB": 1500,
        "1,048,576": 2**20,
        "1 048 576 bytes": 2**20,
        "0": 0,
    }.items(),
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GiB", "-1", "1.5", "1,024", "1XB", "1.2.3MB", "9" * 5000])
def test_unclear_sizes_are_refused(text):
    with pytest.raises(UsageError):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "utc"),
    {
        "now": "2025-07-10T12:00",
        "2h ago": "2025-07-10T10:00",
        "2 Hours Ago": "2025-07-10T10:00",
        "-2h": "2025-07-10T10:00",
        "now-2h": "2025-07-10T10:00",
        "2h": "2025-07-10T10:00",
        "today": "2025-07-10T04:00",
        "yesterday 14:30": "2025-07-09T18:30",
        "yesterday at 2pm": "2025-07-09T18:00",
        "7:05": "2025-07-10T11:05",
        "2025-01-31": "2025-01-31T05:00",
        "2025-01-31 UTC": "2025-01-31T00:00",
        "2025-01-31T14:00:00Z": "2025-01-31T14:00",
        "2025-01-31t14:00:00.25z": "2025-01-31T14:00:00.25",
        "2025-01-31 14:00 UTC": "2025-01-31T14:00",
        "2025-01-31 14:00:00 +0100": "2025-01-31T13:00",
        "2025/1/31 12:15 AM": "2025-01-31T05:15",
        "31/01/2025": "2025-01-31T05:00",
        "1/31/2025": "2025-01-31T05:00",
        "01.02.2025": "2025-02-01T05:00",
        "31 Jan 2025": "2025-01-31T05:00",
        "January 31st, 2025 9:00": "2025-01-31T14:00",
        "@1700000000": "2023-11-14T22:13:20",
        "1700000000123": "2023-11-14T22:13:20.123",
    }.items(),
)
def test_times_without_a_zone_are_local(text, utc, new_york):
    assert parse_time(text, NOW) == datetime.fromisoformat(utc + "Z")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("01/02/2025", "2025-01-02 or 2025-02-01"),
        ("2025-11-02 01:30", "clocks change"),
        ("2025-03-09 02:30", "clocks change"),
        ("2025-02-30", "not a time"),
        ("13pm", "not a time"),
        ("99999999y ago", "not a time"),
        ("", "not a time"),
    ],
)
def test_unclear_times_are_refused(text, cause, new_york):
    with pytest.raises(UsageError, match=cause):
        parse_time(text, NOW)


@given(st.text("0123456789 .,:-+/@_TZPMhdmsagokiB", max_size=24))
def test_any_text_gives_a_value_or_a_usage_error(text):
    for parse, kind in ((parse_duration, float), (parse_size, int), (lambda t: parse_time(t, NOW), datetime)):
        try:
            assert isinstance(parse(text), kind)
        except UsageError as error:
            assert ":" in str(error)


def test_short_forms():
    assert [format_duration(s) for s in (0, 0.25, 1.26, 59.99, 3725, 604800)] == [
        *("0s", "250ms", "1.3s", "1m", "1h 2m", "7d")
    ]
    assert [format_size(n) for n in (0, 1023, 1536, 2**30)] == ["0B", "1023B", "1.5KiB", "1GiB"]
