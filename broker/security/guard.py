"""Checks a caller's credentials, and decides what it may do. `allows` is the only place where that is decided."""

from __future__ import annotations

import asyncio
import base64
import hashlib
import hmac
import math
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from skidway.broker.node.node import Node
from skidway.broker.security.caller import ANONYMOUS, Caller, LoginMethod
from skidway.broker.security.keyring import MEMBER_PREFIX, Keyring
from skidway.coordinator.metadata.access import ADMIN, Action, Resource, User, describe
from skidway.coordinator.metadata.scram import HASHES, ITERATIONS, Verifier
from skidway.wire.errors import Code, Fault

_REMEMBERED_LOGINS = 10_000
_CHECKS_AT_ONCE = 2
"""Few, so that a flood of wrong secrets leaves threads and processors for the logs."""
_MAX_WAITING_CHECKS = 500
_CATCH_UP_SECONDS = 3.0
_T = TypeVar("_T")


class Denied(Fault):
    """The caller may not do this to a resource of this kind: it lacks the permission, or its login has ended."""

    def __init__(self, code: Code, message: str, resource: Resource) -> None:
        super().__init__(code, message)
        self.resource = resource


class LoginFailed(Fault):
    def __init__(self, message: str, user: str = "") -> None:
        super().__init__(Code.UNAUTHENTICATED, message)
        self.user = user
        """Empty unless the name is safe to log."""


class Guard:
    def __init__(self, node: Node, keyring: Keyring) -> None:
        self.required = keyring.auth
        self.tls = keyring.tls
        self._node = node
        self._keyring = keyring
        self._pepper = secrets.token_bytes(32)
        self._logins: dict[bytes, tuple[Caller, float]] = {}
        self._wrong_secrets: dict[bytes, bytes] = {}
        self._check_slots = asyncio.Semaphore(_CHECKS_AT_ONCE)
        self._waiting = 0
        self._watchers: dict[Callable[[], None], None] = {}
        self._users = node.image.users
        node.on_image(self._follow_image)
        keyring.on_change(self._follow_files)

    def allows(self, caller: Caller, action: Action, resource: Resource, name: str | None = "") -> bool:
        """The one decision. `name` is a topic's or a group's; None asks whether there is any such."""
        if not self.required:
            return True
        if caller.method is LoginMethod.MEMBER:
            return self._is_valid(caller)
        user = self._user_of(caller)
        return user is not None and (user is self._keyring.admin or user.may(action, resource, name))

    def denial(self, caller: Caller, action: Action, resource: Resource, name: str | None = "") -> Denied:
        """Why `allows` said no."""
        if not self._is_valid(caller):
            return Denied(Code.UNAUTHENTICATED, _ended(caller).message, resource)
        needed = describe(action, resource, name)
        message = f"user {caller.name!r} lacks {needed}: ask an administrator for it (`skidway permission grant`)"
        return Denied(Code.PERMISSION_DENIED, message, resource)

    async def authenticate(self, authorization: str | None) -> Caller:
        """From an Authorization header, gRPC's or HTTP's. Raises a `Fault`: UNAUTHENTICATED, or a retriable one."""
        if not self.required:
            return ANONYMOUS
        scheme, _, value = (authorization or "").strip().partition(" ")
        scheme, value = scheme.lower(), value.strip()
        if scheme == "bearer" and value.startswith(MEMBER_PREFIX):
            member = Caller("", LoginMethod.MEMBER, value.encode(errors="replace"))
            if not self._is_valid(member):
                raise _ended(member)
            return member
        if scheme == "bearer":
            key = self._fingerprint(b"proof " + value.encode(errors="replace"))
            return await self._verify_once(key, partial(self._by_proof, value))
        if scheme != "basic":
            raise _ended(ANONYMOUS)
        try:
            name, secret = base64.b64decode(value, validate=True).split(b":", 1)
            return await self.by_secret(name.decode(), secret)
        except ValueError:
            raise Fault(Code.UNAUTHENTICATED, "the credentials are malformed: send NAME:SECRET in base64") from None

    async def by_secret(self, name: str, secret: bytes) -> Caller:
        async def verify() -> tuple[Caller, float]:
            verifier, caller = self._verifier(name)
            if not await self._node.env.offload(partial(verifier.accepts, secret)):
                _put(self._wrong_secrets, key, caller.secret_id)
                raise self.wrong_secret(name)
            return caller, math.inf

        await self._await_current_users(name)
        key = self._fingerprint(b"secret %d %b%b" % (len(name.encode()), name.encode(), secret))
        # A client that is left running with an old secret would otherwise cost a hash for each retry.
        if key in self._wrong_secrets and self._wrong_secrets[key] == self._verifier(name)[1].secret_id:
            raise self.wrong_secret(name)
        return await self._verify_once(key, verify)

    async def by_certificate(self, name: str) -> Caller:
        """For the common name of a certificate that has been verified."""
        await self._await_current_users(name)
        caller = Caller(name, LoginMethod.CERTIFICATE)
        if not self._is_valid(caller):
            raise _ended(caller)
        return caller

    async def verifier(self, name: str, hash_name: str) -> tuple[Verifier, Caller]:
        """For SCRAM: what to check the client against, and who it is if it passes."""
        await self._await_current_users(name)
        return self._verifier(name, hash_name)

    async def confirm(self, caller: Caller) -> None:
        """Before each request of a lasting login. Raises if it has ended, or this node may have missed a change."""
        if caller.method in (LoginMethod.SECRET, LoginMethod.CERTIFICATE):
            await self._await_current_users(caller.name)
        self.check_login(caller)

    def check_login(self, caller: Caller) -> None:
        if self.required and not self._is_valid(caller):
            raise _ended(caller)

    def watch(self, watcher: Callable[[], None]) -> Callable[[], None]:
        """Call `watcher` whenever a decision may have changed, until the function returned is called."""
        self._watchers[watcher] = None
        return lambda: self._watchers.pop(watcher)

    def wrong_secret(self, name: str) -> Fault:
        # A name that is nobody's may be a secret typed in the wrong place, so it stays out of the log.
        return LoginFailed("the user name or the secret is wrong", name if self._user(name) else "")

    def _user(self, name: str) -> User | None:
        return self._keyring.admin if name == ADMIN else self._node.image.users.get(name)

    def _user_of(self, caller: Caller) -> User | None:
        user = self._user(caller.name)
        if user is None:
            return None
        if caller.method is LoginMethod.CERTIFICATE:
            return user if user.certificate else None
        return user if caller.method is LoginMethod.SECRET and caller.secret_id in user.secret_ids else None

    def _is_valid(self, caller: Caller) -> bool:
        if caller.method is LoginMethod.MEMBER:
            return any(hmac.compare_digest(caller.secret_id, token.encode()) for token in self._keyring.member_tokens)
        return self._user_of(caller) is not None

    def _verifier(self, name: str, hash_name: str | None = None) -> tuple[Verifier, Caller]:
        """The user's verifier of this hash or, without one, the first.

        An unknown name gets one that nothing matches, so that a reply does not tell which names exist.
        """
        user = self._user(name)
        for verifier in user.verifiers if user else ():
            if hash_name in (None, verifier.hash):
                return verifier, Caller(name, LoginMethod.SECRET, verifier.stored_key)
        hash_name = hash_name or HASHES[0]
        key = secrets.token_bytes(hashlib.new(hash_name).digest_size)
        return Verifier(hash_name, self._keyring.salt_for(name), ITERATIONS, key, key), ANONYMOUS

    async def _by_proof(self, token: str) -> tuple[Caller, float]:
        def verify() -> tuple[Caller, float]:
            from skidway.wire import proof  # Slow to import, and many clusters never need it.

            if self.tls is None:
                raise RuntimeError("authentication is on without TLS")
            proven = proof.verify(token, self.tls.material.ca, self._node.env.wall_ms() / 1000)
            if not self.tls.material.is_valid_for(proven.host):
                raise Fault(Code.UNAUTHENTICATED, "the client's proof is for another host: set aud to the one dialled")
            return Caller(proven.name, LoginMethod.CERTIFICATE), proven.expires_at

        return await self._node.env.offload(verify)

    def _fingerprint(self, credential: bytes) -> bytes:
        """What the caches keep in the place of a credential, so that memory holds no secret."""
        return hashlib.blake2b(credential, key=self._pepper, digest_size=32).digest()

    async def _verify_once(self, key: bytes, verify: Callable[[], Awaitable[tuple[Caller, float]]]) -> Caller:
        """The slow check is made once for each credential, not for each call."""
        caller = self._cached(key)
        if caller is None:
            if self._waiting >= _MAX_WAITING_CHECKS:
                raise Fault(Code.UNAVAILABLE, f"node {self._node.node_id} has too many logins to check: try again")
            self._waiting += 1
            try:
                async with self._check_slots:
                    caller = self._cached(key)
                    if caller is None:
                        caller, until = await verify()
                        _put(self._logins, key, (caller, until))
            finally:
                self._waiting -= 1
        return await self.by_certificate(caller.name) if caller.method is LoginMethod.CERTIFICATE else caller

    def _cached(self, key: bytes) -> Caller | None:
        caller, until = self._logins.get(key, (ANONYMOUS, 0.0))
        current = caller.method is LoginMethod.CERTIFICATE or self._is_valid(caller)
        return caller if current and self._node.env.wall_ms() / 1000 < until else None

    async def _await_current_users(self, name: str) -> None:
        """Old metadata may still grant what has been revoked. The administrator from a file needs none."""
        membership, now = self._node.membership, self._node.env.now

        def is_current() -> bool:
            return membership.epoch > 0 and membership.has_lease

        if name != ADMIN and not await membership.changed.until(is_current, now() + _CATCH_UP_SECONDS):
            raise Fault(
                Code.UNAVAILABLE,
                f"node {self._node.node_id} is out of touch with its cluster, so it cannot check users: try another",
            )

    def _follow_image(self) -> None:
        before, self._users = self._users, self._node.image.users
        if before is not self._users and before != self._users:
            self._notify()

    def _follow_files(self) -> None:
        self._logins.clear()  # The CA may be another.
        self._notify()

    def _notify(self) -> None:
        for watcher in list(self._watchers):
            watcher()


def _put(table: dict[bytes, _T], key: bytes, value: _T) -> None:
    table[key] = value
    if len(table) > _REMEMBERED_LOGINS:
        del table[next(iter(table))]


def _ended(caller: Caller) -> LoginFailed:
    name = repr(caller.name[:100])
    messages = {
        LoginMethod.NONE: "this cluster needs authentication: give a user name and secret, or a client certificate",
        LoginMethod.SECRET: f"user {name} has been deleted, or has a new secret: log in again",
        LoginMethod.CERTIFICATE: f"no user {name} may log in by certificate: see `skidway user create --certificate`",
        LoginMethod.MEMBER: "the cluster secret is wrong: give every node the same --cluster-secret-file",
    }
    return LoginFailed(messages[caller.method], caller.name)
