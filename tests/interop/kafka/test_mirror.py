"""Follows the guide in docs/mirroring.md: a running application moves from a real, secured Apache Kafka to Skidway."""

import re
import shlex
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, ScramCredentialInfo, ScramMechanism
from confluent_kafka.admin import UserScramCredentialUpsertion as Upsertion

from skidway import client
from skidway.broker.testing._ports import reserve_port
from tests.integration.mirror.support import bounds, read, shell_for
from tests.interop.kafka.apache import ApacheKafka
from tests.interop.programs import ROOT
from tests.waiting import wait_for

pytestmark = pytest.mark.timeout(600)

SECRET = "sésame\u00a0ouvre-toi"  # SASLprep would change the space.
KEYS = [b"key-%d" % n for n in range(20)]


class SecuredKafka(ApacheKafka):
    """With a second listener, which wants TLS and SASL."""

    def __init__(self, directory, port):
        super().__init__(directory, settings={"log.cleaner.backoff.ms": 100, "log.retention.hours": 720})
        self.secured, self.ca_file = f"127.0.0.1:{port}", directory / "certs/ca.crt"
        with shell_for(self.secured) as skidway:
            skidway("certs", directory / "certs", "--hosts", "127.0.0.1")
        self._keystore = directory / "keystore.pem"
        self._keystore.write_text("".join((directory / "certs" / f).read_text() for f in ("node.key", "node.crt")))

    def _properties(self, node):
        usual, prefix = super()._properties(node), "org.apache.kafka.common.security"
        plain = f'{prefix}.plain.PlainLoginModule required user_mirror="plain";'
        return usual | {
            **{name: f"{usual[name]},SECURED://{self.secured}" for name in ("listeners", "advertised.listeners")},
            "listener.security.protocol.map": f"{usual['listener.security.protocol.map']},SECURED:SASL_SSL",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self._keystore,
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
            "listener.name.secured.plain.sasl.jaas.config": plain,
            "listener.name.secured.scram-sha-512.sasl.jaas.config": f"{prefix}.scram.ScramLoginModule required;",
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "offsets.topic.num.partitions": 1,
        }


@pytest.fixture(scope="module")
def kafka(tmp_path_factory):
    with reserve_port() as port, SecuredKafka(tmp_path_factory.mktemp("apache"), port.getsockname()[1]) as started:
        admin = AdminClient({"bootstrap.servers": started.kafka_address})
        user = Upsertion("mirror", ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096), SECRET.encode())
        compacted = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0.01"}
        topics = [NewTopic("shop-orders", 3), NewTopic("shop-stock", 1, config=compacted), NewTopic("other", 1)]
        for done in [*admin.alter_user_scram_credentials([user]).values(), *admin.create_topics(topics).values()]:
            done.result(60)
        yield started


def guide(kafka, directory):
    """The guide's commands, with this test's address and files."""
    (directory / "secret").write_text(SECRET + "\n", "utf-8")
    own = {
        "kafka://kafka-1:9093": f"kafka://{kafka.secured}",
        "ca.pem": kafka.ca_file,
        "secret.txt": directory / "secret",
    }
    section = Path(ROOT, "docs/mirroring.md").read_text().split("## Move from Kafka")[1].split("\n## ")[0]
    lines = re.findall(r"^ *skidway (.*)", section.replace("\\\n", " "), re.MULTILINE)
    return [[own.get(word, word) for word in shlex.split(line)] for line in lines]


@contextmanager
def in_background(work, *arguments):
    stop, failures = threading.Event(), []

    def run():
        try:
            work(stop, *arguments)
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert not failures


class Shop:
    """The application. A third of its transactions are aborted."""

    def __init__(self):
        self.committed, self.billed, self.stock, self._turn = [], [], {}, 0

    def sell(self, stop, address):
        producer = Producer({"bootstrap.servers": address, "transactional.id": "shop", "compression.type": "lz4"})
        producer.init_transactions(60)
        while not stop.wait(0.02):
            self._turn += 1
            orders = {key: b"%d %s" % (self._turn, key) for key in KEYS[self._turn % 2 :: 2]}
            producer.begin_transaction()
            for key, value in orders.items():
                producer.produce("shop-orders", value, key, headers=[("turn", b"%d" % self._turn)])
                producer.produce("shop-stock", value, key)
            producer.flush()
            if self._turn % 3:
                producer.commit_transaction(60)
                self.committed += orders.values()
                self.stock |= orders
            else:
                producer.abort_transaction(60)

    def bill(self, stop, address, pause=0.0):
        """It stores its offsets itself, so that closing commits only what has been billed."""
        settings = {"group.id": "billing", "auto.offset.reset": "earliest", "enable.auto.offset.store": False}
        consumer = Consumer({"bootstrap.servers": address, **settings})
        consumer.subscribe(["shop-orders"])
        while not stop.wait(pause):
            if (message := consumer.poll(0.1)) is not None and not message.error():
                self.billed.append(message.value())
                consumer.store_offsets(message)
        consumer.close()


def everything(address, topic, partitions):
    """As librdkafka reads it, in the form of `read`."""
    settings = {"group.id": "none", "enable.auto.commit": False, "enable.partition.eof": True}
    consumer, found, ended = Consumer({"bootstrap.servers": address, **settings}), [], set()
    consumer.assign([TopicPartition(topic, index, OFFSET_BEGINNING) for index in range(partitions)])
    while len(ended) < partitions:
        m = consumer.poll(60)
        if m.error():
            ended.add(m.partition())
        else:
            found.append((m.partition(), m.offset(), m.key(), m.value(), m.headers() or [], m.timestamp()[1]))
    consumer.close()
    return sorted(found)


def test_an_application_moves_and_no_consumer_misses_or_repeats_a_record(kafka, cluster, admin, tmp_path):
    follow, describe, finish, promote = guide(kafka, tmp_path)
    shop, old, new = Shop(), kafka.kafka_address, cluster.kafka_address

    def copied():
        return sum(end for _, end in bounds(admin, "shop-orders")) if admin.list_topics() else 0

    with shell_for(cluster.address) as skidway:
        with in_background(shop.sell, old):
            wait_for(lambda: len(shop.committed) > 100, "orders", 120)
        with in_background(shop.sell, old), in_background(shop.bill, old, 0.05):
            wait_for(
                lambda: shop.billed and list(tmp_path.parent.glob("apache*/*/shop-stock-0/*.deleted")),
                "compaction",
                120,
            )
            for is_killed in (True, False):
                mirror, before = skidway.start(*follow), copied()
                wait_for(lambda n=before: copied() > n + 100, "the mirror", 60)
                if is_killed:
                    mirror.kill()
                    mirror.wait()
            assert b"It is mirrored from kafka://" in skidway(*describe)[0]
        mirror.terminate()
        skidway.finish(mirror)
        skidway(*finish)
        skidway(*promote)

    assert 0 < len(shop.billed) < len(shop.committed)
    assert [topic.name for topic in admin.list_topics()] == ["shop-orders", "shop-stock"]
    assert admin.describe_topic("shop-orders").config["retention.ms"] == str(720 * 3_600_000)
    orders = everything(old, "shop-orders", 3)
    assert everything(new, "shop-orders", 3) == orders == read(cluster, "shop-orders", len(orders))
    assert admin.describe_topic("shop-stock").config["cleanup.policy"] == "compact"
    there, here = ({row[2]: row for row in everything(address, "shop-stock", 1)} for address in (old, new))
    assert here == there
    assert {key: row[3] for key, row in here.items()} == shop.stock

    with in_background(shop.bill, new):
        with in_background(shop.sell, new):
            wait_for(lambda: len(shop.committed) > len(orders) + 50, "orders on Skidway", 60)
        wait_for(lambda: set(shop.billed) >= set(shop.committed), "every order to be billed", 60)
    assert Counter(shop.billed) == Counter(shop.committed)

    with client.Producer(cluster.address, partitioner="crc32") as producer:
        placed = {key: producer.send("shop-orders", b"", key=key).result().partition for key in KEYS}
    assert placed == {key: partition for partition, _, key, *_ in orders}


def test_a_plain_login_works_and_a_wrong_one_is_explained(kafka, tmp_path, skidway_broker):
    (tmp_path / "plain").write_text("plain")
    mirror = ("mirror", f"kafka://{kafka.secured}", "--topic", "other", "--to-end")
    trust, login = (
        ("--source-ca-file", kafka.ca_file),
        ("--source-user", "mirror", "--source-secret-file", tmp_path / "plain"),
    )
    with shell_for(skidway_broker.address) as skidway:
        assert skidway.json(*mirror, *trust, *login)["topics"][0]["name"] == "other"
        for cause, words in {
            "wants TLS or a login": (),
            "not trusted": login,
            "Cannot log in": (*trust, *login, "--source-mechanism", "SCRAM-SHA-512"),
            "so set --source-mechanism": (*trust, *login, "--source-mechanism", "SCRAM-SHA-256"),
        }.items():
            assert cause in skidway(*mirror, *words, code=1)[1]
