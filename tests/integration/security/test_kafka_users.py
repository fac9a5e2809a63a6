"""What is set by Kafka's requests for ACLs and credentials holds on every port."""

import grpc
import pytest
from confluent_kafka import admin as confluent

from skidway.v1 import access_pb2, admin_pb2
from tests.integration.kafka import script
from tests.integration.kafka.access import (
    ALL,
    CLUSTER,
    CREATE,
    DESCRIBE,
    READ,
    SHA_256,
    SHA_512,
    WRITE,
    acl,
    acl_filter,
    alter_credentials,
    create_acls,
    credential,
    delete_acls,
    describe_acls,
)
from tests.integration.security.support import PATIENCE, SECRET, basic, produce
from tests.integration.security.test_kafka import confluent_settings, connect, is_dropped

OK, DENIED, UNKNOWN = grpc.StatusCode.OK, grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAUTHENTICATED


@pytest.fixture(scope="module")
def wire(cluster, stubs):
    with connect(cluster, 2, stubs.user("admin cluster")) as connection:
        yield connection


def listed(stubs, name):
    return [user for user in stubs.call(stubs.admin, access_pb2.ListUsersRequest()).users if user.name == name]


def test_the_script_gets_apache_kafkas_answers_but_for_the_intended_differences(cluster, stubs):
    user = stubs.user("admin cluster")
    answers = script.run(None, script.SECURED_PARTS, lambda _: connect(cluster, 1, user))
    assert answers == script.skidways_answers(script.SECURED_PARTS)


def test_a_real_client_makes_a_user_who_can_then_log_in_and_write(cluster, stubs, name):
    stubs.topic(name)
    client = confluent.AdminClient(confluent_settings(cluster, "PLAIN", "admin", stubs.admin_secret))
    binding = confluent.AclBinding("topic", name, "literal", f"User:{name}", "*", "write", "allow")
    client.create_acls([binding])[binding].result(PATIENCE)
    assert stubs.status(basic(name), produce(name, b"v")) is UNKNOWN
    info = confluent.ScramCredentialInfo(confluent.ScramMechanism.SCRAM_SHA_512, 4096)
    upsertion = confluent.UserScramCredentialUpsertion(name, info, SECRET.encode())
    client.alter_user_scram_credentials([upsertion])[name].result(PATIENCE)
    assert stubs.status(basic(name), produce(name, b"v")) is OK
    own = confluent.AdminClient(confluent_settings(cluster, "SCRAM-SHA-512", name))
    assert list(own.list_topics(timeout=PATIENCE).topics) == [name]


@pytest.mark.parametrize("version", range(4))
def test_an_acl_allows_its_operation_and_no_other(wire, stubs, name, version):
    stubs.user(name=name)
    requests = {
        CREATE: admin_pb2.CreateTopicRequest(name=name),
        DESCRIBE: admin_pb2.DescribeTopicRequest(name=name),
        WRITE: produce(name, b"v"),
        ALL: admin_pb2.AlterTopicRequest(name=name),
    }
    allows = {CREATE: {CREATE}, DESCRIBE: {DESCRIBE}, WRITE: {WRITE, DESCRIBE}, ALL: set(requests)}
    operation = list(allows)[version]
    stubs.topic(name)
    assert create_acls(wire, acl(name, operation, name), version=version) == [0]
    assert {o for o, request in requests.items() if stubs.status(basic(name), request) is not DENIED} == allows[
        operation
    ]
    assert [found[5] for found in describe_acls(wire, acl_filter(name), version)] == [operation]
    assert delete_acls(wire, acl_filter(name), version=version) == [(0, [(0, name, operation)])]
    assert {stubs.status(basic(name), request) for request in requests.values()} == {DENIED}


def test_all_on_the_cluster_alone_makes_no_administrator(wire, stubs, name):
    stubs.user(name=name)
    on_the_cluster = acl(name, ALL, "kafka-cluster", CLUSTER)
    assert create_acls(wire, on_the_cluster) == [42]
    assert stubs.status(basic(name), access_pb2.ListUsersRequest()) is DENIED
    model = stubs.user("admin cluster")
    every = [acl(name, found[5], found[1], found[0]) for found in describe_acls(wire, acl_filter(model))]
    assert set(create_acls(wire, *every)) == {0}
    assert stubs.status(basic(name), access_pb2.ListUsersRequest()) is OK


def test_replacing_one_credential_ends_the_old_secret_and_its_connections(cluster, wire, stubs, name):
    stubs.user("describe cluster", name=name)
    status = admin_pb2.DescribeClusterRequest()
    with connect(cluster, 1, name) as old:
        assert alter_credentials(wire, credential(name, SHA_512, "the new secret")) == [(name, 0)]
        assert is_dropped(old, "Metadata", 9)
    assert [stubs.status(basic(name, secret), status) for secret in (SECRET, "the new secret")] == [UNKNOWN, OK]


def test_a_user_lasts_while_it_has_a_credential_or_an_acl(wire, stubs, name):
    alter_credentials(wire, credential(name, SHA_256))
    create_acls(wire, acl(name, READ))
    alter_credentials(wire, deletions=[(name, SHA_256)])
    assert [(user.has_secret, len(user.permissions)) for user in listed(stubs, name)] == [(False, 1)]
    stubs.call(stubs.admin, access_pb2.GrantRequest(user=name, permissions=listed(stubs, name)[0].permissions))
    delete_acls(wire, acl_filter(name))
    assert listed(stubs, name) == []
    assert (alter_credentials(wire, credential("admin", SHA_256)), create_acls(wire, acl("admin", READ))) == (
        [("admin", 93)],
        [42],
    )
