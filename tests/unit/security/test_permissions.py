"""What permissions allow, and how the controller changes and stores them."""

import base64
import hmac
from dataclasses import replace

import pytest

from skidway.coordinator.controller import access
from skidway.coordinator.controller.access import change_user
from skidway.coordinator.metadata.access import Action, Permission, Resource, User, checked_permission
from skidway.coordinator.metadata.changes import apply_change, decode_snapshot, encode_change, encode_snapshot
from skidway.coordinator.metadata.image import Image
from skidway.coordinator.metadata.scram import derive, hash_secret
from skidway.coordinator.metadata.topic_config import COMMITS_TOPIC
from skidway.coordinator.metadata.user_records import permission_records, verifier_records
from skidway.internal.v1.users_pb2 import ChangeUser
from skidway.v1 import access_pb2
from skidway.wire.errors import Code, Fault

READ, WRITE, ADMIN, DESCRIBE, CREATE, MIRROR = Action
TOPIC, GROUP, CLUSTER = Resource.TOPIC, Resource.GROUP, Resource.CLUSTER


@pytest.mark.parametrize(
    ("held", "asked", "allowed"),
    [
        ((TOPIC, "orders", READ), (READ, TOPIC, "orders"), True),
        ((TOPIC, "orders", READ), (READ, TOPIC, "orders2"), False),
        ((TOPIC, "orders", READ), (WRITE, TOPIC, "orders"), False),
        ((TOPIC, "orders", READ), (READ, GROUP, "orders"), False),
        ((TOPIC, "orders", ADMIN), (READ, TOPIC, "orders"), False),
        ((TOPIC, "orders", WRITE), (DESCRIBE, TOPIC, "orders"), True),
        ((TOPIC, "orders", ADMIN), (CREATE, TOPIC, "orders"), True),
        ((TOPIC, "orders", CREATE), (DESCRIBE, TOPIC, "orders"), False),
        ((TOPIC, "orders", DESCRIBE), (READ, TOPIC, "orders"), False),
        ((TOPIC, "orders", ADMIN), (MIRROR, TOPIC, "orders"), False),
        ((TOPIC, "orders", MIRROR), (DESCRIBE, TOPIC, "orders"), True),
        ((CLUSTER, "", DESCRIBE), (DESCRIBE, TOPIC, "any"), False),
        ((CLUSTER, "", READ), (DESCRIBE, CLUSTER, ""), True),
        ((TOPIC, "orders.*", READ), (READ, TOPIC, "orders.eu"), True),
        ((TOPIC, "orders.*", READ), (READ, TOPIC, "ordersXeu"), False),
        ((TOPIC, "orders.*", READ), (READ, TOPIC, "x.orders.eu"), False),
        ((TOPIC, "*", READ), (READ, TOPIC, COMMITS_TOPIC), False),
        ((TOPIC, "_*", READ), (DESCRIBE, TOPIC, COMMITS_TOPIC), False),
        ((TOPIC, "*", ADMIN), (ADMIN, CLUSTER, ""), False),
        ((TOPIC, "a", WRITE), (WRITE, TOPIC, None), True),
        ((TOPIC, "a", READ), (WRITE, TOPIC, None), False),
        ((CLUSTER, "", READ), (DESCRIBE, GROUP, "any"), True),
        ((CLUSTER, "", READ), (READ, TOPIC, "any"), False),
        ((CLUSTER, "", READ), (ADMIN, CLUSTER, ""), False),
        ((CLUSTER, "", ADMIN), (READ, TOPIC, COMMITS_TOPIC), True),
    ],
)
def test_a_permission_allows_just_what_it_names(held, asked, allowed):
    assert User("u", permissions=(Permission(*held),)).may(*asked) is allowed
    assert not User("u").may(*asked)


@pytest.mark.parametrize(
    "permission",
    [
        *[(0, "a", 1), (1, "a", 0), (1, "a", 100), (1, "", 1), (1, "a*b", 1), (1, "a b", 1), (1, COMMITS_TOPIC, 1)],
        *[(2, "", 1), (2, "**", 1), (2, "g", 2), (3, "", 2), (3, "x", 1), (2, "g", 5)],
        *[(4, "", 2), (4, "a*b", 2), (4, "id", 1), (4, "id", 5), (2, "g", 6)],
    ],
)
def test_a_permission_that_could_never_apply_is_refused(permission):
    with pytest.raises(Fault) as caught:
        checked_permission(*permission)
    assert caught.value.code is Code.INVALID_ARGUMENT


def test_the_stored_numbers_are_those_of_the_api():
    assert {f"ACTION_{a.name}": a for a in Action} == dict(access_pb2.Action.items()[1:])
    assert {f"RESOURCE_{r.name}": r for r in Resource} == dict(access_pb2.Resource.items()[1:])


def test_the_hashes_are_those_of_scram():
    """The exchange of RFC 7677, whose server signature depends on the derived key."""

    verifier = derive("sha256", b"pencil", base64.b64decode("W22ZaJ0SNY7soEsUEjb6gQ=="), 4096)
    nonce = b"rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0"
    signed = b"n=user,r=rOprNGfwEbeRWgbNEkqO,r=%b,s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096,c=biws,r=%b" % (nonce, nonce)
    signature = base64.b64encode(hmac.digest(verifier.server_key, signed, "sha256"))
    assert signature == b"6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4="
    assert verifier.accepts(b"pencil")
    assert not verifier.accepts(b"pencil ")


@pytest.mark.parametrize("secret", ["short", "two\nlines!", "nul\0in it!", "x" * 1025])
def test_a_bad_secret_is_refused_without_being_quoted(secret):
    with pytest.raises(Fault) as caught:
        hash_secret(secret, b"salt")
    assert secret not in caught.value.message


def permissions(*patterns):
    return permission_records(Permission(TOPIC, pattern, READ) for pattern in patterns)


def test_every_change_replays_from_the_log_and_from_a_snapshot():
    secret = verifier_records(hash_secret("a good secret", b"salt"))
    decided = replayed = Image()
    for change in [
        ChangeUser(name="a", create=True, set_secret=True, verifiers=secret),
        ChangeUser(name="b", create=True, certificate=True),
        ChangeUser(name="a", grant=permissions("x", "y*")),
        ChangeUser(name="a", grant=permissions("x")),
        ChangeUser(name="a", revoke=permissions("x")),
        ChangeUser(name="a", certificate=True),
        ChangeUser(name="b", delete=True),
    ]:
        before, decided = decided, replace(change_user(decided, change), version=decided.version + 1)
        replayed = apply_change(replayed, encode_change(before, decided))
        assert replayed == decided == decode_snapshot(encode_snapshot(decided))
    (user,) = replayed.users.values()
    assert (user.certificate, user.permissions) == (True, (Permission(TOPIC, "y*", READ),))
    assert [verifier.accepts(b"a good secret") for verifier in user.verifiers] == [True, True]


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (ChangeUser(name="a", create=True, certificate=True), Code.USER_EXISTS),
        (ChangeUser(name="b", grant=permissions("x")), Code.UNKNOWN_USER),
        (ChangeUser(name="b", delete=True), Code.UNKNOWN_USER),
        (ChangeUser(name="b", create=True), Code.INVALID_ARGUMENT),
        (ChangeUser(name="a", certificate=False), Code.INVALID_ARGUMENT),
        (ChangeUser(name="admin", create=True, certificate=True), Code.INVALID_ARGUMENT),
        (ChangeUser(name="b:c", create=True, certificate=True), Code.INVALID_ARGUMENT),
        (ChangeUser(name="a", revoke=permissions("x*", "xy")), Code.INVALID_ARGUMENT),
        (ChangeUser(name="a", grant=permissions("y", "z")), Code.LIMIT_EXCEEDED),
    ],
)
def test_a_change_that_makes_no_sense_is_refused(change, code, monkeypatch):
    monkeypatch.setattr(access, "MAX_PERMISSIONS", 2)
    image = change_user(Image(), ChangeUser(name="a", create=True, certificate=True, grant=permissions("x*")))
    with pytest.raises(Fault) as caught:
        change_user(image, change)
    assert caught.value.code is code
