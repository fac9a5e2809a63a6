"""Drives one shard of queues, in rounds.

A round gives the shard the events that have gathered, lets it lease records, and stores all that as one write. Only
once the write is replicated does anything leave: an answer, a lease or a dead letter. So a dispatcher that has been
replaced delivers nothing, and its successor has forgotten nothing that anybody was told.
"""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from skidway.broker.gateway.forwarding.partitions import Batch, PartitionRouter
from skidway.broker.gateway.queues.fetchers import Fetchers
from skidway.broker.node.node import Node
from skidway.broker.node.runtime import ActiveShard
from skidway.broker.node.waiting import Signal, StreamTasks
from skidway.broker.node.writes import Acks
from skidway.coordinator.queues import Allowance, Demand, Grant, Letters, Moment, Orders, Queue, QueueShard, TopicInfo
from skidway.wire.errors import Code, Fault

ROUND_COST = 10_000
"""What the events of one round may cost together. The unit is about a microsecond."""

_EVENT_COST = 20
_CONTACT_SECONDS = 1.0
_LETTER_SECONDS = 10.0
_BUILT_INLINE_BYTES = 256 * 1024

_T = TypeVar("_T")


@dataclass(slots=True)
class _Call:
    event: Callable[[Moment], Any]
    cost: int
    answer: asyncio.Future[Any]
    is_question: bool
    """Somebody outside is told the answer, which must therefore wait for replication."""
    newest: bool
    came_at: float
    result: Any = None


class Deliveries:
    """The replicated grants of one demand, until they go into a reply."""

    def __init__(self, node: Node, demand: Demand) -> None:
        self.demand = demand
        self.queue: Queue | None = None
        self.grants: list[Grant] = []
        self.fault: Fault | None = None
        self.changed = Signal()
        self._memory = node.memory.replies.reserve()

    def add(self, grant: Grant) -> None:
        self.grants.append(grant)
        self._memory.resize(self._memory.size + len(grant.batches))
        self.changed.notify()

    def pop_all(self) -> list[Grant]:
        grants, self.grants = self.grants, []
        self._memory.release()
        return grants

    def fail(self, fault: Fault) -> None:
        self.fault = self.fault or fault
        self.changed.notify()


class Dispatcher:
    """An event is a function of the time, which may use `shard`. Nothing else may change the shard."""

    def __init__(
        self,
        node: Node,
        router: PartitionRouter,
        shard: QueueShard,
        active: ActiveShard[QueueShard],
        topics: Callable[[], Mapping[str, TopicInfo]],
    ) -> None:
        self.node = node
        self.shard = shard
        self.is_loaded = False
        self._router = router
        self._active = active
        self._topics = topics
        self._followed: Mapping[str, TopicInfo] = {}
        self._inbox: deque[_Call] = deque()
        self._in_round: list[_Call] = []
        self._deliveries: dict[Demand, Deliveries] = {}
        self._tasks = StreamTasks()
        self._fetchers = Fetchers(node, router, self._tasks, self._absorb)
        self._woken = Signal()
        self._is_woken = False
        self._end: Fault | None = None

    # For the requests.

    def submit(
        self, event: Callable[[Moment], _T], cost: int = 0, *, newest: bool = False, is_question: bool = True
    ) -> asyncio.Future[_T | Fault]:
        """Events run in the order of their coming. With `newest`, the answer proves that no other dispatcher exists."""
        answer: asyncio.Future[_T | Fault] = asyncio.get_running_loop().create_future()
        if self._end is not None:
            answer.set_result(self._end)
        else:
            self._inbox.append(_Call(event, cost + _EVENT_COST, answer, is_question, newest, self.node.env.now()))
            self.wake()
        return answer

    async def ask(self, event: Callable[[Moment], _T], deadline: float, cost: int = 0, *, newest: bool = False) -> _T:
        return await self.answer_to(self.submit(event, cost, newest=newest), deadline)

    async def answer_to(self, answer: asyncio.Future[_T | Fault], deadline: float) -> _T:
        try:
            async with asyncio.timeout_at(deadline):
                result = await answer
        except TimeoutError:
            raise Fault(
                Code.TIMED_OUT,
                "the queue's state was not replicated in time: the call may still take effect; see `skidway cluster "
                "status`, and try again",
            ) from None
        if isinstance(result, Fault):
            raise Fault(result.code, result.message)  # One exception raised many times would collect every traceback.
        return result

    def open(self, name: str, deliveries: Deliveries) -> Queue:
        """Within an event."""
        queue = self.shard.touch(self.shard.find(name))
        queue.open(deliveries.demand)
        deliveries.queue, self._deliveries[deliveries.demand] = queue, deliveries
        return queue

    def close(self, deliveries: Deliveries) -> None:
        """Within an event, so that no grant is on its way. Those that were never sent cost no attempt."""
        if self._deliveries.pop(deliveries.demand, None) is not None and deliveries.queue is not None:
            queue = self.shard.touch(deliveries.queue)
            queue.close(deliveries.demand)
            queue.release(grant.lease_id for grant in deliveries.pop_all())

    def wake(self) -> None:
        self._is_woken = True
        self._woken.notify()

    # Rounds.

    async def run(self) -> None:
        try:
            self._followed = self._topics()
            for _ in self.shard.load(self._followed, self._moment()):
                await asyncio.sleep(0)
            self.is_loaded = True
            async with self._tasks:
                while await self._play_round():
                    await self._wait_for_work()
                await asyncio.Event().wait()  # The shard has failed, so this is about to be cancelled.
        finally:
            self._stop()

    def _moment(self) -> Moment:
        return Moment(self.node.env.now(), self.node.env.wall_ms(), self._inbox[0].came_at if self._inbox else math.inf)

    async def _wait_for_work(self) -> None:
        while True:
            now, due = self.node.env.now(), self.shard.advance_at()
            if self._is_woken or self._inbox or due <= now:
                return await asyncio.sleep(0)
            if await self._woken.wait(min(due, now + _CONTACT_SECONDS if self._deliveries else math.inf)):
                return
            if self._is_in_doubt() or self.node.env.now() >= due:
                return

    def _is_in_doubt(self) -> bool:
        """A node that is cut off would not hear that it was replaced, and its workers would wait there for ever."""
        return bool(self._deliveries) and self.node.membership.is_cut_off

    async def _play_round(self) -> bool:
        calls, cost, self._is_woken = self._in_round, 0, False
        while self._inbox and cost < ROUND_COST:
            calls.append(call := self._inbox.popleft())
            cost += call.cost
        orders = Orders()

        def play(shard: QueueShard) -> None:
            nonlocal orders
            orders = self._play(calls)

        try:
            newest = self._is_in_doubt() or any(call.newest for call in calls)
            if newest or any(call.is_question for call in calls):
                await self._active.decide(play, math.inf, newest=newest)
            else:
                self._active.apply(play)
            self._active.check()
            for read in orders.reads:
                self._fetchers.start(read)
            self._answer([call for call in calls if not call.is_question])
            await self._await_replication()
        except Fault:
            return False
        self._deliver(orders)
        self._answer(calls)
        self._in_round = []
        return True

    def _play(self, calls: list[_Call]) -> Orders:
        shard, now, replies = self.shard, self._moment(), self.node.memory.replies
        if (topics := self._topics()) is not self._followed:
            self._followed = topics
            shard.set_topics(topics)
        for call in calls:
            try:
                call.result = call.event(now)
            except Fault as fault:
                call.result = fault.with_traceback(None)
        if replies.has_room():
            return shard.advance(now, Allowance())
        replies.call_when_free(self._offer_again)
        return shard.advance(now, None)

    def _offer_again(self) -> None:
        for deliveries in self._deliveries.values():
            if deliveries.queue is not None:
                self.shard.touch(deliveries.queue)
        self.wake()

    async def _await_replication(self) -> None:
        while True:
            try:
                return await self._active.await_replication(self.node.env.now() + _CONTACT_SECONDS)
            except Fault:
                self._active.check()
            if self._is_in_doubt():
                message = f"node {self.node.node_id} is not in touch with its cluster: ask through another broker"
                for deliveries in self._deliveries.values():
                    deliveries.fail(Fault(Code.OUTCOME_UNKNOWN, message))

    def _answer(self, calls: list[_Call]) -> None:
        for call in calls:
            if not call.answer.done():
                call.answer.set_result(call.result)

    def _deliver(self, orders: Orders) -> None:
        self.shard.delivered(orders.grants, self.node.env.now())
        for grant in orders.grants:
            self._deliveries[grant.demand].add(grant)
        for demand, fault in orders.ended:
            if demand in self._deliveries:
                self._deliveries[demand].fail(fault)
        for letters in orders.letters:
            self._tasks.create_task(self._write_letters(self.shard.find(letters.queue), letters))

    def _stop(self) -> None:
        cause = self._active.failure or "it has changed"
        doubt = Fault(Code.OUTCOME_UNKNOWN, f"the queue's dispatcher has stopped ({cause}): try again")
        self._end = Fault(Code.NOT_COORDINATOR, doubt.message)
        for calls, fault in ((self._in_round, doubt), (list(self._inbox), self._end)):
            for call in calls:
                call.result = fault
            self._answer(calls)
        for deliveries in self._deliveries.values():
            deliveries.pop_all()
            deliveries.fail(doubt)
        self.node.memory.replies.cancel_call(self._offer_again)
        self.shard.close()

    # What a round sets going.

    async def _absorb(self, name: str, event: Callable[[Moment], bool], cost: int) -> bool:
        def absorb(now: Moment) -> bool:
            if (queue := self.shard.queues.get(name)) is not None:
                self.shard.touch(queue)
            return event(now)

        return await self.submit(absorb, cost, is_question=False) is True

    async def _write_letters(self, queue: Queue, letters: Letters) -> None:
        env, shard = self.node.env, self.shard
        try:
            build = partial(letters.build, env.wall_ms())
            is_large = sum(len(deaths.batches or b"") for deaths in letters.deaths) > _BUILT_INLINE_BYTES
            batch = Batch(letters.topic, letters.partition, await self.node.compute(build) if is_large else build())
            deadline = env.now() + _LETTER_SECONDS
            (write,) = await self._router.produce([batch], Acks.ALL, deadline)
            await write.wait(deadline)
        except Fault as error:
            fault = error
            self.submit(lambda now: shard.touch(queue).letters.failed(letters, fault, now.seconds), is_question=False)
        else:
            self.submit(lambda now: shard.touch(queue).letters_written(letters), is_question=False)
