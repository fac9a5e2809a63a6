"""The Python client and the commands against a secured cluster."""

import subprocess
import sys
from pathlib import Path

import pytest

from skidway.broker.security.trial import make_credentials
from skidway.broker.testing import Cluster
from skidway.client import (
    Admin,
    AuthenticationError,
    Consumer,
    DeliveryError,
    InvalidArgumentError,
    Permission,
    PermissionDeniedError,
    Producer,
    Security,
    User,
    UserExistsError,
    Worker,
)
from tests.integration.broker.serving import clean_environment
from tests.integration.security.support import SECRET

FOREVER = 3600
"""A client's timeout, where an error must come without waiting for it."""


@pytest.fixture
def admin(cluster):
    files = cluster.credentials_dir
    security = Security(ca_file=files / "ca.crt", user="admin", secret_file=files / "admin.secret")
    with Admin(cluster.address, security=security) as connected:
        yield connected


def by_secret(cluster, user, secret=SECRET):
    return Security(ca_file=cluster.credentials_dir / "ca.crt", user=user, secret=secret)


def by_certificate(cluster, user):
    files = cluster.credentials_dir
    make_credentials(files, [], [user])
    return Security(ca_file=files / "ca.crt", cert_file=files / f"user-{user}.crt", key_file=files / f"user-{user}.key")


@pytest.mark.parametrize("log_in", [by_secret, by_certificate])
def test_a_user_works_within_its_permissions_until_it_is_deleted(cluster, admin, name, log_in):
    admin.create_topic(name, partitions=3)
    admin.create_user(name, secret=SECRET, certificate=True)
    with pytest.raises(UserExistsError):
        admin.create_user(name, certificate=True)
    admin.grant(name, "read", topic=name, group=f"{name}*")
    held = (Permission("read", "topic", name), Permission("read", "group", f"{name}*"))
    assert User(name, True, True, held) in admin.list_users()
    options = {"security": log_in(cluster, name), "timeout": FOREVER}
    producer, alone = Producer(cluster.address, **options), Consumer(cluster.address, name, **options)

    with pytest.raises(PermissionDeniedError, match="lacks write"):
        producer.send(name, b"too early").result()
    admin.grant(name, "write", topic=name)
    assert len(producer.send_many(name, [b"v"] * 9).result()) == 9
    with Consumer(cluster.address, name, group=name, to_end=True, **options) as member:
        assert [record.value for record in member] == [b"v"] * 9
    assert next(iter(alone)).value == b"v"
    with (
        pytest.raises(PermissionDeniedError, match="group 'other'"),
        Consumer(cluster.address, name, group="other", **options) as intruder,
    ):
        list(intruder)

    admin.revoke(name, "write", topic=name)
    with pytest.raises(PermissionDeniedError, match="Not written") as caught:
        producer.send(name, b"too late").result()
    assert not caught.value.outcome_unknown
    admin.delete_user(name)
    with pytest.raises(AuthenticationError):
        producer.send(name, b"too late").result()
    with pytest.raises(AuthenticationError), alone:
        list(alone)
    with pytest.raises(DeliveryError):
        producer.close()
    assert sum(partition.high_watermark for partition in admin.describe_topic(name).partitions) == 9


def test_each_way_of_not_getting_in_names_its_cause_at_once(cluster, tmp_path):
    make_credentials(tmp_path, [], ["stranger"])
    ca = cluster.credentials_dir / "ca.crt"
    foreign = Security(ca_file=ca, cert_file=tmp_path / "user-stranger.crt", key_file=tmp_path / "user-stranger.key")
    for security, cause in [
        (None, "it uses TLS"),
        (Security(ca_file=tmp_path / "ca.crt"), "not trusted"),
        (Security(user="admin", secret=SECRET), "not trusted"),
        (Security(ca_file=ca), "needs authentication"),
        (by_secret(cluster, "admin"), "name or the secret is wrong"),
        (by_secret(cluster, "absent"), "name or the secret is wrong"),
        (foreign, "brokers' CA"),
    ]:
        admin = Admin(cluster.address, security=security, timeout=FOREVER)
        with admin, pytest.raises(AuthenticationError, match=cause):
            admin.list_topics()
        assert SECRET not in repr(security)


def test_no_secret_goes_to_a_broker_without_tls(tmp_path):
    with Cluster(tmp_path, brokers=1) as plain:
        admin = Admin(plain.address, security=Security(user="u", secret=SECRET), timeout=FOREVER)
        with admin, pytest.raises(AuthenticationError, match="does not use TLS"):
            admin.list_topics()
        with Admin(plain.address) as admin, pytest.raises(InvalidArgumentError, match="only over TLS"):
            admin.create_user("u", secret=SECRET)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"user": "u"}, "either a secret"),
        ({"secret": SECRET}, "give the user"),
        ({"user": "u", "secret": SECRET.encode()}, "must be a string"),
        ({"cert_file": "c"}, "both the certificate"),
        ({"user": "u", "secret": SECRET, "cert_file": "c", "key_file": "k"}, "not both"),
        ({"user": "u", "secret_file": SECRET}, "Cannot read the secret file"),
        ({"ca_file": __file__}, "PEM"),
        ({"cert_file": __file__, "key_file": __file__}, "PEM"),
    ],
)
def test_credentials_that_cannot_work_are_refused_before_any_connection(fields, words):
    with pytest.raises(InvalidArgumentError, match=words) as caught:
        Admin("127.0.0.1:7400", security=Security(**fields))
    assert SECRET not in str(caught.value)


def test_the_commands_manage_users_and_log_in(cluster, name):
    files = cluster.credentials_dir

    def skidway(*words, code=0, input="", **login):
        login = login or {"SKIDWAY_USER": "admin", "SKIDWAY_SECRET_FILE": str(files / "admin.secret")}
        place = {"SKIDWAY_BOOTSTRAP": cluster.address, "SKIDWAY_CA_FILE": str(files / "ca.crt")}
        command = [Path(sys.executable).with_name("skidway"), *words]
        environment = clean_environment(**place | login)
        done = subprocess.run(command, env=environment, input=input, capture_output=True, text=True, timeout=120)
        assert done.returncode == code, done.stderr
        return done.stderr if code else done.stdout

    user = {"SKIDWAY_USER": name, "SKIDWAY_SECRET": skidway("user", "create", name)}
    skidway("permission", "grant", name, "read,write,admin", "--topic", f"{name}*", "--group", name)
    assert skidway("permission", "list", name).split()[4:8] == [name, "read", "topic", f"{name}*"]
    skidway("produce", name, input="hello\n", **user)
    assert skidway("consume", name, "--group", name, "--to-end", **user) == "hello\n"
    skidway("verify", "--topic", f"{name}-verify", "--duration", "300ms", "--rate", "100", **user)
    (line,) = skidway("topic", "list", code=1, SKIDWAY_CA_FILE="").splitlines()
    assert "SKIDWAY_CA_FILE" in line


def test_a_pipeline_needs_its_transactional_id_and_a_worker_its_queue(cluster, admin, name):
    admin.create_topic(name)
    admin.create_queue(name, name)
    admin.create_user(name, secret=SECRET)
    admin.grant(name, ["read", "write"], topic=name)
    options = {"security": by_secret(cluster, name), "timeout": FOREVER}
    worker, handled = Worker(cluster.address, **options), []
    worker.handle(name, queue=name)(lambda task: handled.append(task.value))
    with Producer(cluster.address, transactional_id=name, **options) as producer:
        with pytest.raises(PermissionDeniedError, match="transactional id"), producer.transaction():
            pass
        with pytest.raises(PermissionDeniedError, match="queue"):
            worker.run()
        admin.grant(name, ["read", "write"], queue=name, transactional_id=name)
        with pytest.raises(KeyError), producer.transaction():
            producer.send(name, "aborted").result()
            raise KeyError
        with producer.transaction():
            producer.send(name, "committed")
    worker.run(until_idle=True)
    assert handled == [b"committed"]
