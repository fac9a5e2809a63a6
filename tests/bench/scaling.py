"""Checks that Skidway's cost grows no faster than the job."""

import os
import statistics
import time
from contextlib import closing
from functools import partial

from tests.bench import rows
from tests.bench.processes import cpu_seconds, peak_mib
from tests.bench.session import Job, run_job, usage

_BULK = {"bulk": True}


def _alone(session, name="skidway"):
    session.close(lambda system: system.name not in rows.TRANSPORTS)
    return session.system(name, 3)


def _forget_pages(system, topic):
    for path in system.directory.glob(f"*/logs/{topic}/*/*.log"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _fill(system, topic, size=1024, **until):
    return run_job("write", client="skidway", address=system.address(), topic=topic, size=size, settings=_BULK, **until)


def wide_writes(session):
    def measure(name):
        _alone(session, name)
        return rows.like_bulk(session, "wide", name, partitions=session.scale.partitions)

    session.alternate({f"wide/3/{name}": partial(measure, name) for name in rows.TRANSPORTS})


def wide_upkeep(session):
    count = session.scale.partitions

    def idle():
        system = _alone(session)
        with system.topic(count) as topic:
            _fill(system, topic, 100, records=1)
            time.sleep(1.5 * session.scale.seconds)  # The logs are flushed after a second, which is not idling.
            session.settle()
            began, before = time.monotonic(), [cpu_seconds(pid) for pid in system.pids()]
            time.sleep(2 * session.scale.seconds)
            busiest = max(cpu_seconds(pid) - cpu for pid, cpu in zip(system.pids(), before, strict=True))
            return {"core_percent": 100 * busiest / (time.monotonic() - began)}

    session.alternate(
        {
            "wide-idle/3/skidway": idle,
            "wide-kill/3/skidway": partial(rows.stall, session, "skidway", True, count),
        },
    )


def many_topics(session):
    def measure(count):
        with _alone(session).admin() as admin:
            for number in range(len(admin.list_topics()), count):
                admin.create_topic(f"other-{number}", partitions=1)
            session.settle()
            took = []
            for _ in range(21):
                began = time.monotonic()
                admin.create_topic(f"new-{time.time_ns()}", partitions=1)
                took.append(time.monotonic() - began)
        return {"create_ms": statistics.median(took) * 1000}

    most = session.scale.partitions * 2
    for work, count in (("topics", most // 10), ("topics-tenfold", most)):  # Not in turns: the topics stay.
        session.alternate({f"{work}/3/skidway": partial(measure, count)})
    session.close()


def data(session):
    def measure(records):
        session.close()
        with closing(session.prepare("skidway", 1, kafka_port=False)) as system:
            system.start()
            system.create_topic("stored", 1, {})
            _fill(system, "stored", records=records)
            node, restarts = system.nodes[1], []
            for _ in range(5):
                node.stop()
                _forget_pages(system, "stored")  # Or only the smaller log might fit in memory.
                began = time.monotonic()
                system.start()
                restarts.append(rows.first_record(system, "stored") - began)
            run = {"restart_s": statistics.median(restarts)}
            run |= run_job("seek", address=system.address(), topic="stored", records=records, times=40)
            return run | {"peak_mib": peak_mib(node.pid)}

    records = session.scale.stored_records
    session.alternate(
        {"stored/1/skidway": partial(measure, records), "stored-tenfold/1/skidway": partial(measure, records * 10)},
    )


def consumers(session):
    def measure(count):
        system = _alone(session)
        with system.topic() as topic:
            session.settle()
            records = max(3, round(session.scale.seconds * 5))
            where = {"address": system.address(), "topic": topic, "broker_pids": system.pids()}
            return run_job("fan_out", **where, consumers=count, count=records)

    many = session.scale.consumers
    session.alternate({"few/3/skidway": partial(measure, many // 10), "many/3/skidway": partial(measure, many)})


def old_reader(session):
    def measure(name):
        system = _alone(session, name)
        with system.topic() as live, system.topic() as old:
            stored = _fill(system, old, records=session.scale.stored_records * 2)["tally"][0]
            session.settle()
            _forget_pages(system, old)
            steady = {"address": system.address(), "topic": live, "rate": 1000}
            steady["count"] = round(session.scale.seconds * 1000)
            run = {"alone_p99_ms": run_job("acknowledge", **steady)["p99_ms"]}
            with Job("catch_up", address=system.address(), topic=old, records=stored) as reader:
                reader.await_ready()
                run |= run_job("acknowledge", **steady)
                return run | reader.result()

    session.alternate({f"old-reader/3/{name}": partial(measure, name) for name in rows.TRANSPORTS})


def saturation(session):
    def measure():
        system = _alone(session)

        def logged(event):
            return sum(node.log.read_text().count(event) for node in system.nodes.values())

        def changes(topic):
            with system.admin() as admin:
                epochs = sum(partition.leader_epoch for partition in admin.describe_topic(topic).partitions)
            return epochs + logged("controller changed"), logged("in-sync set changed")

        with system.topic(config={"retention.bytes": str(128 << 20), "segment.bytes": str(64 << 20)}) as topic:
            run, before = {}, changes(topic)
            with usage(system, run):
                run |= _fill(system, topic, seconds=session.scale.saturation_seconds)
            after = changes(topic)
            with system.admin() as admin:  # Retention has taken most of the records, so only their number is checked.
                stored = sum(partition.high_watermark for partition in admin.describe_topic(topic).partitions)
        if stored != run["tally"][0]:
            raise RuntimeError(f"{run['tally'][0]} records were acknowledged and {stored} were stored")
        return run | {"elections": after[0] - before[0], "isr_changes": after[1] - before[1]}

    session.alternate({"saturation/3/skidway": measure}, runs=1)
