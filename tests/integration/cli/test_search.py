"""`skidway consume` with the options that search."""

from contextlib import suppress

from skidway.client import Producer

BEGAN_MS = 1_600_000_000_000


def test_the_options_select_records_and_only_committed_ones(skidway, new_topic):
    topic = new_topic(2)
    with Producer(skidway.address) as producer:
        for n in range(20):
            fields = {"key": f"k{n % 5}", "headers": [("third", b"%d" % (n % 3))], "partition": n % 2}
            producer.send(topic, f"Order-{n}", timestamp_ms=BEGAN_MS + n * 1000, **fields)
    with Producer(skidway.address, transactional_id=topic) as producer, suppress(KeyError), producer.transaction():
        producer.send(topic, "Order-99", key="k0", partition=0).result()
        raise KeyError

    def found(*words):
        return [int(line[6:]) for line in skidway("consume", topic, *words)[0].split()]

    assert found("--key", "k0", "--to-end") == [0, 10, 5, 15]
    assert found("--last", 2, "--to-end") == [16, 18, 17, 19]
    assert found("--contains", "order-1", "--ignore-case", "--header", "third=0", "--last", 1, "--to-end") == [18, 15]
    assert found("--from", 1, "--until", f"@{BEGAN_MS + 5000}") == [2, 4, 3]
    assert "outside any group" in skidway("consume", topic, "--key", "k", "--group", "g", code=2)[1]


def test_without_an_end_it_goes_on_with_new_records(skidway, new_topic):
    topic = new_topic()
    with Producer(skidway.address) as producer:
        producer.send_many(topic, ["old match", "last match", "no"]).result()
        running = skidway.start("consume", topic, "--contains", "match", "--last", 1, "--max", 2)
        assert running.stdout.readline() == b"last match\n"
        producer.send_many(topic, ["no", "new match"]).result()
    assert skidway.finish(running)[0] == b"new match\n"


def test_the_list_of_groups_shows_their_lag_on_request(skidway, admin, new_topic):
    topic = new_topic(2)
    with Producer(skidway.address) as producer:
        producer.send_many(topic, ["v"] * 7, partition=1, timestamps_ms=[BEGAN_MS] * 7)
    admin.seek_group(topic, topic, "earliest")
    plain, measured = (
        next(group for group in skidway.json("group", "list", *words) if group["name"] == topic)
        for words in ((), ("--lag",))
    )
    assert (plain["lag"], measured["lag"]) == (None, 7) and measured["lag_seconds"] > 10**8
