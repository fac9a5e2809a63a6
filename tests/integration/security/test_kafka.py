"""The Kafka port, secured: real clients, and a walk over every request that it serves."""

import asyncio
import functools
import socket
import ssl
import struct
import time
from contextlib import closing

import aiokafka
import confluent_kafka
import kafka
import pytest

from skidway.broker.kafka_api.apis import SERVED
from skidway.broker.security.trial import make_credentials
from skidway.v1 import access_pb2, group_pb2
from tests.integration.kafka.consumer_member import ConsumerMember, describe
from tests.integration.kafka.wire import Wire, as_dict, batch, error_codes
from tests.integration.security.support import PATIENCE, SECRET, produce
from tests.waiting import wait_for

WAYS = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "certificate"]
TOPIC, GROUP, CLUSTER, TRANSACTIONAL_ID = 29, 30, 31, 53


def context(files, certificate=None):
    trusting = ssl.create_default_context(cafile=files / "ca.crt")
    if certificate:
        trusting.load_cert_chain(certificate.with_suffix(".crt"), certificate.with_suffix(".key"))
    return trusting


def python_settings(cluster, way, user, secret=SECRET):
    files, servers = cluster.credentials_dir, {"bootstrap_servers": cluster.kafka_address.split(",")}
    if way == "certificate":
        return servers | {"security_protocol": "SSL", "ssl_context": context(files, files / f"user-{user}")}
    login = {"sasl_mechanism": way, "sasl_plain_username": user, "sasl_plain_password": secret}
    return servers | login | {"security_protocol": "SASL_SSL", "ssl_context": context(files)}


def confluent_settings(cluster, way, user, secret=SECRET):
    files = cluster.credentials_dir
    common = {"bootstrap.servers": cluster.kafka_address, "ssl.ca.location": str(files / "ca.crt"), "log_level": 0}
    if way == "certificate":
        pair = {"ssl.certificate.location": f"{files}/user-{user}.crt", "ssl.key.location": f"{files}/user-{user}.key"}
        return common | pair | {"security.protocol": "SSL"}
    login = {"sasl.mechanism": way, "sasl.username": user, "sasl.password": secret}
    return common | login | {"security.protocol": "SASL_SSL"}


@pytest.mark.parametrize("way", WAYS)
def test_real_clients_log_in_and_work_within_their_permissions(cluster, stubs, name, way):
    stubs.topic(name)
    stubs.user(f"write topic {name}", f"read topic {name}", f"read group {name}", name=name, certificate=True)
    make_credentials(stubs.files, [], [name])
    large = bytes(range(256)) * 3000

    outcomes = {}
    producer = confluent_kafka.Producer(confluent_settings(cluster, way, name) | {"enable.idempotence": True})
    for topic in (name, f"{name}-closed"):
        producer.produce(topic, large, on_delivery=lambda e, m: outcomes.update({m.topic(): e and e.code()}))
    assert producer.flush(PATIENCE) == 0
    assert outcomes == {name: None, f"{name}-closed": TOPIC}

    with closing(kafka.KafkaProducer(**python_settings(cluster, way, name))) as second:
        assert second.send(name, b"small").get(PATIENCE).offset == 1

    async def consume():
        settings = python_settings(cluster, way, name) | {"auto_offset_reset": "earliest", "fetch_max_wait_ms": 50}
        async with aiokafka.AIOKafkaConsumer(name, group_id=name, **settings) as consumer:
            return [(await consumer.getone()).value for _ in range(2)]

    assert asyncio.run(asyncio.wait_for(consume(), PATIENCE)) == [large, b"small"]
    assert [commit.offset for commit in stubs.call(stubs.admin, group_pb2.ListCommitsRequest(group=name)).offsets] == [
        2
    ]


@pytest.mark.parametrize("way", WAYS[:3])
@pytest.mark.parametrize("user", ["admin", "absent"])
def test_a_real_client_is_told_of_a_wrong_secret(cluster, way, user):
    errors = []
    producer = confluent_kafka.Producer(confluent_settings(cluster, way, user) | {"error_cb": errors.append})
    producer.produce("anything", b"")
    wait_for(lambda: (producer.poll(0.02), "the user name or the secret is wrong" in str(errors))[1], "the refusal")
    producer.purge()


def connect(cluster, node=1, user=None, certificate=None):
    connection = Wire(cluster.nodes[node].kafka_address)
    trusting = context(cluster.credentials_dir, certificate)
    connection.socket = trusting.wrap_socket(connection.socket, server_hostname="127.0.0.1")
    if user:
        assert connection.call("SaslHandshake", 1, mechanism="PLAIN").error_code == 0
        assert connection.call("SaslAuthenticate", 2, auth_bytes=f"\0{user}\0{SECRET}".encode()).error_code == 0
    return connection


def is_dropped(connection, *request, **fields):
    try:
        if request:
            connection.send(*request, **fields)
        return connection.is_closed()
    except (ssl.SSLError, ConnectionError):
        return True


T, G = "kafka-walk", {"group_id": "kafka-walk"}
READ, WRITE, OWN, MEMBER, OWNER = (
    f"{what} {T}*" for what in ("read topic", "write topic", "admin topic", "read group", "admin group")
)
TRANSACT, ID = f"write transactional_id {T}*", {"transactional_id": T}
WORKER = f"read queue {T}"
ONE = [{"name": T, "partitions": [{"partition_index": 0}]}]
SETTINGS = {"resources": [{"resource_type": 2, "resource_name": T, "configs": []}], "validate_only": True}
ANY_ACL = {"resource_type_filter": 1, "principal_filter": "User:absent", "operation": 1, "permission_type": 1}
NEEDS = {
    "Produce": ({"acks": 1, "topic_data": [{"name": T, "partition_data": [{"records": b""}]}]}, [WRITE]),
    "Fetch": ({"topics": [{"topic": T, "partitions": [{"partition": 0}]}]}, [READ]),
    "ListOffsets": ({"topics": ONE}, [READ]),
    "Metadata": ({"topics": [{"name": T}]}, [READ]),
    "OffsetCommit": (G | {"topics": ONE}, [MEMBER, READ]),
    "OffsetFetch": (G | {"topics": [{"name": T, "partition_indexes": [0]}]}, [MEMBER, READ]),
    "FindCoordinator": ({"key": T}, [MEMBER]),
    "JoinGroup": (G, [MEMBER]),
    "Heartbeat": (G, [MEMBER]),
    "LeaveGroup": (G, [MEMBER]),
    "SyncGroup": (G, [MEMBER]),
    "DescribeGroups": ({"groups": [T]}, [MEMBER]),
    "ConsumerGroupHeartbeat": (
        G | {"member_id": "m", "member_epoch": 1, "subscribed_topic_names": [T]},
        [MEMBER, READ],
    ),
    "ConsumerGroupDescribe": ({"group_ids": [T]}, [MEMBER]),
    "ShareGroupHeartbeat": (G | {"member_id": "m", "subscribed_topic_names": [f"{T}-absent"]}, [WORKER, READ]),
    "ShareFetch": (G | {"member_id": "m", "topics": [{"partitions": [{}]}]}, [WORKER]),
    "ShareAcknowledge": (
        G | {"member_id": "m", "topics": [{"partitions": [{"acknowledgement_batches": [{}]}]}]},
        [WORKER],
    ),
    "CreateTopics": ({"topics": [{"name": T}]}, [OWN]),
    "DeleteTopics": ({"topic_names": [f"{T}-absent"]}, [OWN]),
    "DeleteRecords": ({"topics": ONE}, [OWN]),
    "InitProducerId": ({"transactional_id": None}, [WRITE]),
    "AddPartitionsToTxn": ({"transactions": [ID | {"topics": [{"name": T, "partitions": [0]}]}]}, [TRANSACT, WRITE]),
    "AddOffsetsToTxn": (ID | G, [TRANSACT, MEMBER]),
    "TxnOffsetCommit": (ID | G | {"topics": ONE}, [TRANSACT, MEMBER, READ]),
    "EndTxn": (ID, [TRANSACT]),
    "DescribeTransactions": ({"transactional_ids": [T]}, [TRANSACT]),
    "DescribeProducers": ({"topics": [{"name": T, "partition_indexes": [0]}]}, [READ]),
    "OffsetForLeaderEpoch": ({"topics": [{"topic": T, "partitions": [{"partition": 0}]}]}, [READ]),
    "DescribeConfigs": ({"resources": [{"resource_type": 2, "resource_name": T}]}, [READ]),
    "AlterConfigs": (SETTINGS, [OWN]),
    "CreatePartitions": ({"topics": [{"name": T, "count": 1}]}, [OWN]),
    "DeleteGroups": ({"groups_names": [f"{T}-absent"]}, [OWNER]),
    "IncrementalAlterConfigs": (SETTINGS, [OWN]),
    "OffsetDelete": (G | {"topics": [{"name": T, "partitions": [{"partition_index": 5}]}]}, [OWNER, READ]),
    "DescribeTopicPartitions": ({"topics": [{"name": T}]}, [READ]),
    "DescribeLogDirs": ({"topics": None}, ["describe cluster"]),
    "DescribeClientQuotas": ({}, ["describe cluster"]),
    "ListPartitionReassignments": ({}, ["describe cluster"]),
    "AlterPartitionReassignments": ({"topics": ONE}, ["admin cluster"]),
    "AlterReplicaLogDirs": ({"dirs": [{"topics": [{"name": T, "partitions": [0]}]}]}, ["admin cluster"]),
    "ElectLeaders": ({}, ["admin cluster"]),
    "DescribeAcls": (ANY_ACL, ["admin cluster"]),
    "CreateAcls": ({"creations": [{}]}, ["admin cluster"]),
    "DeleteAcls": ({"filters": [ANY_ACL]}, ["admin cluster"]),
    "DescribeUserScramCredentials": ({}, ["admin cluster"]),
    "AlterUserScramCredentials": ({"deletions": [{"name": "absent", "mechanism": 1}]}, ["admin cluster"]),
}
ONLY_DESCRIBE = "ListOffsets Metadata OffsetFetch FindCoordinator DescribeGroups OffsetForLeaderEpoch DescribeConfigs"
ONLY_DESCRIBE += " ConsumerGroupDescribe DescribeTopicPartitions DescribeTransactions"
LISTINGS = ["DescribeCluster", "ListConfigResources", "ListGroups", "ListTransactions"]
BEFORE_LOGIN = ["ApiVersions", "SaslHandshake", "SaslAuthenticate"]
NEWEST = {api.name: api.newest for api in SERVED.values()}
NEWEST |= {"Produce": 12, "Fetch": 12, "OffsetCommit": 9, "OffsetFetch": 7, "FindCoordinator": 3, "DeleteTopics": 5}
NEWEST |= {"TxnOffsetCommit": 5}
"""Of the versions that name one group, and topics by name."""


@pytest.fixture(scope="module")
def ask(cluster, stubs):
    """Makes a request of the group's coordinator, as a user with these permissions."""
    stubs.topic(T, b"v")
    stubs.call(stubs.admin, group_pb2.CommitRequest(group=T, offsets=[{"topic": T}]))
    user = functools.cache(stubs.user)
    with connect(cluster, 1, user(MEMBER)) as connection:
        node = connection.call("FindCoordinator", 2, key=T).node_id

    def ask(permissions, api, version=None, **fields):
        with connect(cluster, node, user(*permissions)) as connection:
            return connection.call(api, NEWEST[api] if version is None else version, **fields)

    return ask


def test_every_request_that_is_served_has_a_row():
    assert sorted([*NEEDS, *LISTINGS, *BEFORE_LOGIN]) == sorted(NEWEST)


@pytest.mark.parametrize(
    "key", [k for k, api in SERVED.items() if api.name not in BEFORE_LOGIN], ids=lambda k: SERVED[k].name
)
def test_no_request_is_answered_before_a_login(cluster, key):
    api, refusals = SERVED[key], cluster.nodes[1]
    with connect(cluster) as connection:
        assert connection.call("ApiVersions", 0).error_code == 0
        connection.send(api.name, api.newest, **NEEDS.get(api.name, [{}])[0])
        assert is_dropped(connection)
    assert "it has not logged in" in refusals.log()


@pytest.mark.parametrize("api", NEEDS)
def test_a_request_takes_each_of_its_permissions_and_no_other(ask, api):
    fields, needs = NEEDS[api]

    def denials(permissions):
        return error_codes(as_dict(ask(permissions, api, **fields))) & {TOPIC, GROUP, CLUSTER, TRANSACTIONAL_ID}

    for missing in needs:
        expected = (
            CLUSTER if api == "InitProducerId" or "cluster" in missing else TOPIC if " topic " in missing else GROUP
        )
        expected = TRANSACTIONAL_ID if missing == TRANSACT else expected
        assert denials([need for need in needs if need != missing]) == {expected}
    if api not in ONLY_DESCRIBE.split() and needs != ["describe cluster"]:
        assert denials([other for other in (READ, WRITE, OWN, MEMBER, OWNER, "read cluster") if other != needs[0]])
    assert not denials(needs)


def test_a_topics_id_gives_no_more_than_its_name(ask):
    by_id = {"topic_id": ask([READ], "Metadata", topics=[{"name": T}]).topics[0].topic_id}
    requests = [
        ("Metadata", 13, {"topics": [by_id | {"name": None}]}),
        ("Produce", 13, {"acks": 1, "topic_data": [by_id | {"partition_data": [{"records": b""}]}]}),
        ("Fetch", 18, {"topics": [by_id | {"partitions": [{"last_fetched_epoch": 7}]}]}),
        ("OffsetCommit", 10, G | {"topics": [by_id | {"partitions": [{}]}]}),
        ("OffsetFetch", 10, {"groups": [G | {"topics": [by_id | {"partition_indexes": [0]}]}]}),
        ("DeleteTopics", 6, {"topics": [by_id]}),
    ]
    for api, version, fields in requests:
        reply = ask([MEMBER], api, version, **fields)
        assert error_codes(as_dict(reply)) - {0} == {TOPIC}, api
        assert api not in ("Metadata", "DeleteTopics") or T not in str(reply)


def test_authorised_operations_are_the_callers_own(ask):
    def operations(bits):
        names = "read write create delete alter describe cluster describe-configs alter-configs idempotent"
        return " ".join(name for bit, name in enumerate(names.split(), 3) if bits >> bit & 1)

    def of_topic_and_cluster(*permissions):
        both = {"include_topic_authorized_operations": True, "include_cluster_authorized_operations": True}
        reply = ask(permissions, "Metadata", 10, topics=[{"name": T}], **both)
        return operations(reply.topics[0].topic_authorized_operations), operations(reply.cluster_authorized_operations)

    assert of_topic_and_cluster(READ) == ("read describe describe-configs", "")
    assert of_topic_and_cluster(WRITE) == ("write describe describe-configs", "idempotent")
    (group,) = ask([MEMBER], "DescribeGroups", groups=[T], include_authorized_operations=True).groups
    assert operations(group.authorized_operations) == "read describe describe-configs"


def test_listings_show_only_what_the_caller_may_see(ask):
    def seen(*permissions):
        topics = ask(permissions, "Metadata", topics=None).topics
        commits = ask(permissions, "OffsetFetch", topics=None, **G).topics
        groups = ask(permissions, "ListGroups").groups
        return [t.name for t in topics], [g.group_id for g in groups], [t.name for t in commits]

    assert [seen(), seen(READ), seen(MEMBER)] == [([], [], []), ([T], [], []), ([], [T], [])]
    assert seen(MEMBER, READ) == ([T], [T], [T])
    (hidden,) = ask([], "Metadata", topics=[{"name": T}]).topics
    assert (hidden.error_code, hidden.partitions) == (TOPIC, [])
    broker = {"resources": [{"resource_type": 4, "resource_name": ""}]}
    assert [ask(p, "DescribeConfigs", **broker).results[0].error_code for p in ([], ["read cluster"])] == [CLUSTER, 0]
    created = [
        ask([p], "Metadata", topics=[{"name": f"{T}-new"}], allow_auto_topic_creation=True) for p in (WRITE, OWN)
    ]
    assert [reply.topics[0].error_code for reply in created] == [TOPIC, 0]


def test_a_regular_expression_stands_only_for_topics_that_the_member_may_read(cluster, stubs, name):
    readable, revoked, writable = (f"{name}-{n}" for n in range(3))
    for topic in (readable, revoked, writable):
        stubs.topic(topic)
    user = stubs.user(
        f"read group {name}", f"read topic {readable}", f"read topic {revoked}", f"write topic {writable}"
    )
    onlooker = stubs.user(f"read group {name}", f"read topic {readable}")
    with connect(cluster, 1, onlooker) as connection:
        node = connection.call("FindCoordinator", 2, key=name).node_id

    def shown(connection):
        (found,) = describe(connection, name).members
        return found.subscribed_topic_regex, sorted(t.topic_name for t in found.assignment.topic_partitions)

    with connect(cluster, node, user) as own, connect(cluster, node, onlooker) as other:
        member = ConsumerMember(own, name, readable, "m")
        assert (member.join(subscribed_topic_regex=".*"), len(member.assigned)) == (0, 2)
        assert (shown(own), shown(other)) == ((".*", [readable, revoked]), ("", [readable]))
        stubs.revoke(user, f"read topic {revoked}", node)
        assert (member.beat(), len(member.assigned)) == (0, 1)
        stubs.revoke(user, f"read topic {readable}", node)
        assert (member.beat(), member.beat(member_epoch=-1)) == (TOPIC, 0)


def test_a_write_by_id_that_is_denied_does_not_give_the_name_away(cluster, stubs, ask):
    (topic,) = ask([READ], "Metadata", topics=[{"name": T}]).topics
    with connect(cluster, 1, stubs.user()) as connection:
        refused = connection.produce(topic.topic_id, batch(b"v"), version=13)
    assert refused.error_code == TOPIC and T not in refused.error_message


def test_revoking_reaches_an_open_connection_and_its_waiting_fetch(cluster, stubs, name):
    leader, user = stubs.topic(name), stubs.user(f"read topic {name}", f"write topic {name}")
    with connect(cluster, leader, user) as connection:
        assert connection.produce(name, batch(b"v", timestamp=int(time.time() * 1000))).error_code == 0
        waiting = connection.send_fetch(name, 1, min_bytes=1, max_wait_ms=20_000)
        stubs.revoke(user, f"read topic {name}")
        stubs.call(stubs.admin, produce(name, b"too late"))
        fetched = waiting()
        assert (fetched.error_code, fetched.records) == (TOPIC, b"")
        stubs.call(stubs.admin, access_pb2.DeleteUserRequest(name=user))
        assert is_dropped(connection, "Metadata", 9)


@pytest.mark.parametrize(
    ("mechanism", "messages", "code"),
    [
        ("GSSAPI", [], 33),
        (None, [b"\0a\0b"], 34),
        ("PLAIN", [b"no separators"], 58),
        ("PLAIN", [b"\0\xff\0" + SECRET.encode()], 58),
        ("PLAIN", [b"admin\0USER\0" + SECRET.encode()], 58),
        ("SCRAM-SHA-256", [b"p=tls-unique,,n=USER,r=abc"], 58),
        ("SCRAM-SHA-256", [b"n,,n=USER,r=abc", b"c=biws,r=abc,p=AAAA"], 58),
        ("SCRAM-SHA-512", [b"n,,n=USER,r=abc", b""], 58),
    ],
)
def test_a_login_that_goes_wrong_ends_the_connection(cluster, stubs, mechanism, messages, code):
    user = stubs.user().encode()
    with connect(cluster) as connection:
        reply = mechanism and connection.call("SaslHandshake", 1, mechanism=mechanism)
        for message in messages:
            reply = connection.call("SaslAuthenticate", 1, auth_bytes=message.replace(b"USER", user))
        assert reply.error_code == code
        assert is_dropped(connection)


def test_only_a_users_certificate_from_the_ca_logs_in(cluster, stubs, name, tmp_path):
    stubs.user(name=name, certificate=True)
    secret_only = stubs.user()
    make_credentials(stubs.files, [], [name, secret_only])
    make_credentials(tmp_path, [], [name])
    files = stubs.files
    for certificate in (tmp_path / f"user-{name}", files / f"user-{secret_only}", files / "node"):
        with connect(cluster, certificate=certificate) as connection:
            assert is_dropped(connection, "Metadata", 9)
    with connect(cluster, certificate=files / f"user-{name}") as connection:
        assert len(connection.call("Metadata", 9).brokers) == 3


def test_a_stranger_gets_no_plaintext_and_no_large_request(cluster):
    with Wire(cluster.nodes[2].kafka_address) as plain:
        plain.send("ApiVersions", 0)
        plain.socket.shutdown(socket.SHUT_WR)
        wait_for(lambda: "set security.protocol=SASL_SSL or SSL" in cluster.nodes[2].log(), "the cause in the log")
    with connect(cluster, 2) as connection:
        connection.socket.sendall(struct.pack(">ihh", 2**20, 0, 8))
        assert is_dropped(connection)
