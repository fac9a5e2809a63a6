"""Durations, sizes and times as people type them. Text with two readings is refused, never guessed."""

from __future__ import annotations

import re
import unicodedata
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from fractions import Fraction

from skidway.client.cli.errors import UsageError

_SECONDS = {
    name: Fraction(seconds)
    for names, seconds in (
        ("ms msec msecs millis millisecond milliseconds", "1/1000"),
        ("s sec secs second seconds", "1"),
        ("m min mins minute minutes", "60"),
        ("h hr hrs hour hours", "3600"),
        ("d day days", "86400"),
        ("w wk wks week weeks", "604800"),
        ("y yr yrs year years", "31536000"),
    )
    for name in names.split()
}
_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_NUMBER = r"(?:[0-9]+(?:[.,_ ][0-9]+)*|\.[0-9]+)"
_TERM = re.compile(rf"({_NUMBER}) ?([a-zA-Z]+)(?:,? and |, ?| )?")
_ISO_DURATION = re.compile(r"P((?:[0-9.]+[WD])*)(?:T((?:[0-9.]+[HMS])+))?", re.IGNORECASE)
_CLOCK = re.compile(
    r"(?:^|,? (?:at )?|(?<=[0-9])t)([0-9]{1,2})(?::([0-9]{2})(?::([0-9]{2})(?:[.,]([0-9]+))?)?|(?= ?[ap]m))"
    r" ?([ap]m)? ?(z|utc|gmt|[+-][0-9]{2}(?::?[0-9]{2})?)?$"
)
_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MAX_TEXT = 100


def parse_duration(text: str) -> float:
    """Seconds in `7d`, `1h30m`, `2 hours`, `500ms` or `PT5M`. A bare number is seconds."""
    return float(_duration(text, bare_unit=Fraction(1)))


def parse_milliseconds(text: str) -> int:
    """A duration for a `*.ms` setting, where a bare number is milliseconds."""
    milliseconds = _duration(text, bare_unit=Fraction(1, 1000)) * 1000
    if milliseconds.denominator != 1:
        raise UsageError(f"{text!r} is not a whole number of milliseconds: round it")
    return int(milliseconds)


def parse_size(text: str) -> int:
    """Bytes in `1GiB`, `500 MB` or `64k`. kB, MB, ... are powers of 1000; KiB, Ki and K, ... are powers of 1024."""
    match = re.fullmatch(rf"({_NUMBER}) ?([a-z]*)", _tidy(text).lower())
    if not match or match[2] not in _BYTES:
        raise UsageError(f"{text[:_MAX_TEXT]!r} is not a size: write it like 1048576, 64KiB, 500MB or 1.5GiB")
    size = _number(match[1]) * _BYTES[match[2]]
    if _BYTES[match[2]] == 1 and size.denominator != 1:
        raise UsageError(f"{text!r} is not a whole number of bytes: add a unit, as in 1.5GiB")
    return round(size)


def parse_time(text: str, now: datetime, local: tzinfo | None = None) -> datetime:
    """The moment in `2h ago`, `yesterday 14:00`, an ISO date or Unix time. No zone means `local`, or the machine's."""
    tidy = _tidy(text)
    try:
        moment = (
            _relative(tidy, now.astimezone(UTC)) or _unix(tidy) or _calendar(tidy, now.astimezone(local).date(), local)
        )
        return moment.astimezone(UTC)
    except (ValueError, OverflowError, OSError):
        raise UsageError(
            f"{text[:_MAX_TEXT]!r} is not a time: write it like '2h ago', 2025-01-31, '2025-01-31 14:00' "
            "or 2025-01-31T14:00:00Z"
        ) from None


def format_duration(seconds: float) -> str:
    """A short, rounded form for people, such as `2h 5m`."""
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms" if seconds > 0 else "0s"
    if seconds < 59.95:
        return f"{round(seconds, 1):g}s"
    rest = round(seconds)
    parts: list[tuple[int, str]] = []
    for unit in "dhms":
        count, rest = divmod(rest, int(_SECONDS[unit]))
        if count or parts:
            parts.append((count, unit))
    return " ".join(f"{count}{unit}" for count, unit in parts[:2] if count)


def format_size(size: float) -> str:
    """A short, rounded form for people, such as `1.5GiB`."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024:
            return f"{round(size, 1):g}{unit}"
        size /= 1024
    return f"{round(size, 1):g}PiB"


def _tidy(text: str) -> str:
    """One kind of space and digit. Text too long to be meant becomes text that nothing matches."""
    return " ".join(unicodedata.normalize("NFKC", text).split()) if len(text) <= _MAX_TEXT else "?"


def _number(text: str) -> Fraction:
    if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", text):
        raise UsageError(f"{text} could be {text.replace(',', '')} or {text.replace(',', '.')}: write one of those")
    if re.fullmatch(r"[0-9]*[.,]?[0-9]+", text):
        return Fraction(text.replace(",", "."))
    if re.fullmatch(r"[0-9]{1,3}(?:[,_ ][0-9]{3})+(?:\.[0-9]+)?", text):
        return Fraction(re.sub("[,_ ]", "", text))
    raise UsageError(f"{text!r} is not a number: write it like 1500 or 1.5")


def _duration(text: str, bare_unit: Fraction) -> Fraction:
    tidy = _tidy(text)
    if re.fullmatch(_NUMBER, tidy):
        return _number(tidy) * bare_unit
    if iso := _ISO_DURATION.fullmatch(tidy):
        tidy = (iso[1] + (iso[2] or "")).lower()
    tidy = re.sub(r"^an? ", "1 ", tidy, flags=re.IGNORECASE)
    total, position = Fraction(0), 0
    while term := _TERM.match(tidy, position):
        unit = term[2].lower()
        if unit in ("mo", "month", "months") or (term[2] == "M" and term[0] == tidy):
            raise UsageError(f"{text!r} has no one length: write days (30d) or minutes (30min)")
        if unit not in _SECONDS:
            break
        total += _number(term[1]) * _SECONDS[unit]
        position = term.end()
    if not tidy or position < len(tidy):
        raise UsageError(f"{text[:_MAX_TEXT]!r} is not a duration: write it like 500ms, 30s, 5m, 1h30m or 7d")
    return total


def _relative(text: str, now: datetime) -> datetime | None:
    if text.lower() == "now":
        return now
    if marked := re.fullmatch(r"(.*[a-z]) ago|(?:now ?)?- ?(.*[a-z])", text, re.IGNORECASE):
        return now - timedelta(seconds=parse_duration(marked[1] or marked[2]))
    if re.fullmatch(r"[0-9].*[a-zA-Z]", text):
        try:
            return now - timedelta(seconds=parse_duration(text))
        except UsageError:
            return None
    return None


def _unix(text: str) -> datetime | None:
    if match := re.fullmatch(r"@?([0-9]{13})", text):
        return datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=int(match[1]))
    if re.fullmatch(r"(@[0-9]+|[0-9]{10})(\.[0-9]+)?", text):
        return datetime.fromtimestamp(float(text.lstrip("@")), UTC)
    return None


def _calendar(text: str, today: date, local: tzinfo | None) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = _day_and_clock(text.lower(), today)
    moment = moment.replace(tzinfo=moment.tzinfo or local)
    if moment.tzinfo is None and moment.replace(fold=0).timestamp() != moment.replace(fold=1).timestamp():
        raise UsageError(f"the local clocks change at {text!r}: add the offset from UTC, as in {moment:%FT%R}+01:00")
    return moment


def _day_and_clock(text: str, today: date) -> datetime:
    clock = _CLOCK.search(text)
    if not clock:
        day = re.sub(r" ?(z|utc|gmt)$", "", text)
        return datetime.combine(_day(day, today), time(), UTC if day != text else None)
    hour, minute, second, fraction, half, zone = clock.groups("")
    if half and not 1 <= int(hour) <= 12:
        raise ValueError(hour)
    hours = int(hour) % 12 + (12 if half == "pm" else 0) if half else int(hour)
    offset = "Z" if zone.isalpha() else zone
    at = time.fromisoformat(f"{hours:02}:{minute or '00'}:{second or '00'}.{fraction or '0'}{offset}")
    return datetime.combine(_day(text[: clock.start()] or "today", today), at)


def _day(text: str, today: date) -> date:
    if text in ("today", "yesterday"):
        return today - timedelta(days=text == "yesterday")
    if match := re.fullmatch(r"([0-9]{4})[-/.]([0-9]{1,2})[-/.]([0-9]{1,2})", text):
        return date(*map(int, match.groups()))
    if match := re.fullmatch(r"([0-9]{1,2})([-/.])([0-9]{1,2})\2([0-9]{4})", text):
        first, second, year = int(match[1]), int(match[3]), int(match[4])
        if match[2] == "." or first > 12 or first == second:
            return date(year, second, first)
        if second > 12:
            return date(year, first, second)
        raise UsageError(f"{text!r} could be {date(year, first, second)} or {date(year, second, first)}: write one")
    number = r"(?P<day>[0-9]{1,2})(?:st|nd|rd|th)?"
    for pattern in (rf"{number}[ -](?P<month>[a-z]{{3,}})\.?", rf"(?P<month>[a-z]{{3,}})\.? {number}"):
        if match := re.fullmatch(pattern + r",?[ -](?P<year>[0-9]{4})", text):
            for month, name in enumerate(_MONTHS, 1):
                if name.startswith(match["month"]):
                    return date(int(match["year"]), month, int(match["day"]))
    raise ValueError(text)
