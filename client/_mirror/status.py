"""How far a mirror has come. The values are immutable, so any thread may read the latest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector


@dataclass(frozen=True, slots=True)
class TopicStatus:
    name: str
    partitions: int
    records: int
    size_bytes: int
    """These two count what this run has read."""
    lag: int | None
    """The source's offsets that are not yet replicated here. None until the source has been asked for them all."""


@dataclass(frozen=True, slots=True)
class Status:
    topics: list[TopicStatus] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    groups_left_out: list[str] = field(default_factory=list)
    stalled_seconds: float = 0.0

    @property
    def records(self) -> int:
        return sum(topic.records for topic in self.topics)

    @property
    def lag(self) -> int | None:
        return total(topic.lag for topic in self.topics)


def total(lags: Iterable[int | None]) -> int | None:
    known = list(lags)
    return None if None in known else sum(filter(None, known))


class StatusCollector(Collector):
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        for kind, name, attribute, text in [
            (CounterMetricFamily, "copied_records", "records", "Records that this process has read from the source."),
            (CounterMetricFamily, "copied_bytes", "size_bytes", "Their size, as stored."),
            (GaugeMetricFamily, "source_lag_records", "lag", "Offsets of the source that have yet to be copied."),
        ]:
            family = kind(f"skidway_mirror_{name}", text, labels=["topic"])
            for topic in status.topics:
                if (value := getattr(topic, attribute)) is not None:
                    family.add_metric([topic.name], value)
            yield family
        for name, value, text in [
            ("groups", len(status.groups), "Groups whose commits are copied."),
            ("groups_left_out", len(status.groups_left_out), "Groups whose commits the cluster does not take."),
            ("stalled_seconds", status.stalled_seconds, "For how long some part of the copying has been failing."),
        ]:
            yield GaugeMetricFamily(f"skidway_mirror_{name}", text, value)
