"""Three brokers of the previous release are upgraded one at a time, while clients of both versions write and read."""

import itertools
import json
import shutil
import signal
import subprocess
from contextlib import ExitStack, closing, contextmanager

import pytest

from skidway.broker.version import VERSION
from skidway.client import Admin, Security
from tests.integration.broker.serving import clean_environment
from tests.integration.formats.fixtures import contents
from tests.integration.groups.stubs import refused
from tests.integration.transactions import stubs
from tests.interop.upgrade.release import NEW, OLD, MixedCluster, install
from tests.waiting import wait_for

pytestmark = pytest.mark.timeout(600)

TOPICS = {OLD: "by-old-client", NEW: "by-new-client"}
_MOST_KILLS = 20
_numbers = itertools.count()


@pytest.fixture(scope="module", autouse=True)
def release():
    install()


class Site:
    """A cluster, and the command lines of both versions logged in to it."""

    def __init__(self, cluster, admin, directory):
        self.brokers = cluster.nodes
        self.admin = admin
        self._directory = directory
        self._environment = clean_environment(SKIDWAY_BOOTSTRAP=cluster.address, SKIDWAY_USER="admin")
        if files := cluster.credentials_dir:
            self._environment |= {"SKIDWAY_CA_FILE": files / "ca.crt", "SKIDWAY_SECRET_FILE": files / "admin.secret"}
        else:
            del self._environment["SKIDWAY_USER"]

    def run(self, version, *arguments, given=""):
        command = [version / "skidway", *arguments]
        done = subprocess.run(command, input=given, capture_output=True, text=True, timeout=60, env=self._environment)
        assert done.returncode == 0, done.stderr
        return done.stdout

    @contextmanager
    def running(self, version, *arguments):
        """Gives a function that interrupts the command and returns what it printed."""
        output = self._directory / f"{arguments[0]}-{next(_numbers)}.out"
        command = [version / "skidway", *arguments]

        def finish():
            assert process.poll() is None, f"{command} ended by itself"
            process.send_signal(signal.SIGTERM)
            process.wait(90)
            return output.read_text()

        with output.open("w") as file, subprocess.Popen(command, stdout=file, env=self._environment) as process:
            try:
                yield finish
            finally:
                process.kill()

    def ends(self):
        return [p.high_watermark for topic in TOPICS.values() for p in self.admin.describe_topic(topic).partitions]

    def settle(self):
        """Until the next broker may be stopped, and every partition has taken writes."""

        def whole():
            cluster = self.admin.describe_cluster()
            live = all(broker.state == "live" for broker in cluster.brokers)
            return live and not cluster.under_replicated_partitions and None not in (ends := self.ends()) and ends

        before = wait_for(whole, "every replica to be in sync")
        wait_for(lambda: (ends := whole()) and all(map(int.__gt__, ends, before)), "writes to every partition")

    def restart(self, node, version):
        self.brokers[node].restart_as(version)
        self.settle()

    def stored_levels(self):
        return [int((broker.data_dir / "identity").read_text().split()[1]) for broker in self.brokers.values()]


@contextmanager
def under_load(directory, *, secure):
    """Each version's `verify` writes a topic, and a group with a member of each version reads one of them."""
    with ExitStack() as stack:
        cluster = stack.enter_context(MixedCluster(directory, auto_create_topics=False, secure=secure))
        files = cluster.credentials_dir
        security = files and Security(ca_file=files / "ca.crt", user="admin", secret_file=files / "admin.secret")
        site = Site(cluster, stack.enter_context(Admin(cluster.address, security=security)), directory)
        verifiers, members = [], []
        for version, topic in TOPICS.items():
            site.admin.create_topic(topic, partitions=3)
            verify = ("verify", "--topic", topic, "--duration", "1h", "--rate", "100", "--timeout", "60s", "--json")
            verifiers.append(stack.enter_context(site.running(version, *verify)))
        for version in TOPICS:
            consume = ("consume", TOPICS[OLD], "--group", "mixed", "--format", "jsonl")
            members.append(stack.enter_context(site.running(version, *consume)))
        wait_for(lambda: len(site.admin.describe_group("mixed").members) == 2, "both members")
        site.settle()

        yield site

        for finish in verifiers:
            report = json.loads(finish())
            assert report["verdict"] == "passed", report
            assert report["sent"] == report["acknowledged"] == report["read_final"], report
        wait_for(lambda: all(p.lag == 0 for p in site.admin.describe_group("mixed").partitions), "the group to finish")
        printed = [[json.loads(line) for line in finish().splitlines()] for finish in members]
        assert all(printed)
        partitions = site.admin.describe_topic(TOPICS[OLD]).partitions
        written = {(p.partition, offset) for p in partitions for offset in range(p.high_watermark)}
        assert {(record["partition"], record["offset"]) for records in printed for record in records} == written
    for broker in cluster.nodes.values():
        assert "Traceback" not in broker.log()
        assert [line for line in broker.log().splitlines() if '"level": "error"' in line] == []


def make_topic_through_each_broker(site):
    for broker in site.brokers.values():
        topic = f"made-{next(_numbers)}"
        client = OLD if broker.version == NEW else NEW
        site.run(client, "topic", "create", topic, "--bootstrap", broker.address)
        assert len(site.admin.describe_topic(topic).partitions[0].replicas) == 3


def kill_a_leader_of_each_version(site):
    """It is the controller too, so each version makes a topic, and takes the place of a dead controller."""

    def leading_controller():
        node = site.admin.describe_cluster().controller
        leaders = [p.leader for topic in TOPICS.values() for p in site.admin.describe_topic(topic).partitions]
        return node in leaders and site.brokers[node]

    spared = {broker.version for broker in site.brokers.values()}
    for _ in range(_MOST_KILLS):
        victim = wait_for(leading_controller, "a controller that leads a partition")
        site.admin.create_topic(f"made-{next(_numbers)}")
        victim.kill()
        wait_for(lambda: None not in site.ends(), "other leaders")
        victim.start()
        site.settle()
        spared.discard(victim.version)
        if not spared:
            return
    raise AssertionError(f"no broker from {spared} became the controller")


def read_transactions_with_the_old_client(site):
    with closing(stubs.Stubs(site.brokers[1].address)) as api:
        api.create("transacted")
        producer = stubs.Producer(api, "p")
        for value in (b"aborted", b"committed", b"aborted"):
            producer.write("transacted", value)
            producer.commit() if value == b"committed" else producer.abort()
        producer.write("transacted", b"open")
        for options in ([], ["--group", "transacted"]):
            printed = site.run(
                OLD, "consume", "transacted", "--to-end", *options, "--bootstrap", site.brokers[2].address
            )
            assert printed.splitlines() == ["committed"]
        producer.abort()


def refusal_of(broker):
    broker.version = OLD
    with pytest.raises(RuntimeError, match="exited with status 1") as caught:
        broker.start()
    return str(caught.value).splitlines()[-1]


def test_a_rolling_upgrade_with_a_turn_back_and_killed_leaders_loses_nothing(tmp_path):
    with under_load(tmp_path, secure=False) as site:
        site.restart(1, NEW)
        make_topic_through_each_broker(site)
        kill_a_leader_of_each_version(site)

        site.restart(1, OLD)
        site.admin.create_topic("after-turning-back")

        site.restart(1, NEW)
        site.restart(2, NEW)
        make_topic_through_each_broker(site)
        kill_a_leader_of_each_version(site)
        assert site.stored_levels() == [1, 1, 1]
        status = json.loads(site.run(NEW, "cluster", "status", "--json", "--bootstrap", site.brokers[1].address))
        assert [broker["version"] for broker in status["brokers"]] == [VERSION, VERSION, "0.1.0"]
        assert (status["feature_level"], status["feature_level_waits_for"]) == (1, [3])
        assert "runs Skidway 0.1" in site.run(NEW, "cluster", "status", "--bootstrap", site.brokers[3].address)

        with closing(stubs.Stubs(site.brokers[1].address)) as api, refused("INVALID_ARGUMENT", "broker 3"):
            stubs.Producer(api, "too-early")

        site.restart(3, NEW)
        wait_for(lambda: site.stored_levels() == [2, 2, 2], "the feature level to rise")
        make_topic_through_each_broker(site)
        read_transactions_with_the_old_client(site)

        last = site.brokers[3]
        last.stop()
        before = contents(last.data_dir)
        assert "identity in the data directory has format 2" in refusal_of(last)
        assert contents(last.data_dir) == before

        shutil.rmtree(last.data_dir)
        assert "the cluster is at feature level 2, and this release knows only level 1" in refusal_of(last)
        stored = b"".join(path.read_bytes() for path in last.data_dir.rglob("*") if path.is_file())
        assert site.admin.describe_cluster().cluster_id.encode() not in stored
        site.restart(3, NEW)


def test_a_secured_cluster_is_upgraded_with_its_users(tmp_path):
    with under_load(tmp_path, secure=True) as site:
        for node in site.brokers:
            site.admin.create_user(f"before-{node}", secret="a long enough secret")
            site.admin.grant(f"before-{node}", "read", topic="by-*")
            site.restart(node, NEW)
        wait_for(lambda: site.stored_levels() == [2, 2, 2], "the feature level to rise")
        listed = site.run(OLD, "user", "list", "--json")
        assert [user["name"] for user in json.loads(listed)] == ["before-1", "before-2", "before-3"]
        assert all(user.permissions for user in site.admin.list_users())
