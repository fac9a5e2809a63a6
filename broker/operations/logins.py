"""The ways in which a front end gets a `Caller`. A login that fails goes into the audit log."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from skidway.broker.operations.audit import AuditLog
from skidway.broker.operations.authorizer import Authorizer
from skidway.broker.security.caller import Caller, Origin
from skidway.broker.security.guard import Guard, LoginFailed
from skidway.broker.security.sasl import MECHANISMS, SaslExchange
from skidway.wire.errors import Code, Fault

SASL_MECHANISMS = MECHANISMS


class Logins:
    def __init__(self, guard: Guard, audit: AuditLog, authorizer: Authorizer) -> None:
        self.required = guard.required
        self._guard = guard
        self._audit = audit
        self._authorizer = authorizer

    async def verify_header(self, authorization: str | None) -> Caller | Fault:
        """Pass the result to `admit`. These are two steps as gRPC shows a call's headers before it shows its origin."""
        try:
            return await self._guard.authenticate(authorization)
        except Fault as fault:
            return fault

    def admit(self, verified: Caller | Fault, origin: Origin) -> Caller:
        if isinstance(verified, Caller):
            return verified._replace(origin=origin)
        with _audited(self._audit, Caller(origin=origin)):
            raise verified

    async def by_certificate(self, name: str, origin: Origin) -> Caller:
        """For the common name of a certificate that a TLS handshake has verified."""
        with _audited(self._audit, Caller(origin=origin)):
            return self.admit(await self._guard.by_certificate(name), origin)

    def by_sasl(self, mechanism: str, origin: Origin) -> SaslLogin:
        return SaslLogin(SaslExchange(self._guard, mechanism), self._audit, origin)

    async def confirm(self, caller: Caller) -> None:
        """Before each request of a lasting login. Raises if it has ended, or this node may have missed a change."""
        try:
            await self._guard.confirm(caller)
        except LoginFailed as fault:
            self._audit.refused(caller, fault)
            raise

    def while_logged_in(self, caller: Caller) -> AbstractContextManager[None]:
        """Interrupts the block with a `Fault` as soon as the user is deleted or its secret is changed."""

        def check() -> None:
            with _audited(self._audit, caller):
                self._guard.check_login(caller)

        return self._authorizer.enforcing(check)


class SaslLogin:
    def __init__(self, exchange: SaslExchange, audit: AuditLog, origin: Origin) -> None:
        self.caller = Caller(origin=origin)
        """Anonymous until a step completes the login."""
        self._exchange = exchange
        self._audit = audit

    async def step(self, message: bytes) -> bytes:
        """The reply to the client's message. After a `Fault` the login is over."""
        with _audited(self._audit, self.caller):
            reply = await self._exchange.step(message)
        if self._exchange.caller is not None:
            self.caller = self._exchange.caller._replace(origin=self.caller.origin)
        return reply


@contextmanager
def _audited(audit: AuditLog, caller: Caller) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        if fault.code is Code.UNAUTHENTICATED:
            audit.refused(caller._replace(name=fault.user) if isinstance(fault, LoginFailed) else caller, fault)
        raise
