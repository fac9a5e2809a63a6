"""The script's requests about ACLs and SCRAM credentials. They need an administrator of a secured broker."""

from tests.integration.kafka.access import (
    ALL,
    ANY,
    CLUSTER,
    DELETE,
    DESCRIBE,
    GROUP,
    IDEMPOTENT_WRITE,
    LITERAL,
    MATCH,
    PREFIXED,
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
from tests.integration.kafka.wire import as_dict
from tests.waiting import wait_for

DIFFERENCES = {
    "DescribeAcls by an operation within All": [[2, "own", 3, "User:scripted", "*", 4, 3]],
    **{f"CreateAcls {name}": [42] for name in ("that denies", "for one host", "for every user", "for part of admin")},
    "a credential with a hash of the wrong size": [["short", 93]],
    "two credentials of a user at once": [["both", 0]],
}


def run(wire, address):
    yield from _acls(wire)
    yield from _credentials(wire)


def _acls(wire):
    def found(*arguments, **fields):
        return describe_acls(wire, acl_filter("scripted", *arguments, **fields))

    def settle(count):
        """Kafka answers before its broker has the change."""
        wait_for(lambda: len(found()) == count, f"{count} ACLs")

    usual = [
        acl("scripted", READ),
        acl("scripted", WRITE, "ord", pattern=PREFIXED),
        acl("scripted", DESCRIBE, "*"),
        acl("scripted", READ, "shop", GROUP),
        acl("scripted", DESCRIBE, "kafka-cluster", CLUSTER),
        acl("scripted", ALL, "own"),
    ]
    yield "CreateAcls", create_acls(wire, *usual)
    settle(len(usual))
    yield "CreateAcls of one that exists", create_acls(wire, usual[0], usual[0])
    yield "DescribeAcls of a user", found()
    yield "DescribeAcls of an unknown user", describe_acls(wire, acl_filter("nobody"))
    yield "DescribeAcls by operation", found(DESCRIBE)
    yield "DescribeAcls by an operation within All", found(WRITE, "own")
    yield "DescribeAcls by kind", found(kind=GROUP)
    for name, pattern in {"any": ANY, "matching": MATCH, "literal": LITERAL, "prefixed": PREFIXED}.items():
        yield f"DescribeAcls by {name} names", [found(name=n, pattern=pattern) for n in ("orders", "ord")]
    yield "DescribeAcls of denials, and of a host", [found(permission_type=2), found(host_filter="127.0.0.9")]

    wrong = {
        "without a name": acl("wrong", READ, ""),
        "for a cluster of another name": acl("wrong", DESCRIBE, "other", CLUSTER),
        "for a principal without a type": acl("wrong", READ) | {"principal": "wrong"},
        "that denies": acl("wrong", READ, permission_type=2),
        "for one host": acl("wrong", READ, host="127.0.0.9"),
        "for every user": acl("*", READ, "scripted"),
        "for part of admin": acl("wrong", DELETE),
        "for idempotent writes": acl("wrong", IDEMPOTENT_WRITE, "kafka-cluster", CLUSTER),
    }
    for name, creation in wrong.items():
        yield f"CreateAcls {name}", create_acls(wire, creation)

    yield "DeleteAcls that match nothing", delete_acls(wire, acl_filter("nobody"))
    yield "DeleteAcls of one", delete_acls(wire, acl_filter("scripted", READ, "orders"))
    settle(len(usual) - 1)
    yield "DeleteAcls by two filters", delete_acls(wire, acl_filter("scripted", kind=GROUP), acl_filter("scripted"))
    settle(0)


def _credentials(wire):
    def describe(*users):
        reply = wire.call("DescribeUserScramCredentials", 0, users=[{"name": user} for user in users])
        infos = {r.user: sorted(tuple(as_dict(info).values()) for info in r.credential_infos) for r in reply.results}
        return reply.error_code, sorted((r.user, r.error_code, infos[r.user]) for r in reply.results)

    def changed(*upsertions, **fields):
        before = describe("salted")
        codes = alter_credentials(wire, *upsertions, **fields)
        return codes, wait_for(lambda: (now := describe("salted")) != before and now, "the change to show")

    yield "a new credential", changed(credential("salted", SHA_256))
    yield "a second credential", changed(credential("salted", SHA_512, iterations=8192))
    yield "a credential replaced", changed(credential("salted", SHA_256, iterations=16_384))
    yield "the credentials of an unknown user", describe("salted", "nobody")
    yield "the credentials of a user twice", describe("salted", "salted")
    yield "the credentials of every user", [result for result in describe()[1] if result[0] == "salted"]
    wrong = {
        "too few iterations": [credential("unsalted", SHA_256, iterations=4095)],
        "too many iterations": [credential("unsalted", SHA_256, iterations=16_385)],
        "an unknown mechanism": [credential("unsalted", 3)],
        "no user": [credential("", SHA_256)],
        "its mechanism twice": [credential("unsalted", SHA_256)] * 2,
        "a hash of the wrong size": [credential("short", SHA_256, salted_password=b"short")],
    }
    for name, upsertions in wrong.items():
        yield f"a credential with {name}", alter_credentials(wire, *upsertions)
    both = [credential("both", mechanism) for mechanism in (SHA_256, SHA_512)]
    yield "two credentials of a user at once", alter_credentials(wire, *both)
    yield "deleting the credential of an unknown user", alter_credentials(wire, deletions=[("nobody", SHA_256)])
    yield "deleting a credential", changed(deletions=[("salted", SHA_256)])
    yield "deleting it again", alter_credentials(wire, deletions=[("salted", SHA_256)])
    yield "deleting the last credential", changed(deletions=[("salted", SHA_512)])
