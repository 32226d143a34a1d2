"""Running things, and checking that nothing is left running."""

import asyncio
from contextlib import contextmanager

from fanjoin import Compiler, Kernel
from support.models import Scripted


def now():
    return asyncio.get_running_loop().time()


@contextmanager
def nothing_left_running():
    before = asyncio.all_tasks()
    yield
    assert asyncio.all_tasks() <= before


async def ask(run, question):
    """The least planner: one model call."""
    return await run.ask(question)


async def solve(planner, model=None, tools=(), question="A question?", **options):
    with nothing_left_running():
        async with Kernel(planner, model=model or Scripted("A reply."), tools=tools) as kernel:
            result = await kernel.run(question, **options)
            assert not getattr(model, "open_streams", 0)
    return result


async def run_plan(plan, tools, **options):
    """Run one reply of the compiler's planner, under a joiner that is always content."""
    return await solve(Compiler(), Scripted(plan, "Finish(done)"), tools, **options)


def states(result):
    return [task.state for task in result.tasks]


def starts(result):
    return [task.started for task in result.tasks]
