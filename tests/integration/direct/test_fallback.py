"""Clients and followers use the direct port while it works, and lose nothing but speed when it does not."""

import contextlib
import itertools
import shutil

import pytest

from skidway.broker.security.trial import make_credentials
from skidway.broker.testing import Cluster
from skidway.client import Admin, Consumer, Producer, Security
from skidway.client._connection import record_stream
from skidway.wire.direct.dialling import Failures
from tests.integration.client.support import read_all, run, take
from tests.integration.console.test_http import samples, total
from tests.integration.direct.wire import Relay
from tests.waiting import wait_for, wait_until_in_sync

SIZE = 200_000


class RelayedCluster(Cluster):
    """Each broker advertises a relay in place of its direct port."""

    def __init__(self, directory, stack, secure=False):
        self.relays, self._stack = {}, stack
        super().__init__(directory, brokers=2, secure=secure, direct=True)

    def _broker(self, settings):
        relay = self.relays[int(settings["node-id"])] = self._stack.enter_context(Relay(settings["direct-listen"]))
        return super()._broker(settings | {"direct-advertise": relay.address.replace("127.0.0.1", "localhost")})


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack, RelayedCluster(tmp_path_factory.mktemp("relayed"), stack) as running:
        yield running
    assert not [node for node in running.nodes.values() if '"exception"' in node.log()]


@pytest.fixture
def topic(cluster, request, monkeypatch):
    """Makes a topic of one partition. Returns its name and its leader's relay."""
    monkeypatch.setattr(record_stream, "_failures", Failures())
    name = "".join(filter(str.isalnum, request.node.name))

    def make(replicas=1):
        with Admin(cluster.address) as admin:
            admin.create_topic(name, partitions=1, replicas=replicas)
            return name, cluster.relays[wait_until_in_sync(admin, name)[0].leader]

    yield make
    for relay in cluster.relays.values():
        relay.drops.clear()


def value(number):
    return (b"%d" % number).ljust(SIZE)


def numbers(records):
    return [int(record.value) for record in records]


def passes(relay, direction, act):
    before = relay.passed[direction]
    act()
    return relay.passed[direction] - before >= SIZE


FAILURES = {
    "cut": Relay.cut,
    "silent": lambda relay: relay.drops.update({"up", "down"}),
    "replies lost": lambda relay: relay.drops.add("down"),
}


@pytest.mark.parametrize("fail", FAILURES)
def test_a_client_falls_back_in_the_middle_of_a_stream_and_comes_back(cluster, topic, fail):
    (name, relay), counter, read = topic(), itertools.count(), []
    with Producer(cluster.address) as producer, Consumer(cluster.address, [name]) as consumer:

        def exchange(count=1, meanwhile=lambda: None):
            sent = [producer.send(name, value(next(counter))) for _ in range(count)]
            meanwhile()
            sent += [producer.send(name, value(next(counter))) for _ in range(count)]
            read.extend(numbers(take(consumer, len(sent))))
            assert [each.result().offset for each in sent] == read[-len(sent) :]

        def both_are_direct():
            return passes(relay, "up", exchange) and passes(relay, "down", exchange)

        wait_for(both_are_direct, "the direct port to be used")
        exchange(10, lambda: FAILURES[fail](relay))
        relay.drops.clear()
        wait_for(both_are_direct, "the direct port to be used again", step=0.3)
    assert read == list(range(next(counter))) == numbers(read_all(cluster.address, name))


def test_the_metrics_count_the_streams_that_are_open(cluster, topic):
    def producing():
        return sum(total(samples(node), "direct_streams", call="ProduceStream") for node in cluster.nodes.values())

    name, _ = topic()
    with Producer(cluster.address) as producer:
        wait_for(lambda: producer.send(name, "a value").result() and producing() == 1, "the stream to be counted")
    wait_for(lambda: producing() == 0, "its end to be counted")


def test_a_port_that_never_answers_is_passed_over(cluster, topic):
    name, relay = topic()
    FAILURES["silent"](relay)
    with Producer(cluster.address) as producer:
        producer.send(name, value(7)).result()
    assert numbers(read_all(cluster.address, name)) == [7]


def test_a_port_that_leads_to_another_broker_is_not_used(cluster, topic, monkeypatch):
    name, relay = topic()
    (other,) = (each for each in cluster.relays.values() if each is not relay)
    monkeypatch.setattr(relay, "target", other.target)
    with Producer(cluster.address) as producer:
        assert not passes(relay, "up", lambda: producer.send(name, value(7)).result())
    assert numbers(read_all(cluster.address, name)) == [7]


def test_a_producer_that_cannot_repeat_a_write_keeps_to_grpc(cluster, topic):
    name, relay = topic()
    with Producer(cluster.address, acks=1) as producer:
        assert not passes(relay, "up", lambda: [producer.send(name, value(n)).result() for n in range(3)])


@pytest.mark.parametrize("dropped", [{"up", "down"}, {"up"}], ids=["silent", "requests lost"])
def test_a_follower_falls_back_and_comes_back(cluster, topic, dropped):
    def connections_given_up():
        return sum(node.log().count("gave up a direct connection") for node in cluster.nodes.values())

    (name, relay), counter = topic(replicas=2), itertools.count()
    with Producer(cluster.address) as producer, Admin(cluster.address) as admin:

        def write():
            producer.send(name, value(next(counter))).result()

        wait_for(lambda: passes(relay, "down", write), "replication over the direct port", step=0.3)
        before = connections_given_up()
        relay.drops.update(dropped)
        write()
        assert connections_given_up() > before, "it noticed the silence, and did not sit out a request's deadline"
        wait_until_in_sync(admin, name)
        relay.drops.clear()
        wait_for(lambda: passes(relay, "down", write), "replication over the direct port again", step=0.3)
    assert numbers(read_all(cluster.address, name)) == list(range(next(counter)))


def test_a_forked_child_inherits_no_direct_connection(cluster, topic):
    name, relay = topic()
    source = """
        import contextlib, socket, stat

        def connections():
            count = 0
            for number in range(3, 256):
                with contextlib.suppress(OSError):
                    if stat.S_ISSOCK(os.fstat(number).st_mode):
                        with socket.socket(fileno=os.dup(number)) as each:
                            count += each.getpeername() == ("127.0.0.1", int(argv[2]))
            return count

        with Producer(argv[0]) as producer:
            for _ in range(3):
                while not connections():
                    producer.send(argv[1], "a value").result()
                if not (child := os.fork()):
                    os._exit(connections())
                print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run(source, cluster.address, name, relay.address.rpartition(":")[2])[0].split() == ["0"] * 3


def test_a_follower_replicates_over_tls_before_and_after_every_credential_changes(tmp_path):
    new, counter = tmp_path / "new", itertools.count()
    make_credentials(new, ["127.0.0.1", "localhost"])
    with contextlib.ExitStack() as stack, RelayedCluster(tmp_path, stack, secure=True) as cluster:
        files = cluster.credentials_dir
        old = shutil.copytree(files, tmp_path / "old")
        security = Security(ca_file=files / "ca.crt", user="admin", secret_file=files / "admin.secret")
        with Admin(cluster.address, security=security) as admin, Producer(cluster.address, security=security) as writer:
            admin.create_topic("t", partitions=1, replicas=2, config={"min.insync.replicas": 2})
            relay = cluster.relays[wait_until_in_sync(admin, "t")[0].leader]

            def write():
                assert writer.send("t", value(number := next(counter))).result().offset == number

            def reloads():
                return [node.log().count('"event": "reloaded') for node in cluster.nodes.values()]

            for step in [
                {},
                {"ca.crt": [old, new], "cluster.secret": [old, new]},
                {"node.crt": [new], "node.key": [new], "cluster.secret": [new, old]},
                {"ca.crt": [new], "cluster.secret": [new]},
            ]:
                wanted, accepted = [count + 2 * bool(step) for count in reloads()], relay.accepted
                for name, sources in step.items():
                    (files / name).write_bytes(b"".join((source / name).read_bytes() for source in sources))
                wait_for(lambda wanted=wanted: min(map(int.__sub__, reloads(), wanted)) >= 0, "the brokers to reload")
                if step:
                    wait_for(lambda accepted=accepted: write() or relay.accepted > accepted, "a new dial", step=0.3)
                wait_for(lambda: passes(relay, "down", write), "replication over the direct port", step=0.3)
