import asyncio
import os

import pytest

from skidway.broker.testing._ports import reserve_port
from skidway.client import (
    Admin,
    AsyncAdmin,
    ClosedError,
    Consumer,
    GroupInUseError,
    InvalidArgumentError,
    Producer,
    SeekResult,
    TopicExistsError,
    UnavailableError,
    UnknownGroupError,
    UnknownTopicError,
)
from tests.integration.client.support import commits, run, take, write


def test_a_topic_is_created_altered_and_deleted(admin, address, name):
    assert admin.create_topic(name, partitions=2, config={"retention.ms": 86_400_000})
    assert not admin.create_topic(name, if_missing=True)
    with pytest.raises(TopicExistsError, match=name):
        admin.create_topic(name)
    write(address, name, 3, partition=1)
    admin.alter_topic(name, partitions=3, config={"flush.ms": "5"}, reset_config=["retention.ms"])

    topic = admin.describe_topic(name)
    assert (topic.overridden, topic.config["flush.ms"]) == (["flush.ms"], "5")
    assert [(p.leader, p.isr, p.high_watermark) for p in topic.partitions] == [(1, [1], 0), (1, [1], 3), (1, [1], 0)]
    assert [t.partitions for t in admin.list_topics() if t.name == name] == [3]

    admin.delete_topic(name)
    with pytest.raises(UnknownTopicError, match=name):
        admin.describe_topic(name)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"name": "a b"}, "a b"),
        ({"name": "bad", "replicas": 2}, "2"),
        ({"name": "bad", "config": {"retention": "1"}}, "retention"),
    ],
)
def test_a_bad_topic_is_refused_with_its_cause(admin, arguments, named):
    with pytest.raises(InvalidArgumentError, match=named) as caught:
        admin.create_topic(**arguments)
    assert not caught.value.outcome_unknown
    assert arguments["name"] not in [topic.name for topic in admin.list_topics()]


def test_a_group_is_described_moved_and_deleted(admin, address, name):
    admin.create_topic(name)
    write(address, name, 10)
    with Consumer(address, [name], group=name) as consumer:
        take(consumer, 4)
        consumer.commit()
        group = admin.describe_group(name)
        assert (group.coordinator, group.partitions[0].lag) == (1, 6)
        assert group.partitions[0].member_id == group.members[0].member_id
        assert admin.seek_group(name, name, "earliest", dry_run=True) == [SeekResult(0, 4, 0)]
        with pytest.raises(GroupInUseError):
            admin.seek_group(name, name, 2)
    assert commits(admin, name) == [4]
    assert admin.seek_group(name, name, 2) == [SeekResult(0, 4, 2)]
    assert [g.state for g in admin.list_groups() if g.name == name] == ["empty"]
    admin.delete_group(name)
    with pytest.raises(UnknownGroupError):
        admin.describe_group(name)


def test_an_asyncio_admin_works_across_event_loops_until_closed(address):
    admin = AsyncAdmin(address)
    assert [asyncio.run(admin.describe_cluster()).controller for _ in range(2)] == [1, 1]
    asyncio.run(admin.close())
    with pytest.raises(ClosedError):
        asyncio.run(admin.list_topics())


@pytest.mark.parametrize(
    "use",
    [
        lambda address: Admin(address, timeout=3600).list_topics(),
        lambda address: Producer(address, timeout=3600).send("t", b"v"),
        lambda address: Consumer(address, ["t"], timeout=3600).poll(0.1),
    ],
)
def test_an_address_without_a_broker_is_named_long_before_the_timeout(use):
    with reserve_port() as reserved:
        nowhere = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(UnavailableError, match=f"{nowhere}: connection refused"):
            use(nowhere)


def test_neither_a_dead_first_address_nor_a_proxy_setting_keeps_a_client_from_its_broker(address):
    with reserve_port() as reserved:
        nowhere = f"127.0.0.1:{reserved.getsockname()[1]}"
        proxies = dict.fromkeys(["grpc_proxy", "https_proxy", "http_proxy"], f"http://{nowhere}")
        environment = os.environ | proxies | {"no_proxy": "", "no_grpc_proxy": ""}
        source = "print(Admin(argv[0], timeout=20).describe_cluster().controller)"
        assert run(source, f"{nowhere}, {address}", env=environment) == ("1\n", "")
