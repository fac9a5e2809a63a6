"""The side-by-side measurements. Every one reads back what it wrote."""

import time
from contextlib import closing
from functools import partial

from tests.bench import ceiling
from tests.bench.session import Job, run_job, usage

_BATCHING = [
    {"linger": 0.005, "batch_bytes": 262_144},
    {"linger": 0.02, "batch_bytes": 1_000_000},
    {"linger": 0.1, "batch_bytes": 1_000_000},
]
_ONE_BY_ONE = {"skidway": _BATCHING, "confluent": _BATCHING, "nats": [{"in_flight": 4000}, {"in_flight": 500}]}
_IN_BULK = {client: [settings | {"bulk": True} for settings in _BATCHING] for client in ("skidway", "confluent")}
_LINGERS = [{"linger": seconds} for seconds in (0, 0.005, 0.01, 0.02)]
_PROMPTLY = {"skidway": _LINGERS, "confluent": _LINGERS, "nats": [{}]}
_RATE = 1000
TRANSPORTS = ("skidway", "grpc")  # With the direct port, and over gRPC alone.


def _where(system, topic, client=None):
    client = client or system.client
    return {"client": client, "address": system.address(client), "topic": topic, "python": system.python}


def throughput(session, work, brokers, name, size, candidates, client=None, timed_read=False, **topic_options):
    system, scale = session.system(name, brokers), session.scale

    def trial(settings):
        with system.topic(**topic_options) as topic:
            where = _where(system, topic, client)
            return run_job("write", **where, size=size, settings=settings, seconds=scale.trial_seconds)["per_s"]

    # To save trials, one broker keeps the settings that three found best, and gRPC alone those of the direct port.
    tuned = "skidway" if name == "grpc" else name
    settings = session.best(f"{work}/3/{tuned}", candidates[client or system.client], trial)
    session.results["settings"][f"{work}/{brokers}/{name}"] = settings
    run = {}
    with system.topic(**topic_options) as topic:
        where = _where(system, topic, client)
        session.settle()
        with usage(system, run):
            run |= run_job("write", **where, size=size, settings=settings, seconds=scale.seconds)
        run["records"] = run["tally"][0]
        readers = {"read_": where}
        if name in TRANSPORTS and client is None:
            in_batches = where | {"client": "batches"}
            readers = readers | {"batch_": in_batches} if timed_read else {"read_": in_batches}
        for prefix, reader in readers.items():
            if not timed_read:
                run_job("read", **reader, expected=run["tally"], with_keys=True)
                continue
            session.settle()
            with usage(system, run, prefix):
                read = run_job("read", **reader, expected=run["tally"], with_keys=False)
            run |= {prefix + metric: value for metric, value in read.items()}
    return run


def _side_by_side(session, work, brokers, others, *arguments, **options):
    names = (*(TRANSPORTS if brokers == 3 else ["skidway"]), *others)
    return {
        f"{work}/{brokers}/{name}": partial(throughput, session, work, brokers, name, *arguments, **options)
        for name in names
    }


def send(session, brokers=3):
    others = ("baseline", "kafka", "nats")
    session.alternate(_side_by_side(session, "send", brokers, others, 100, _ONE_BY_ONE, timed_read=True))


def bulk(session, brokers=3):
    measurements = _side_by_side(session, "bulk", brokers, ("baseline", "kafka"), 100, _IN_BULK)
    if brokers == 3:
        measurements["flushed/3/skidway"] = partial(like_bulk, session, "flushed", config={"flush.messages": "1"})
    session.alternate(measurements)


def large(session, brokers=3):
    measurements = _side_by_side(session, "large", brokers, ("baseline", "kafka"), 10_240, _ONE_BY_ONE)
    for work, load in (("ceiling", "grpc"), ("socket-ceiling", "sockets"))[: 2 if brokers == 3 else 1]:
        measurements[f"{work}/{brokers}/skidway"] = partial(
            _most, session, brokers, load, seconds=session.scale.seconds
        )
    session.alternate(measurements)


def _most(session, brokers, load, **arguments):
    session.settle()
    return ceiling.measure(session.directory, brokers, load, **arguments)


def same_client(session):
    options = {"client": "confluent", "timed_read": True}
    session.alternate(_side_by_side(session, "confluent", 3, ["kafka"], 1024, _ONE_BY_ONE, **options))


def like_bulk(session, work, name="skidway", **topic_options):
    """Skidway's bulk writes to another kind of topic, with the same settings."""
    settings = session.results["settings"].get(f"bulk/3/{name}", _IN_BULK["skidway"][0])
    return throughput(session, work, 3, name, 100, {"skidway": [settings]}, **topic_options)


def latency(session):
    def once(system, settings, seconds):
        skip = _RATE // 2
        count, run = skip + round(seconds * _RATE), {}
        with system.topic() as topic:
            where = _where(system, topic)
            session.settle()
            with (
                Job("listen", **where, count=count, skip=skip) as listener,
                Job("pace", **where, settings=settings, rate=_RATE, count=count) as pacer,
            ):
                listener.await_ready()
                with usage(system, run):
                    sent, heard = pacer.result(), listener.result()
        if sent["tally"] != heard["tally"]:
            raise RuntimeError("what was read is not what was written")
        return run | sent | heard

    def measure(name):
        system, scale = session.system(name, 3), session.scale
        settings = session.best(
            f"latency/3/{name}",
            _PROMPTLY[system.client],
            lambda settings: -once(system, settings, 1.5 * scale.trial_seconds)["p99_ms"],
        )
        return once(system, settings, scale.latency_seconds)

    session.alternate({f"latency/3/{name}": partial(measure, name) for name in (*TRANSPORTS, "kafka", "nats")})


def lone(session):
    count = session.scale.lone_writes

    def measure(name):
        system = session.system(name, 3)
        with system.topic(1) as topic:
            session.settle()
            run = run_job("lone", address=system.address(), topic=topic, count=count)
            run_job("read", **_where(system, topic), expected=run["tally"], with_keys=False)
        return run

    measurements = {f"lone/3/{name}": partial(measure, name) for name in TRANSPORTS}
    session.alternate(measurements | {"lone-ceiling/3/skidway": partial(_most, session, 3, "grpc-lone", count=count)})


def stall(session, name, controller, partitions=6):
    system = session.system(name, 3)
    system.start()  # The last victim.
    with system.topic(partitions) as topic:
        where, leaders, boss = _where(system, topic), system.leaders(topic), system.controller()
        victim = next(node for node in leaders if (node == boss) == controller)
        # With many partitions, a spread of six stands for them all; a failover moves them in one step.
        led = [index for index, node in enumerate(leaders) if node == victim]
        watched = list(range(6)) if partitions == 6 else [*led[:2], *led[-2:], 0, 1, 2]
        session.settle()
        run = run_job("stall", **where, partitions=sorted(set(watched)), victim_pid=system.nodes[victim].pid)
        system.nodes[victim].launch()
        run_job("read", **where, expected=run["tally"], with_keys=True)
        system.start()
    return run


def failover(session):
    session.close(lambda system: system.name in ("nats", "baseline"))
    session.alternate(
        {
            f"{work}/3/{name}": partial(stall, session, name, controller)
            for work, controller in (("kill-leader", False), ("kill-controller", True))
            for name in ("skidway", "kafka")
        }
    )


def first_record(system, topic):
    """Returns once one record has been acknowledged, from a client that is already imported."""
    from tests.bench.drivers import WRITERS

    writer = WRITERS[system.client](system.address(), topic, linger=0)
    writer.write([b"key"], [b"value"])
    writer.flush()
    acknowledged = time.monotonic()
    writer.close()
    return acknowledged


def launch(session):
    def measure(name):
        import confluent_kafka.admin  # noqa: F401  # Not on the clock.

        from tests.bench.jobs import tally

        session.close()
        with closing(session.prepare(name, 1, **({"kafka_port": False} if name == "skidway" else {}))) as system:
            began = time.monotonic()
            system.start()
            system.create_topic("first", 1, {})
            run = {"launch_s": first_record(system, "first") - began, "broker_cpu_s": system.cpu_seconds()}
            run_job("read", **_where(system, "first"), expected=tally([b"key"], [b"value"]), with_keys=True)
        return run

    session.alternate({f"launch/1/{name}": partial(measure, name) for name in ("skidway", "kafka")})
