"""Copying a topic from Kafka to Skidway, by `skidway mirror` and by MirrorMaker 2."""

import subprocess
import sys
import time
import uuid
from functools import partial
from pathlib import Path

from skidway.client import UnknownTopicError
from tests.bench.session import run_job
from tests.bench.systems import JVM_OPTIONS
from tests.interop.kafka import apache

_BATCHING = {"linger": 0.05, "batch_bytes": 262_144}
_WARM_SHARE = 0.25
_PATIENCE = 300


def _skidway_mirror(source, target, topic, directory):
    program = Path(sys.executable).with_name("skidway")
    return [program, "mirror", f"kafka://{source.address()}", "--topic", topic, "--bootstrap", target.address()]


def _mirrormaker(source, target, topic, directory):
    name = f"from{uuid.uuid4().hex[:8]}"  # So that it finds no state of an earlier run.
    settings = {
        "clusters": f"{name}, skidway",
        f"{name}.bootstrap.servers": source.address(),
        "skidway.bootstrap.servers": target.address("confluent"),
        f"{name}->skidway.enabled": "true",
        f"{name}->skidway.topics": topic,
        "replication.policy.class": "org.apache.kafka.connect.mirror.IdentityReplicationPolicy",
        "replication.factor": 3,
        "offset-syncs.topic.location": "target",
        "offset.storage.partitions": 1,
        "status.storage.partitions": 1,
        "emit.heartbeats.enabled": "false",
        "skidway.plugin.discovery": "service_load",
        "tasks.max": 2,
        f"{name}.consumer.max.poll.records": 10_000,
        "skidway.producer.batch.size": 262_144,
        "skidway.producer.linger.ms": 50,
    }
    file = apache.write_properties(directory / "mirrormaker.properties", settings)
    main = "org.apache.kafka.connect.mirror.MirrorMaker"
    return apache.java(main, file, "--clusters", "skidway", jvm=JVM_OPTIONS, pom=apache.CONNECT)


def _rate(admin, topic, records, process):
    """From the last look before a quarter had arrived, which leaves out the start, and lets a JVM warm up."""
    copied, started = 0, time.monotonic()
    first, began = 0, started
    while copied < records:
        if process.poll() is not None or time.monotonic() - started > _PATIENCE:
            raise RuntimeError(f"the copying ended after {copied} of {records} records")
        time.sleep(0.05)
        try:
            copied = sum(partition.high_watermark or 0 for partition in admin.describe_topic(topic).partitions)
        except UnknownTopicError:
            continue
        if copied < records * _WARM_SHARE:
            first, began = copied, time.monotonic()
    return (records - first) / (time.monotonic() - began)


def rows(session):
    def copy(command):
        source, target = session.system("kafka", 3), session.system("skidway", 3)
        with source.topic() as topic, target.admin() as admin:
            where = {"client": source.client, "address": source.address(), "topic": topic}
            records = round(session.scale.seconds * 2_000_000)
            sent = run_job("write", **where, size=100, settings=_BATCHING, records=records)["tally"]
            session.settle()
            words = command(source, target, topic, session.directory)
            with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                try:
                    per_s = _rate(admin, topic, sent[0], process)
                finally:
                    process.kill()
            run_job("read", client=target.client, address=target.address(), topic=topic, expected=sent, with_keys=True)
            for each in admin.list_topics():
                if each.name == topic or each.name.endswith(".internal"):
                    target.delete_topic(each.name)
        return {"per_s": per_s}

    session.alternate(
        {"mirror/3/skidway": partial(copy, _skidway_mirror), "mirror/3/kafka": partial(copy, _mirrormaker)}
    )
