import asyncio
import math

import pytest

from fanjoin.dispatch.deadline import Deadline
from support.runs import now


async def pause(deadline, start, seconds):
    await asyncio.sleep(start)
    with deadline.paused():
        await asyncio.sleep(seconds)


async def expiry(deadline):
    with pytest.raises(TimeoutError):
        async with deadline:
            await asyncio.sleep(1000)
    assert deadline.expired
    return now()


async def test_overlapping_pauses_count_once():
    deadline = Deadline(10)
    ended, *_ = await asyncio.gather(expiry(deadline), pause(deadline, 1, 4), pause(deadline, 3, 4))
    assert ended == 16


async def test_a_pause_reaches_inner_deadlines_and_not_outer_ones():
    outer = Deadline(20)
    inner = Deadline(5, middle := Deadline(math.inf, outer))
    async with middle:
        ended = await asyncio.gather(expiry(outer), expiry(inner), pause(outer, 1, 2), pause(inner, 4, 3))
    assert ended[:2] == [22, 10]


async def test_one_that_begins_during_an_outer_pause_stands_still():
    async with Deadline(100) as outer:
        pausing = asyncio.create_task(pause(outer, 0, 7))
        await asyncio.sleep(2)
        assert await expiry(Deadline(1, outer)) == 8
        await pausing


async def test_time_runs_only_within_the_block():
    deadline = Deadline(10)
    deadline.shorten(3)
    await asyncio.sleep(5)
    async with deadline:
        await asyncio.sleep(2)
    await pause(deadline, 1, 1)
    assert (deadline.left, deadline.expired) == (5, False)
