import pytest

from skidway.client import Producer, TransactionAbortedError


@pytest.mark.slow
def test_an_operator_finds_what_holds_readers_up_and_aborts_it(skidway, new_topic):
    topic = new_topic()
    with (
        Producer(skidway.address, transactional_id=topic) as producer,
        pytest.raises(TransactionAbortedError),
        producer.transaction(),
    ):
        producer.send(topic, "held").result()
        skidway("produce", topic, input=b"behind it\n")
        assert skidway("consume", topic, "--to-end")[0] == b""
        assert skidway("consume", topic, "--to-end", "--isolation", "uncommitted")[0] == b"held\nbehind it\n"
        assert [each["transactional_id"] for each in skidway.json("transaction", "blocking", topic)] == [topic]
        assert f"{topic}  open" in skidway("transaction", "list", "--open")[0].decode()
        assert f"{topic}: open, begun" in skidway("transaction", "describe", topic)[0].decode()
        skidway("transaction", "abort", topic)
    assert skidway("consume", topic, "--to-end")[0] == b"behind it\n"
    assert "no open transaction" in skidway("transaction", "abort", topic, code=1)[1]


def test_verify_passes_and_cleans_up(skidway, admin):
    report = skidway.json("verify", "--transactions", "--records", 1000, "--rate", 2000, "--partitions", 2)
    assert report["verdict"] == "passed"
    assert (report["transactions_aborted"], report["records_read"], report["records_copied"]) == (1, 900, 900)
    assert not [topic for topic in admin.list_topics() if topic.name.startswith(report["topic"])]
