"""The asyncio twins, the errors, and the mistakes that are caught before any connection is made."""

import inspect
import pickle

import pytest

import skidway.client
from skidway.client import Admin, Consumer, InvalidArgumentError, Producer, SkidwayError

ADDRESS = "127.0.0.1:7400"


@pytest.mark.parametrize("name", ["Admin", "Producer", "Consumer", "Queue", "Worker"])
def test_each_asyncio_client_has_the_methods_and_arguments_of_its_blocking_twin(name):
    blocking, twin = getattr(skidway.client, name), getattr(skidway.client, f"Async{name}")
    for method, function in inspect.getmembers(blocking, inspect.isfunction):
        if method == "__init__" or not method.startswith("_"):
            assert inspect.signature(function).parameters == inspect.signature(getattr(twin, method)).parameters


@pytest.mark.parametrize("name", [name for name in skidway.client.__all__ if name.endswith("Error")])
def test_errors_share_a_base_and_cross_process_boundaries(name):
    error = pickle.loads(pickle.dumps(getattr(skidway.client, name)("why", code="X", outcome_unknown=True)))
    assert isinstance(error, SkidwayError)
    assert (str(error), error.code, error.outcome_unknown) == ("why", "X", True)


@pytest.mark.parametrize("bootstrap", ["", ",", "host", "host:0", "h:99999", "http://h:1", "a:1 b:2", "::1:7400", 7400])
def test_a_malformed_address_is_refused_with_the_right_form(bootstrap):
    with pytest.raises(InvalidArgumentError, match="HOST:PORT"):
        Admin(bootstrap)


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (lambda: Producer(ADDRESS, acks=2), "acks"),
        (lambda: Producer(ADDRESS, compression="zip"), "zstd"),
        (lambda: Producer(ADDRESS, linger=-1), "linger"),
        (lambda: Producer(ADDRESS, partitioner="random"), "round_robin"),
        (lambda: Producer(ADDRESS).send("t", {"a": 1}), "not dict"),
        (lambda: Producer(ADDRESS).send("t", 5), "not int"),
        (lambda: Producer(ADDRESS).send("t", "\udc80"), "UTF-8"),
        (lambda: Producer(ADDRESS).send(None, b""), "topic"),
        (lambda: Producer(ADDRESS).send("t", b"", headers=("h", b"v")), "pairs"),
        (lambda: Producer(ADDRESS).send("t", b"", partition=-1), "partition"),
        (lambda: Producer(ADDRESS).send("t", b"", timestamp_ms=1.5), "timestamp_ms"),
        (lambda: Producer(ADDRESS).send_many("t", "abc"), "not str"),
        (lambda: Producer(ADDRESS).send_many("t", [b"a"], keys=[]), "0 keys for 1 values"),
        (lambda: Consumer(ADDRESS, []), "topics"),
        (lambda: Consumer(ADDRESS, "t", start="first"), "earliest"),
        (lambda: Consumer(ADDRESS, "t", session_timeout=10_000), "seconds"),
        (lambda: Consumer(ADDRESS, "t", instance_id="one"), "group"),
        (lambda: Consumer(ADDRESS, "t").commit(), "no group"),
        (lambda: Consumer(ADDRESS, "t", group="g").commit([1]), "a record, or a mapping"),
        (lambda: Consumer(ADDRESS, "t", commit_after=Producer(ADDRESS)), "group"),
        (lambda: Consumer(ADDRESS, "t", group="g", commit_after=True), "must be a Producer"),
        (lambda: Consumer(ADDRESS, "t").poll(max_records=0), "max_records"),
        (lambda: Consumer(ADDRESS, "t").pause(("t", 0)), "pair"),
        (lambda: Consumer(ADDRESS, "t").seek("u", 0, 0), "not 'u'"),
        (lambda: Admin(ADDRESS).create_topic("t", partitions="6"), "partitions"),
        (lambda: Admin(ADDRESS).seek_group("g", "t", 0, partitions=[]), "empty"),
    ],
)
def test_a_bad_argument_is_named(mistake, named):
    with pytest.raises(InvalidArgumentError, match=named):
        mistake()
