"""For stories about a queue. Its worker asks through node 1, which no story harms."""

from __future__ import annotations

from skidway.coordinator.metadata.internal_topics import QUEUES_TOPIC
from skidway.coordinator.queues import Budgets
from skidway.v1 import queue_pb2 as pb
from tests.simulation.cluster import Cluster
from tests.simulation.queues.checker import DEAD_LETTERS, QUEUE, QueueChecker
from tests.simulation.queues.clients import PollingWorker, ask, make_tasks
from tests.simulation.queues.workload import check_drained, create_queue
from tests.simulation.story import CONTROLLER, Actor, new_partition


async def new_queue(cluster: Cluster, *, state_on=(4, 3, 2), page_offsets: int = 4, **settings) -> Stage:
    """On a new topic "t"."""
    t, places = await new_partition(cluster), {"state_on": state_on, "letters_on": (3, 2, CONTROLLER)}
    stage = Stage(cluster, t, await create_queue(cluster, Budgets(page_offsets), ["t"], **places, **settings))
    for actor in (stage.state, stage.dead):
        await actor.in_sync(*actor.replicas)
    return stage


def offsets(leases) -> list[int]:
    return [offset for lease in leases for offset in lease.offsets]


class Stage:
    def __init__(self, cluster: Cluster, t: Actor, checker: QueueChecker) -> None:
        self.t, self.checker, self._cluster = t, checker, cluster
        self.state, self.dead = (
            Actor(cluster, cluster.checker.ledgers[cluster.checker.image.topics[name].id, 0], -1)
            for name in (QUEUES_TOPIC, DEAD_LETTERS)
        )
        """The leader of `state` is the dispatcher."""

    async def write(self, *keys: bytes | None, delay: float | None = None) -> None:
        await self.t.write(make_tasks(self._cluster, self.checker, self.t.ledger, [(key, delay) for key in keys]))

    async def take(self, count: int = 100, wait: float = 0.5, worker: str = "w", seconds: float = 20):
        """The leases, or the error."""
        request = pb.TakeRequest(worker={"queue": QUEUE, "id": worker}, max_records=count, max_wait_ms=int(wait * 1000))
        answer = await self._cluster.client.call(CONTROLLER, ask("take", request, seconds), seconds)
        return answer if isinstance(answer, Exception) else list(answer.leases)

    async def settle(self, lease, outcome=pb.OUTCOME_ACKNOWLEDGE, only=None, delay_ms=None, seconds: float = 20):
        """What was stale, or the error."""
        request = pb.SettleRequest(
            queue=QUEUE, verdicts=[self.checker.verdict(lease, only or lease.offsets, outcome, delay_ms)]
        )
        answer = await self._cluster.client.call(CONTROLLER, ask("settle", request, seconds), seconds)
        if isinstance(answer, Exception):
            return answer
        self.checker.confirmed(request.verdicts, answer.stale)
        return list(answer.stale)

    async def fail_over(self) -> None:
        dispatcher = self.state.leader
        dispatcher.kill()
        await self._cluster.until(lambda: self.state.leader not in (None, dispatcher))
        dispatcher.start()

    async def drain(self) -> None:
        """Ends the faults, and has a worker finish the rest."""
        await self._cluster.recover()
        worker = PollingWorker(self._cluster, self.checker)
        worker.restless = False
        working = self._cluster.spawn(worker.run())
        await check_drained(self._cluster, self.checker)
        working.cancel()
