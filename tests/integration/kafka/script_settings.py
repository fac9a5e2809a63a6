"""The script's requests about each topic setting: its type, default and range, and what it does to records."""

import time

from skidway.coordinator.metadata.topic_settings import SETTINGS
from skidway.wire.batch import iter_batches
from skidway.wire.compression import Codec
from skidway.wire.records import decode_records
from tests.integration.kafka.script_admin import APPEND, DELETE, SET, SUBTRACT, TOPIC, create
from tests.integration.kafka.wire import batch
from tests.waiting import wait_for

DIFFERENCES = {
    "the default min.cleanable.dirty.ratio": "0.33",
    "a setting that Kafka 4 has dropped": [0, 0, 0],
    "max.message.bytes above 32 MiB": 40,
    "a choice in other capitals": 0,
}

_HOUR_MS = 3_600_000
_DROPPED = {
    "message.format.version": "2.8-IV1",
    "message.downconversion.enable": "true",
    "message.timestamp.difference.max.ms": "9223372036854775807",
}
_OWN_DEFAULTS = ("flush.ms", "min.cleanable.dirty.ratio", "segment.bytes", "segment.ms")
_OWN_RANGES = ("max.message.bytes", "min.insync.replicas", "segment.bytes")
_NUMBERS = (-131_073, -131_072, -3, -2, -1, 0, 1, 3, 4, 9, 10, 17, 18, 22, 23, 2**31 - 9, 2**31 - 1, 2**31, 2**63 - 1)
_VALUES = (
    *map(str, (*_NUMBERS, 2**63)),
    *("", " 5 ", "+5", "0.5", "1e-2", "1.5", "1_0", "soon", "true", "FALSE", "*", "0:1, 2:3", "0:1,*", "1:"),
    *("compact", "delete, compact", "compact,", "gzip", "uncompressed", "none", "producer", "LogAppendTime"),
)


def run(wire, address):
    yield from _values(wire)
    yield from _lists(wire)
    yield from _append_time(wire)
    yield from _timestamp_bounds(wire)
    yield from _codecs(wire)


def _describe(wire, name):
    asked = [{"resource_type": TOPIC, "resource_name": name, "configuration_keys": None}]
    return {entry.name: entry for entry in wire.call("DescribeConfigs", 4, resources=asked).results[0].configs}


def _alter(wire, name, setting, operation, value):
    asked = [{"name": setting, "config_operation": operation, "value": value}]
    resources = [{"resource_type": TOPIC, "resource_name": name, "configs": asked}]
    return wire.call("IncrementalAlterConfigs", 1, resources=resources).responses[0].error_code


def _values(wire):
    def check(settings):
        return wire.create("settings-bad", settings=settings, validate_only=True).error_code

    def accepted(setting, values):
        topics = [
            {"name": f"settings-{n}", "num_partitions": 1, "replication_factor": 1}
            | {"configs": [{"name": setting, "value": value}]}
            for n, value in enumerate(values)
        ]
        codes = {t.name: t.error_code for t in wire.call("CreateTopics", 4, topics=topics, validate_only=True).topics}
        return [v for n, v in enumerate(values) if not codes[f"settings-{n}"]], sorted(set(codes.values()))

    create(wire, "settings-plain")
    entries = _describe(wire, "settings-plain")
    yield "the type of every setting", {name: (e.config_type, e.read_only) for name, e in sorted(entries.items())}
    defaults = {name: entry.value for name, entry in sorted(entries.items())}
    yield "the default of every setting", {name: v for name, v in defaults.items() if name not in _OWN_DEFAULTS}
    yield "the default min.cleanable.dirty.ratio", defaults["min.cleanable.dirty.ratio"]
    create(wire, "settings-spelled", settings=defaults)
    spelled = _describe(wire, "settings-spelled")
    yield (
        "every default spelled out",
        {name: (e.value == defaults[name], e.config_source) for name, e in spelled.items()},
    )

    for setting in sorted(SETTINGS.keys() - _DROPPED.keys() - {*_OWN_RANGES}):
        yield f"the values of {setting}", accepted(setting, _VALUES)
    yield "the values of max.message.bytes", accepted("max.message.bytes", ["-1", "0", "33554432", str(2**31)])
    yield "the values of min.insync.replicas", accepted("min.insync.replicas", ["0", "1", ""])
    yield "the values of segment.bytes", accepted("segment.bytes", ["0", "1048576", str(2**31 - 1), str(2**31)])
    yield "max.message.bytes above 32 MiB", check({"max.message.bytes": "33554433"})
    yield "a setting that Kafka 4 has dropped", [check({name: value}) for name, value in _DROPPED.items()]
    yield "a choice in other capitals", check({"message.timestamp.type": "logappendtime"})
    yield "a very long value", check({"leader.replication.throttled.replicas": "0:1," * 8191 + "0:1"})
    for least in ("5", "6"):
        lags = {"min.compaction.lag.ms": least, "max.compaction.lag.ms": "5"}
        yield f"a minimum lag of {least} with a maximum of 5", check(lags)
    create(wire, "settings-lag", settings={"max.compaction.lag.ms": "5"})
    yield "altering the minimum lag past the maximum", _alter(wire, "settings-lag", "min.compaction.lag.ms", SET, "6")


def _lists(wire):
    def changed(setting, operation, value):
        def shown():
            return _describe(wire, "settings-lists")[setting].value

        before = shown()
        assert _alter(wire, "settings-lists", setting, operation, value) == 0
        wait_for(lambda: shown() != before, "the change to show")
        return shown()

    throttled = "leader.replication.throttled.replicas"
    create(wire, "settings-lists")
    yield "appending to an empty list", changed(throttled, APPEND, "1:1,0:1")
    yield "appending what is partly there", changed(throttled, APPEND, "0:1,2:1")
    yield "subtracting from a list", changed(throttled, SUBTRACT, "1:1,7:7")
    yield "appending what does not belong", _alter(wire, "settings-lists", throttled, APPEND, "*")
    yield "resetting a list", changed(throttled, DELETE, None)
    yield "subtracting the only policy", changed("cleanup.policy", SUBTRACT, "delete")
    yield "Produce without a key or a policy", wire.produce("settings-lists", batch(b"a", b"b")).error_code
    asked = [{"name": "settings-lists", "partitions": [{"partition_index": 0, "offset": 1}]}]
    deleted = wire.call("DeleteRecords", 1, topics=asked, timeout_ms=10_000).topics[0].partitions[0]
    yield "DeleteRecords without a policy", (deleted.error_code, deleted.low_watermark)


def _producer_id(wire):
    """Kafka's first answer is that it is still loading."""

    def given():
        reply = wire.call("InitProducerId", 1, transactional_id=None)
        return not reply.error_code and reply

    return wait_for(given, "a producer id").producer_id


def _append_time(wire):
    name, began_ms = "settings-stamped", time.time_ns() // 1_000_000
    create(wire, name, settings={"message.timestamp.type": "LogAppendTime", "message.timestamp.before.max.ms": "1"})
    old = batch(b"a", b"b", timestamp=5, producer_id=_producer_id(wire), producer_epoch=0, base_sequence=0)
    first = wire.produce(name, old).log_append_time_ms
    yield "the append time is the broker's", began_ms <= first <= time.time_ns() // 1_000_000
    wait_for(lambda: time.time_ns() // 1_000_000 > first + 1, "a later time")
    second = wire.produce(name, batch(b"c", b"d", timestamp=began_ms + 9 * _HOUR_MS, codec=Codec.GZIP))
    yield "a timestamp out of bounds with LogAppendTime", (second.error_code, second.log_append_time_ms > first)
    repeat = wire.produce(name, old)
    yield "a repeat's append time", (repeat.base_offset, repeat.log_append_time_ms == first)
    stored, times = wire.fetch(name, 0).records, [first, second.log_append_time_ms]
    yield "batches with LogAppendTime", [(h.attributes, times.index(h.max_timestamp)) for _, h in iter_batches(stored)]
    yield "records with LogAppendTime", [(r.value, times.index(r.timestamp_ms)) for r in decode_records(stored)]
    found = [wire.list_offset(name, moment) for moment in (0, first, first + 1, times[1] + 1)]
    yield "ListOffsets with LogAppendTime", [(f.offset, f.timestamp in times) for f in found]


def _timestamp_bounds(wire):
    def produce(name, *timestamps):
        deltas = [timestamp - timestamps[0] for timestamp in timestamps]
        reply = wire.produce(name, batch(*[b"v"] * len(deltas), timestamp=timestamps[0], deltas=deltas))
        return reply.error_code, [error.batch_index for error in reply.record_errors], reply.log_append_time_ms

    now_ms, name = time.time_ns() // 1_000_000, "settings-bounded"
    bounds = {"message.timestamp.before.max.ms": str(2 * _HOUR_MS), "message.timestamp.after.max.ms": str(3 * _HOUR_MS)}
    create(wire, name, settings=bounds)
    yield "timestamps within the bounds", produce(name, now_ms - _HOUR_MS, now_ms + 2 * _HOUR_MS)
    yield "a timestamp before the bounds", produce(name, now_ms, now_ms - 3 * _HOUR_MS)
    yield "a timestamp after the bounds", produce(name, now_ms + 4 * _HOUR_MS, now_ms)
    yield "no timestamp, with bounds", (produce(name, -1), produce(name, now_ms, -1))
    yield "no timestamp beside an old one", produce(name, -1, 5, now_ms)


def _codecs(wire):
    value = b"compressible " * 100
    for setting in ("uncompressed", "gzip", "snappy", "lz4", "zstd"):
        name = f"settings-{setting}"
        create(wire, name, settings={"compression.type": setting, "max.message.bytes": "4000"})
        codes = [wire.produce(name, batch(value, codec.name.encode(), codec=codec)).error_code for codec in Codec]
        stored = wire.fetch(name, 0).records
        assert [r.value for r in decode_records(stored)] == [v for c in Codec for v in (value, c.name.encode())]
        yield f"each codec into a topic of {setting}", (codes, [header.codec for _, header in iter_batches(stored)])
    large = batch(value * 4, codec=Codec.GZIP)
    yield "a batch too large once uncompressed", wire.produce("settings-uncompressed", large).error_code

    create(wire, "settings-capped", settings={"max.decompressed.message.bytes": "100"})
    for codec in (Codec.NONE, Codec.ZSTD):
        batches = [batch(b"small" * 15, b"v" * size, codec=codec) for size in (93, 94)]
        yield (
            f"the limit on a record with {codec.name}",
            [wire.produce("settings-capped", b).error_code for b in batches],
        )
