"""The permission checks that operations make. Every refusal reaches the audit log; leaving a name out of a listing
is not a refusal."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from skidway.broker.node.pacing import Pacer, paced
from skidway.broker.operations.audit import AuditLog
from skidway.broker.security.caller import Caller, LoginMethod
from skidway.broker.security.guard import Guard
from skidway.coordinator.metadata.access import Action, Resource
from skidway.wire.errors import Code, Fault


class Authorizer:
    def __init__(self, guard: Guard, audit: AuditLog) -> None:
        self._guard = guard
        self._audit = audit
        self.allows = guard.allows

    def sees_topic(self, caller: Caller, topic: str) -> bool:
        return self.allows(caller, Action.DESCRIBE, Resource.TOPIC, topic)

    def denial(self, caller: Caller, action: Action, resource: Resource, name: str | None = "") -> Fault | None:
        """`name` is a topic's or a group's. None asks whether the caller may do this to any at all."""
        if self.allows(caller, action, resource, name):
            return None
        denied = self._guard.denial(caller, action, resource, name)
        self._audit.refused(caller, denied)
        return denied

    def check(self, caller: Caller, action: Action, resource: Resource, name: str | None = "") -> None:
        if (denied := self.denial(caller, action, resource, name)) is not None:
            raise denied

    async def check_topics(self, caller: Caller, action: Action, topics: Iterable[str]) -> None:
        """For a request that fails whole if one of its topics is denied."""
        if self._guard.required:
            async for topic in paced(topics):
                self.check(caller, action, Resource.TOPIC, topic)

    async def topic_denials(self, caller: Caller, action: Action, topics: Iterable[str]) -> dict[int, Fault]:
        """For a request whose parts fail one by one. By index; a name is judged once, however often it is repeated."""
        if not self._guard.required:
            return {}
        verdicts: dict[str, Fault | None] = {}
        denials, pacer = {}, Pacer()
        for index, name in enumerate(topics):
            if pacer.spend():
                await pacer.give_way()
            if name not in verdicts:
                verdicts[name] = self.denial(caller, action, Resource.TOPIC, name)
            if (denied := verdicts[name]) is not None:
                denials[index] = denied
        return denials

    def check_member(self, caller: Caller, call: str) -> None:
        """No permission makes a user a node, not even admin on the cluster."""
        if self._guard.required and not (
            caller.method is LoginMethod.MEMBER and self.allows(caller, Action.ADMIN, Resource.CLUSTER)
        ):
            denied = Fault(Code.PERMISSION_DENIED, f"only the cluster's own nodes may call {call}")
            self._audit.refused(caller, denied)
            raise denied

    @contextmanager
    def enforcing(self, check: Callable[[], None]) -> Iterator[None]:
        """Runs `check` now and whenever users change. If it raises a `Fault`, the block is interrupted with it."""
        task, faults = asyncio.current_task(), list[Fault]()
        if task is None:
            raise RuntimeError("only a task can be interrupted")

        def check_again() -> None:
            try:
                check()
            except Fault as fault:
                if not faults:
                    faults.append(fault)
                    task.cancel()

        check()
        unwatch = self._guard.watch(check_again)
        try:
            yield
        except asyncio.CancelledError:
            if not faults or task.uncancel():
                raise
            raise faults[0] from None
        finally:
            unwatch()
