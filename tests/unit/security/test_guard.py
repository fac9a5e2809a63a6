"""What a login costs, and what a node does when its metadata may be old."""

import asyncio
from types import SimpleNamespace

import pytest

from skidway.broker.commands.settings import resolve
from skidway.broker.node.waiting import Signal
from skidway.broker.security import guard as guarding
from skidway.broker.security.caller import ANONYMOUS
from skidway.broker.security.guard import Guard
from skidway.broker.security.keyring import Keyring
from skidway.broker.testing._secure import secure_settings
from skidway.coordinator.metadata.access import Action, Resource, User
from skidway.coordinator.metadata.image import Image
from skidway.coordinator.metadata.scram import hash_secret
from skidway.wire.errors import Code, Fault

SECRET = b"a good secret"


class Node:
    """As much of one as a guard uses. `offloaded` counts the work sent to other threads."""

    def __init__(self):
        self.node_id, self.offloaded = 1, 0
        self.image = Image(users={"alice": User("alice", hash_secret(SECRET.decode(), b"salt"))})
        self.membership = SimpleNamespace(epoch=1, has_lease=True, changed=Signal())
        self.env = SimpleNamespace(now=lambda: asyncio.get_running_loop().time(), wall_ms=lambda: 0, offload=self.run)

    async def run(self, work):
        self.offloaded += 1
        await asyncio.sleep(0)
        return work()

    def on_image(self, watcher):
        pass


@pytest.fixture
def node():
    return Node()


@pytest.fixture
def guard(node, tmp_path):
    return Guard(node, Keyring(resolve(secure_settings(tmp_path)).security))


def outcomes(*logins):
    async def all_at_once():
        results = await asyncio.gather(*logins, return_exceptions=True)
        return [result.code if isinstance(result, Fault) else result.name for result in results]

    return asyncio.run(all_at_once())


def test_a_secret_is_hashed_off_the_loop_and_not_for_each_call(node, guard):
    assert outcomes(*(guard.by_secret("alice", SECRET) for _ in range(50))) == ["alice"] * 50
    assert 1 <= node.offloaded <= 2


@pytest.mark.parametrize("name", ["alice", "absent"])
def test_a_wrong_secret_costs_one_hash_whether_or_not_the_user_exists(node, guard, name):
    for _ in range(3):
        assert outcomes(guard.by_secret(name, b"a wrong secret")) == [Code.UNAUTHENTICATED]
    assert node.offloaded == 1


def test_logins_beyond_the_limit_are_told_to_try_again(guard, monkeypatch):
    monkeypatch.setattr(guarding, "_MAX_WAITING_CHECKS", 3)
    guesses = outcomes(*(guard.by_secret("alice", b"guess %d" % number) for number in range(4)))
    assert guesses == [Code.UNAUTHENTICATED] * 3 + [Code.UNAVAILABLE]


@pytest.mark.parametrize("state", [{"epoch": 0}, {"has_lease": False}])
def test_a_node_that_may_have_missed_a_revocation_serves_only_the_administrator(
    node, guard, tmp_path, monkeypatch, state
):
    monkeypatch.setattr(guarding, "_CATCH_UP_SECONDS", 0)
    alice = asyncio.run(guard.by_secret("alice", SECRET))
    vars(node.membership).update(state)
    admin = guard.by_secret("admin", (tmp_path / "admin.secret").read_bytes().strip())
    assert outcomes(guard.confirm(alice), guard.by_secret("alice", SECRET), admin) == [Code.UNAVAILABLE] * 2 + ["admin"]


def test_the_anonymous_may_do_nothing_with_auth_and_everything_without(node, guard):
    assert not guard.allows(ANONYMOUS, Action.DESCRIBE, Resource.TOPIC, "t")
    assert Guard(node, Keyring(resolve({}).security)).allows(ANONYMOUS, Action.ADMIN, Resource.CLUSTER)
