import asyncio

import anyio
import pytest

from fanjoin.dispatch.concurrency import Nursery, shielded
from support.runs import now


async def tidy_worker(log, name="worker"):
    try:
        await asyncio.sleep(100)
    finally:
        await asyncio.sleep(2)
        log.append(name)


async def test_stopping_waits_for_clean_up_however_often_the_owner_is_cancelled():
    log = []

    async def owner():
        async with Nursery() as nursery:
            await asyncio.wait([nursery.spawn(tidy_worker(log))])

    task, began = asyncio.create_task(owner()), now()
    for _ in range(3):
        await asyncio.sleep(0.5)
        task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (log, now() - began) == (["worker"], pytest.approx(2.5))


async def test_an_anyio_scope_does_not_abort_the_clean_up():
    log = []
    with anyio.move_on_after(1) as scope:
        async with Nursery() as nursery:
            await asyncio.wait([nursery.spawn(tidy_worker(log))])
    assert (scope.cancelled_caught, log) == (True, ["worker"])


async def test_a_parent_stops_a_crew_that_its_owner_forgot():
    log = []
    async with Nursery() as parent:
        Nursery(parent).spawn(tidy_worker(log, "orphan"))
        await asyncio.sleep(1)
    assert log == ["orphan"]


async def test_a_stopped_crew_starts_nothing():
    nursery = Nursery()
    await nursery.stop()
    with pytest.raises(asyncio.CancelledError):
        nursery.spawn(asyncio.sleep(1))


async def test_shielded_work_ends_before_the_cancellation_is_raised():
    began = now()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1):
            await shielded(asyncio.sleep(5))
    assert now() - began == pytest.approx(5)


@pytest.mark.parametrize("kind", ["eager", "lazy"])
async def test_a_task_factory_is_used_but_cannot_start_work_before_spawn_returns(kind):
    if kind == "eager" and not hasattr(asyncio, "eager_task_factory"):
        pytest.skip("needs Python 3.12")
    made, log, loop = [], [], asyncio.get_running_loop()

    def factory(loop, work, **options):
        made.append(
            asyncio.Task(work, loop=loop, **options, **({"eager_start": True} if kind == "eager" else {}))
        )
        return made[-1]

    async def work(name):
        log.append(name)

    usual = loop.get_task_factory()
    loop.set_task_factory(factory)
    async with Nursery() as nursery:
        kept, dropped = nursery.spawn(work("kept")), nursery.spawn(work("dropped"))
        loop.set_task_factory(usual)
        log.append("spawned")
        dropped.cancel()
        await kept
    assert (log, made) == (["spawned", "kept"], [kept, dropped])
