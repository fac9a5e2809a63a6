"""The memory budget admits in order, keeps room for small work, and takes memory back from stalled clients only."""

import asyncio
import threading

import pytest

from skidway.broker.node import memory
from skidway.broker.node.memory import SMALL_BYTES, MemoryBudget
from skidway.broker.node.pacing import ITEMS_PER_TURN, LimitedOffload, paced, paced_map

MIB = 1024 * 1024


def in_loop(test):
    return lambda: asyncio.run(asyncio.wait_for(test(MemoryBudget(1, 64 * MIB)), 30))


def after(seconds):
    return asyncio.get_running_loop().time() + seconds


async def turns(count=20):
    for _ in range(count):
        await asyncio.sleep(0)


@in_loop
async def test_a_full_pool_leaves_the_others_free_and_still_admits_a_bounded_amount_of_small_work(budget):
    assert sum(pool.limit_bytes for pool in budget.pools) == 64 * MIB
    with budget.replies.reserve(500 * MIB):
        assert [pool.has_room() for pool in budget.pools] == [True, False, True]
        small = []
        while budget.replies.has_room(SMALL_BYTES):
            small.append(budget.replies.reserve(SMALL_BYTES))
        assert len(small) * SMALL_BYTES == 3 * MIB
        assert "24 MiB of replies" in budget.replies.refusal().message
    for reservation in small:
        reservation.release()
    assert budget.replies.used_bytes == 0


@in_loop
async def test_waiters_are_admitted_in_order_and_only_as_far_as_there_is_room(budget):
    pool, admitted = budget.requests, {}
    full = pool.reserve(32 * MIB)

    async def take(number):
        assert await pool.wait_for_room(after(30))
        admitted[number] = pool.reserve(15 * MIB)

    tasks = [asyncio.create_task(take(number)) for number in range(5)]
    await turns()
    assert not await pool.wait_for_room(after(0))
    tasks[0].cancel()
    full.release()
    await turns()
    assert list(admitted) == [1, 2]
    admitted[1].release()
    await turns()
    assert list(admitted) == [1, 2, 3]
    tasks[4].cancel()


@in_loop
async def test_stalled_clients_lose_their_memory_oldest_first_and_only_when_it_is_needed(budget):
    pool = budget.replies
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "STALL_SECONDS", 1000)
        held = [pool.reserve(6 * MIB) for _ in range(4)]
        for reservation in (*held, held[0]):  # The first has made progress since.
            reservation.reclaim_with(reservation.release)
        pool.refusal()
        assert pool.reclaims == 0
        patch.setattr(memory, "STALL_SECONDS", 0)
        await turns()
        assert pool.reclaims == 0
        assert await pool.wait_for_room(after(30))
    assert [reservation.size >> 20 for reservation in held] == [6, 0, 0, 6]


@in_loop
async def test_replies_that_nobody_admitted_cannot_run_far_over_the_limit(budget):
    for _ in range(100):
        reservation = budget.replies.reserve(4 * MIB)
        reservation.reclaim_with(reservation.release)
        assert reservation.size
        assert budget.replies.used_bytes <= (30 + 4) * MIB


@in_loop
async def test_a_long_loop_gives_way_and_a_short_one_does_not(_):
    for count, gives_way in [(ITEMS_PER_TURN, False), (ITEMS_PER_TURN + 1, True)]:
        other = asyncio.create_task(turns(0))
        assert await paced_map(str, range(count)) == list(map(str, range(count)))
        assert other.done() == gives_way
        other = asyncio.create_task(turns(0))
        assert [item async for item in paced(range(count))] == list(range(count))
        assert other.done() == gives_way


@in_loop
async def test_a_thread_stays_counted_when_its_caller_leaves(_):
    finish, begun = threading.Event(), []

    def offload(work):
        begun.append(work)
        return asyncio.to_thread(work)

    limited = LimitedOffload(offload)
    calls = [asyncio.create_task(limited(finish.wait)) for _ in range(3)]
    await turns()
    calls[0].cancel()
    await turns()
    started = len(begun)
    finish.set()
    assert (started, await calls[2]) == (2, True)
