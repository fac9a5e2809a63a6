"""Three brokers, of which one at a time is killed, frozen or out of the client's reach."""

import contextlib
import itertools
import json
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from skidway.broker.testing import Cluster
from skidway.broker.testing._ports import reserve_port
from skidway.client import Admin, Consumer, Producer
from skidway.client._connection import link
from tests.integration.client.support import commits, program, read_all, take, write
from tests.waiting import wait_for, wait_until_in_sync


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("failover"), brokers=3) as cluster:
        yield cluster


@pytest.fixture
def admin(cluster):
    cluster.start()
    with Admin(cluster.address) as admin:
        yield admin


@contextlib.contextmanager
def load(address, topic, **options):
    """Writes numbered records until the block ends. Yields their deliveries, by number."""
    deliveries, stop = [], threading.Event()

    def send():
        with Producer(address, timeout=60, **options) as producer:
            while not stop.wait(0.02):
                for n in range(len(deliveries), len(deliveries) + 30):
                    deliveries.append(producer.send(topic, b"%d" % n, key=b"%d" % (n % 50)))

    with ThreadPoolExecutor() as pool:
        sending = pool.submit(send)
        try:
            yield deliveries
        finally:
            stop.set()
        sending.result()


def await_progress(deliveries):
    mark = len(deliveries) + 100
    wait_for(lambda: len(deliveries) > mark and all(d.done() for d in deliveries[:mark]), "writes to be acknowledged")


@pytest.mark.parametrize(("fault", "cure"), [("kill", "start"), ("pause", "resume")])
def test_losing_a_leader_with_batches_in_flight_leaves_one_copy_of_each_in_order(cluster, admin, name, fault, cure):
    admin.create_topic(name, partitions=3)
    leader = cluster.nodes[admin.describe_topic(name).partitions[0].leader]
    # Both clients know only the broker that is about to fail.
    with Consumer(leader.address, [name]) as consumer:
        with load(leader.address, name, batch_bytes=100) as deliveries:
            records = take(consumer, 100)
            leader.pause()  # The followers may have batches whose replies never come.
            getattr(leader, fault)()
            await_progress(deliveries)
        records += take(consumer, len(deliveries) - 100)
    getattr(leader, cure)()

    assert {int(r.value): (r.partition, r.offset) for r in records} == dict(enumerate(d.result() for d in deliveries))
    assert sorted(read_all(cluster.address, name)) == sorted(records)
    for partition in range(3):
        numbers = [int(record.value) for record in records if record.partition == partition]
        assert numbers == sorted(numbers)
    wait_until_in_sync(admin, name)


@pytest.mark.parametrize("advertised", ["nobody", "the same broker", "another cluster"])
def test_one_reachable_address_serves_every_partition(cluster, admin, address, name, monkeypatch, advertised):
    admin.create_topic(name, partitions=3)
    entrance, open_channel = cluster.nodes[1].address, link.open_channel
    with reserve_port() as reserved:
        nowhere = f"127.0.0.1:{reserved.getsockname()[1]}"
        others = {"nobody": nowhere, "the same broker": entrance, "another cluster": address}[advertised]
        monkeypatch.setattr(link, "open_channel", lambda to, tls: open_channel(to if to == entrance else others, tls))
        receipts = write(entrance, name, 300)
        assert sorted(r[1:3] for r in read_all(entrance, name, group=name)) == sorted(receipts)
    assert commits(admin, name) == [100, 100, 100]


MEMBER = """
    import json, select

    def note(*event):
        print(json.dumps([time.monotonic(), *event]))

    def callback(kind):
        return lambda partitions: [note(kind, partition) for _, partition in partitions]

    options = dict(session_timeout=6, on_assign=callback("assign"), on_revoke=callback("revoke"))
    with Consumer(argv[0], argv[1], group=argv[1], **options) as consumer:
        while not select.select([sys.stdin], [], [], 0)[0]:
            if records := consumer.poll(0.1):
                note("records", [(record.partition, record.offset) for record in records])
"""


@pytest.mark.timeout(400)
def test_a_group_grows_and_shrinks_under_load_while_a_member_and_its_coordinator_die(cluster, admin, name, tmp_path):
    admin.create_topic(name, partitions=6)
    logs = [tmp_path / f"member-{n}" for n in range(6)]
    members = []

    def balanced(count):
        group = admin.describe_group(name)
        owners = {partition.member_id for partition in group.partitions}
        return group.state == "stable" and len(group.members) == len(owners) == count and None not in owners and group

    def leave():
        member = members.pop()
        assert member.communicate("\n", timeout=60)[1] == ""
        assert member.returncode == 0
        wait_for(lambda: not members or balanced(len(members)), "the others to take over")

    with contextlib.ExitStack() as stack:
        with load(cluster.address, name) as deliveries:
            for joining in (logs[:1], logs[1:3], logs[3:]):
                for log in joining:
                    output = stack.enter_context(log.open("w"))
                    members.append(stack.enter_context(program(MEMBER, cluster.address, name, stdout=output)))
                group = wait_for(lambda: balanced(len(members)), "the new members to get partitions")
                await_progress(deliveries)

            cluster.nodes[group.coordinator].kill()
            assert all(
                now >= (p.committed_offset or 0) for now, p in zip(commits(admin, name), group.partitions, strict=True)
            )
            await_progress(deliveries)

            wait_for(lambda: '"records"' in logs[5].read_text(), "the last member to work")
            victim = members.pop()
            victim.kill()
            victim.wait()
            last_commits = commits(admin, name)
            wait_for(lambda: balanced(5), "the killed member to be removed")
            while len(members) > 1:
                leave()
        wait_for(lambda: sum(commits(admin, name)) == len(deliveries), "everything to be committed")
        leave()

    histories = [[json.loads(line) for line in log.read_text().split("\n")[:-1]] for log in logs]
    histories[5].append([histories[5][-1][0] + 1e-6, "killed", None])
    owners, readers = {}, defaultdict(list)
    events = itertools.chain(*([(*event, member) for event in history] for member, history in enumerate(histories)))
    for _, kind, subject, member in sorted(events, key=lambda event: event[0]):
        if kind == "assign":
            assert owners.setdefault(subject, member) == member, f"partition {subject} has two owners"
        elif kind == "revoke":
            assert owners.pop(subject) == member
        elif kind == "killed":
            owners = {partition: owner for partition, owner in owners.items() if owner != member}
        else:
            for partition, offset in subject:
                assert owners[partition] == member
                readers[partition, offset].append(member)
    assert readers.keys() == {delivery.result() for delivery in deliveries}
    for (partition, offset), who in readers.items():
        assert len(who) == 1 or (len(who) == 2 and who[0] == 5 and offset >= last_commits[partition])
