"""Sync tools when threads are short, stuck, or left behind by a fork."""

import asyncio
import os
import subprocess
import sys
import threading

import pytest

from fanjoin import Budget, Compiler, Kernel, Limits, tool
from fanjoin.kernel.tasks import threads
from support import real_time
from support.models import Scripted
from support.runs import states

pytestmark = real_time


class Service:
    """A blocking service that answers nobody until it is opened."""

    def __init__(self):
        self.opened, self.calls = threading.Event(), []

    def fetch(self, name: str):
        self.calls.append(name)
        self.opened.wait(30)
        return name

    async def hold_every_thread(self):
        held = start('1. fetch("a")\n2. fetch("b")', self.fetch)
        await until(lambda: len(self.calls) == 2)
        return held


class PassThrough:
    async def around_tool(self, task, context, call):
        return await call()


@pytest.fixture
async def service(monkeypatch):
    monkeypatch.setattr(threads, "THREADS_PER_TOOL", 2)
    monkeypatch.setattr(threads, "_pool", threads._Pool())
    yield (service := Service())
    service.opened.set()
    threads._pool.executor.shutdown()
    assert not threads.threads_at_work()


def start(plan, *tools, hooks=(), **options):
    kernel = Kernel(Compiler(examples=()), model=Scripted(plan, "Finish(done)"), tools=tools, hooks=hooks)
    return asyncio.create_task(kernel.run("?", **options))


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


def is_anyone_waiting():
    return bool(threads._pool._allowances["fetch"].waiters)


@pytest.mark.slow
@pytest.mark.parametrize("hooks", [(), (PassThrough(),)], ids=["plain", "hooked"])
@pytest.mark.parametrize("effect", ["read", "write"])
async def test_a_call_starts_only_once_it_has_a_thread(service, effect, hooks):
    held = await service.hold_every_thread()
    late = start('1. fetch("c")', tool(service.fetch, effect=effect, timeout=1), hooks=hooks)
    await until(is_anyone_waiting)
    await asyncio.sleep(1.1)
    service.opened.set()
    (task,) = (await late).tasks
    assert (task.state, task.started - task.ready > 1, states(await held)) == ("done", True, ["done"] * 2)


async def test_a_hedge_neither_counts_the_wait_for_a_thread_nor_waits_for_one(service):
    hedged = tool(service.fetch, effect="read", hedge=1.0)
    for _ in range(20):
        hedged.hedging.observe(0.001)
    first = start('1. fetch("a")', service.fetch)
    await until(lambda: service.calls)
    second = start('1. fetch("b")', hedged)
    await until(lambda: len(service.calls) == 2)
    third = start('1. fetch("c")', hedged)
    await until(is_anyone_waiting)
    await asyncio.sleep(0.02)
    assert (len(threads._pool._allowances["fetch"].waiters), hedged.hedging.saved) == (1, 10)
    service.opened.set()
    await asyncio.gather(first, second, third)
    assert service.calls.count("b") == 1


async def test_a_write_that_is_stopped_while_it_waits_never_runs_and_frees_its_quota(service):
    held, limits = await service.hold_every_thread(), Limits(concurrency=1)
    write = tool(service.fetch, effect="write", limits=limits)
    (task,) = (await start('1. fetch("c")', write, budget=Budget(seconds=0.05))).tasks
    service.opened.set()
    await held
    assert (task.state, task.started, limits.stats().in_flight) == ("cancelled", None, 0)
    assert "c" not in service.calls


async def test_a_guard_is_asked_again_after_a_wait_for_a_thread(service):
    held = await service.hold_every_thread()
    late = start('1. fetch("c")', tool(service.fetch, guard=lambda *_: not service.opened.is_set()))
    await until(is_anyone_waiting)
    service.opened.set()
    assert (states(await late), states(await held)) == (["rejected"], ["done"] * 2)


async def test_a_hung_tool_fails_its_own_later_calls_and_no_other_tool_s(service):
    await start('1. fetch("a")\n2. fetch("b")', tool(service.fetch, timeout=0.01))
    write, other = tool(service.fetch, effect="write", timeout=0.01), tool(lambda: 1, name="other")
    (refused,), (done,) = (
        (await start('1. fetch("c")', write)).tasks,
        (await start("1. other()", other)).tasks,
    )
    assert (refused.state, refused.cause, refused.started, done.state) == ("failed", "quota", None, "done")
    assert "threads are stuck" in refused.error


async def test_a_write_for_which_the_system_has_no_thread_fails_and_does_not_run_later(service, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert states(await start('1. fetch("a")', tool(service.fetch, effect="write"))) == ["failed"]
    service.opened.set()
    await start('1. fetch("b")', service.fetch)
    assert service.calls == ["b"]


FORKING = """
import asyncio, os
from fanjoin import Budget, Kernel
from fanjoin.adapters import FunctionModel

def pid(): return os.getpid()
async def planner(run, question): return await run.call(pid)
async def unused(request): yield ""
kernel = Kernel(planner, model=FunctionModel(unused), tools=[pid], budget=Budget(seconds=10))
def works(): return asyncio.run(kernel.run("?")).answer == os.getpid()

assert works()
if not os.fork():
    os._exit(not works())
assert os.wait()[1] == 0 and works()
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_sync_tools_work_in_a_process_that_forked_after_using_one():
    assert subprocess.run([sys.executable, "-c", FORKING], timeout=60).returncode == 0


async def test_an_urgent_call_gets_the_next_thread(service):
    held, runs = await service.hold_every_thread(), []
    for priority, name in enumerate(("batch", "urgent")):
        runs.append(start(f'1. fetch("{name}")', service.fetch, priority=priority))
        await until(lambda: len(threads._pool._allowances["fetch"].waiters) == len(runs))
    assert threads._pool._allowances["fetch"].waiters.first().priority == 1
    service.opened.set()
    await asyncio.gather(held, *runs)
