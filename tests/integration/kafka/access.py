"""Requests about ACLs and SCRAM credentials, for a `Wire`."""

import hashlib

from tests.integration.kafka.wire import as_dict

ANY, TOPIC, GROUP, CLUSTER = 1, 2, 3, 4
MATCH, LITERAL, PREFIXED = 2, 3, 4
ALL, READ, WRITE, CREATE, DELETE, ALTER, DESCRIBE = range(2, 9)
DESCRIBE_CONFIGS, IDEMPOTENT_WRITE = 10, 12
SHA_256, SHA_512 = 1, 2


def acl(user, operation, name="orders", kind=TOPIC, pattern=LITERAL, **fields):
    resource = {"resource_type": kind, "resource_name": name, "resource_pattern_type": pattern}
    return resource | {"principal": f"User:{user}", "host": "*", "operation": operation, "permission_type": 3} | fields


def acl_filter(user, operation=ANY, name=None, kind=ANY, pattern=ANY, **fields):
    resource = {"resource_type_filter": kind, "resource_name_filter": name, "pattern_type_filter": pattern}
    entry = {"principal_filter": f"User:{user}", "host_filter": None, "operation": operation, "permission_type": ANY}
    return resource | entry | fields


def create_acls(wire, *creations, version=3):
    return [result.error_code for result in wire.call("CreateAcls", version, creations=list(creations)).results]


def describe_acls(wire, wanted, version=3):
    reply = wire.call("DescribeAcls", version, **wanted)
    assert reply.error_code == 0
    resources = [((r.resource_type, r.resource_name, r.pattern_type), r.acls) for r in reply.resources]
    return sorted((*resource, *as_dict(entry).values()) for resource, entries in resources for entry in entries)


def delete_acls(wire, *filters, version=3):
    return [
        (result.error_code, sorted((m.error_code, m.resource_name, m.operation) for m in result.matching_acls))
        for result in wire.call("DeleteAcls", version, filters=list(filters)).filter_results
    ]


def credential(user, mechanism, secret="a long secret", iterations=4096, **fields):
    salt = f"{user} {mechanism} {iterations}".encode()
    salted = hashlib.pbkdf2_hmac("sha256" if mechanism == SHA_256 else "sha512", secret.encode(), salt, iterations)
    return {
        "name": user,
        "mechanism": mechanism,
        "iterations": iterations,
        "salt": salt,
        "salted_password": salted,
    } | fields


def alter_credentials(wire, *upsertions, deletions=()):
    deletions = [{"name": name, "mechanism": mechanism} for name, mechanism in deletions]
    reply = wire.call("AlterUserScramCredentials", 0, upsertions=list(upsertions), deletions=deletions)
    return sorted({(result.user, result.error_code) for result in reply.results})
