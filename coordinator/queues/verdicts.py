"""How a lease ends: by its worker's verdicts, or by running out.

A verdict counts only for the records that a live lease still holds. For any other it changes nothing, so that a repeat
or a late verdict is harmless.
"""

from __future__ import annotations

from collections.abc import Iterable

from skidway.coordinator.queues.backlog import Backlog, Moment
from skidway.coordinator.queues.bitmaps import masks_of, offsets_of, span
from skidway.coordinator.queues.pages import SHORT_ERROR_BYTES, Page, Run, State, shortened
from skidway.coordinator.queues.partition import QueuePartition
from skidway.v1 import queue_pb2 as pb

_JITTER = 0.2
_GOLDEN_RATIO = 0.6180339887  # Its multiples spread evenly, so lease ids need no random source to be scattered.
_MOST_DOUBLINGS = 40
_FATAL_LEASES_KEPT = 1000


def settle(
    backlog: Backlog, partition: QueuePartition | None, verdict: pb.Verdict, worker_id: str, now: Moment
) -> pb.StaleVerdict | None:
    finished: list[int] = []
    lost: list[int] = []
    for base, mask in masks_of(verdict.offsets[:], backlog.budgets.page_offsets).items():
        page = None if partition is None else partition.pages.get(base)
        for lease in () if page is None else _leases_named(backlog, page, verdict.lease_id, worker_id):
            if held := mask & lease.mask:
                _carry_out(backlog, lease, held, verdict, now)
                mask ^= held
        if mask:
            done = 0 if partition is None else mask & span(-base, partition.cursor - base)
            if page is not None:
                dying = page.masks[State.DEAD] | page.masks[State.REMOVED]
                done &= ~page.unfinished | (0 if verdict.outcome == pb.OUTCOME_ACKNOWLEDGE else dying)
            if verdict.outcome == pb.OUTCOME_ACKNOWLEDGE:
                done &= ~backlog.fatal_leases.get(verdict.lease_id, 0)
            finished += offsets_of(done, base)
            lost += offsets_of(mask ^ done, base)
    if not (finished or lost):
        return None
    return pb.StaleVerdict(
        topic=verdict.topic, partition=verdict.partition, lease_id=verdict.lease_id, finished=finished, lost=lost
    )


def _leases_named(backlog: Backlog, page: Page, lease_id: int, worker_id: str) -> Iterable[Run]:
    if lease_id:
        lease = backlog.leases.get(lease_id)
        return (lease,) if lease is not None and lease.page is page else ()
    return [run for run in page.runs if run.worker_id == worker_id and run.state is State.LEASED]


def _carry_out(backlog: Backlog, lease: Run, mask: int, verdict: pb.Verdict, now: Moment) -> None:
    page, outcome = lease.page, verdict.outcome
    if outcome == pb.OUTCOME_EXTEND:
        extend(backlog, lease, now.seconds)
        return
    if outcome == pb.OUTCOME_RELEASE:
        release(backlog, lease, mask)
        return
    backlog.take(lease, mask)
    if outcome == pb.OUTCOME_ACKNOWLEDGE:
        backlog.events["acknowledged"] += mask.bit_count()
        page.partition.finish(page, mask)
    elif outcome == pb.OUTCOME_REJECT:
        backlog.events["rejected"] += mask.bit_count()
        page.kill(mask, State.DEAD, lease.attempts, verdict.error or "its worker rejected it")
        backlog.changed(page)
    else:
        backlog.events["retried"] += mask.bit_count()
        wait_ms = verdict.delay_ms if verdict.HasField("delay_ms") else None
        _retry(backlog, lease, mask, 0, wait_ms, verdict.error or "its worker asked for a retry", now)


def extend(backlog: Backlog, lease: Run, now: float) -> None:
    longest_ms = max(backlog.settings.max_lease_ms, lease.wait_ms)
    backlog.run_timers.set(lease, min(now + lease.wait_ms / 1000, lease.since + longest_ms / 1000))


def release(backlog: Backlog, lease: Run, mask: int) -> None:
    backlog.events["released"] += mask.bit_count()
    backlog.take(lease, mask)
    if lease.attempts > 1 or lease.isolation:
        backlog.make_due(lease.page.add(Run(lease.page, mask, State.DUE, lease.attempts - 1, lease.isolation)))
    backlog.changed(lease.page)


def time_out(backlog: Backlog, run: Run, now: Moment) -> None:
    """A lease has run out, or a wait for a retry is over."""
    if run.state is State.BACKING_OFF:
        backlog.make_due(run)
        backlog.refresh(run.page)
        return
    error = f"its lease ran out: worker {run.worker_id} crashed, froze, lost its connection or took too long"
    abandon(backlog, run, error, now)


def abandon(backlog: Backlog, lease: Run, error: str, now: Moment) -> None:
    """Any record that the worker held may have crashed it. Halving their company each time narrows down which."""
    company = backlog.holders[lease.worker_id].most_records
    backlog.events["expired"] += lease.mask.bit_count()
    backlog.take(lease, mask := lease.mask)
    if lease.attempts >= backlog.settings.attempts:
        if company > 1 and not lease.isolation:  # A last attempt that met a crash in company is made again, alone.
            backlog.make_due(lease.page.add(Run(lease.page, mask, State.DUE, lease.attempts - 1, isolation=1)))
            backlog.changed(lease.page)
            return
        backlog.fatal_leases[lease.lease_id] = mask
        if len(backlog.fatal_leases) > _FATAL_LEASES_KEPT:
            del backlog.fatal_leases[next(iter(backlog.fatal_leases))]
    _retry(backlog, lease, mask, max(1, min(lease.isolation or company, company) // 2), None, error, now)


def _retry(
    backlog: Backlog, lease: Run, mask: int, isolation: int, wait_ms: int | None, error: str, now: Moment
) -> None:
    page, settings = lease.page, backlog.settings
    if lease.attempts >= settings.attempts:
        page.kill(mask, State.DEAD, lease.attempts, error)
    else:
        if wait_ms is None:
            jitter = 1 + _JITTER * (lease.lease_id * _GOLDEN_RATIO % 1)
            doubled = settings.backoff_ms << min(lease.attempts - 1, _MOST_DOUBLINGS)
            wait_ms = min(settings.max_backoff_ms, round(doubled * jitter))
        run = Run(page, mask, State.BACKING_OFF, lease.attempts, isolation, shortened(error, SHORT_ERROR_BYTES))
        run.retry_ms, run.wait_ms = now.wall_ms + wait_ms, wait_ms
        backlog.run_timers.set(page.add(run), now.seconds + wait_ms / 1000)
    backlog.changed(page)
