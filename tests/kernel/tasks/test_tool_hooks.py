import asyncio

import pytest

from fanjoin import Budget, Compiler, Kernel, Limits, Throttled, ToolError, tool
from support.journals import Notebook
from support.models import Scripted
from support.runs import nothing_left_running, states
from support.tools import Workshop


class Around:
    def __init__(self, fn):
        self.around_tool = fn


class Cache:
    def __init__(self):
        self.values = {}

    async def around_tool(self, task, context, call):
        if (key := repr(task.args)) not in self.values:
            self.values[key] = await call()
        return self.values[key]


def kernel(plans, tools, *hooks, **options):
    hooks = [each if hasattr(each, "around_tool") else Around(each) for each in hooks]
    model = Scripted(*([plans] if isinstance(plans, str) else plans), "Finish(done)")
    return Kernel(Compiler(), model=model, tools=tools, hooks=hooks, **options)


async def run(plans, tools, *hooks, **options):
    with nothing_left_running():
        return await kernel(plans, tools, *hooks).run("?", **options)


async def test_the_first_hook_is_outermost_and_gives_the_value():
    def wrap(name):
        async def hook(task, context, call):
            return f"{name}:{task.tool}:{context}({await call()})"

        return hook

    result = await run('1. search("x")\n2. echo($1)', Workshop().tools, wrap("a"), wrap("b"), context="ada")
    assert result.tasks[0].value == result.tasks[1].args["value"] == "a:search:ada(b:search:ada(<x>))"


async def test_a_hook_sees_the_tool_s_exception_and_its_own_counts_as_the_tool_s():
    async def hook(task, context, call):
        try:
            return await call()
        except RuntimeError as error:
            raise ToolError(f"saw {type(error).__name__}") from None

    (task,) = (await run("1. boom()", Workshop().tools, hook)).tasks
    assert (task.state, task.cause, task.feedback) == ("failed", "tool_error", "saw RuntimeError")


@pytest.mark.parametrize("effect", ["read", "once", "write"])
async def test_it_wraps_each_attempt(effect):
    shop, seen = Workshop(), []

    async def hook(task, context, call):
        seen.append(task.path)
        if len(seen) == 1:
            raise Throttled(retry_after=2)
        return await call()

    (task,) = (await run('1. search("x")', [tool(shop.search, effect=effect, retries=1)], hook)).tasks
    assert (task.value, task.attempts, len(seen), len(shop.calls)) == ("<x>", 2, 2, 1)


async def test_it_cannot_change_the_arguments():
    async def hook(task, context, call):
        task.args["value"]["to"].append("eve")
        task.args["value"] = None
        task.state = "failed"
        return await call()

    async def inner(task, context, call):
        assert task.args == {"value": {"to": ["ada"]}}
        return await call()

    (task,) = (await run('1. echo({"to": ["ada"]})', Workshop().tools, hook, inner)).tasks
    assert (task.state, task.value, task.args) == ("done", {"to": ["ada"]}, {"value": {"to": ["ada"]}})


async def test_it_is_not_run_for_a_call_that_is_refused_or_replayed():
    shop, seen = Workshop(), []

    async def hook(task, context, call):
        seen.append(task.tool)
        return f"hooked {await call()}"

    tools = [shop.search, tool(shop.echo, approval=True), tool(shop.price, guard=lambda *_: False)]
    paused = kernel('1. search("x")\n2. echo($1)\n3. price()', tools, hook, journal=Notebook())
    (pending,) = (await paused.run("?", run_id="r")).pending
    result = await paused.resume("r", approve=[pending.id])
    assert (seen, result.tasks[1].value) == (["search", "echo"], "hooked hooked <x>")


async def test_a_cached_read_takes_nothing_from_its_quota_and_counts_against_the_budget():
    shop, limits = Workshop(), Limits(rpm=1)
    tools, cache = [tool(shop.search, effect="read", limits=limits)], Cache()
    await run('1. search("x")', tools, cache)
    plan = '1. search("x")\n2. search("x", after=[1])'
    result = await run(plan, tools, cache, budget=Budget(tool_calls=1))
    assert [(each.state, each.attempts, each.started) for each in result.tasks] == [
        ("done", 1, 0),
        ("rejected", 0, None),
    ]
    assert (len(shop.calls), limits.stats().admitted) == (1, 1)


async def test_each_call_of_a_read_waits_for_the_quota_outside_the_timeout():
    shop, limits = Workshop(), Limits(rpm=1)

    async def twice(task, context, call):
        return [await call(), await call()]

    (task,) = (
        await run("1. wait(1)", [tool(shop.wait, effect="read", limits=limits, timeout=3)], twice)
    ).tasks
    assert (task.value, task.attempts, task.ended > 60, limits.stats().in_flight) == ([1, 1], 2, True, 0)


@pytest.mark.parametrize("effect", ["read", "once", "write"])
async def test_the_timeout_bounds_a_hook(effect):
    async def hang(task, context, call):
        await asyncio.Event().wait()

    (task,) = (await run("1. price()", [tool(Workshop().price, effect=effect, timeout=2)], hang)).tasks
    assert (task.state, task.cause, task.ended) == ("failed", "timeout", 2)


async def twice(task, context, call):
    await call()
    await call()


async def fails_afterwards(task, context, call):
    await call()
    raise ToolError("no")


async def gives_up(task, context, call):
    await asyncio.wait_for(asyncio.shield(asyncio.ensure_future(call())), 0.5)


@pytest.mark.parametrize("hook", [twice, fails_afterwards, gives_up])
async def test_no_hook_makes_a_write_happen_twice(hook):
    shop = Workshop()
    plans = ['1. send("hi")', "Replan(again)", '2. send("hi")']
    result = await kernel(plans, [tool(shop.send, effect="write", retries=2)], hook).run("?")
    await asyncio.sleep(5)
    assert (states(result), shop.sent) == (["unknown", "rejected"], ["hi"])


async def test_a_call_that_was_made_is_not_retried_for_a_hook_s_fault():
    shop = Workshop()

    async def buggy(task, context, call):
        return (await call())["missing"]

    result = await run("1. price()", [tool(shop.price, retries=2)], buggy)
    assert (states(result), len(shop.calls)) == (["failed"], 1)


async def test_a_write_does_not_begin_once_its_run_has_stopped():
    shop = Workshop()

    async def slow_policy(task, context, call):
        await asyncio.sleep(3)
        return await call()

    result = await run('1. send("hi")', shop.tools, slow_policy, budget=Budget(seconds=1))
    assert (states(result), shop.sent) == (["cancelled"], [])


async def test_a_missing_await_is_no_success():
    async def forgetful(task, context, call):
        return call()

    (task,) = (await run('1. send("hi")', Workshop().tools, forgetful)).tasks
    assert (task.state, "return await call()" in task.error) == ("failed", True)


async def test_a_write_that_a_hook_refuses_has_failed():
    shop = Workshop()

    async def refuse(task, context, call):
        raise ToolError("not today")

    assert (states(await run('1. send("hi")', shop.tools, refuse)), shop.sent) == (["failed"], [])


@pytest.mark.parametrize("effect", ["read", "write"])
async def test_a_call_that_is_kept_for_later_is_refused(effect):
    shop, kept = Workshop(), []

    async def keep(task, context, call):
        kept.append(call)

    await run("1. price()", [tool(shop.price, effect=effect)], keep)
    with pytest.raises(RuntimeError, match="after it had returned"):
        await kept[0]()
    assert shop.calls == []


async def test_no_hook_overrules_a_guard_that_refuses_after_the_queue():
    answers = iter([True, False])

    async def fall_back(task, context, call):
        try:
            return await call()
        except Exception:
            return "stale"

    guarded = tool(Workshop().price, effect="read", limits=Limits(), guard=lambda *_: next(answers))
    (task,) = (await run("1. price()", [guarded], fall_back)).tasks
    assert (task.state, task.cause) == ("rejected", "guard")


async def test_a_hedge_without_spare_quota_is_no_failure_to_a_hook():
    seconds, seen = iter([1] * 30 + [9]), []

    async def read() -> int:
        await asyncio.sleep(took := next(seconds))
        return took

    async def hook(task, context, call):
        try:
            return await call()
        except Exception as error:
            seen.append(error)

    async def planner(run, question):
        return [await run.call("read") for _ in range(31)][-1]

    hedged = tool(read, effect="read", hedge=True, limits=Limits(concurrency=1))
    result = await kernel("", [hedged], hook).run("?", planner=planner)
    assert (result.answer, result.tasks[-1].attempts, seen) == (9, 1, [])


class Yields:
    async def around_tool(self, task, context, call):
        yield await call()


class Returns:
    async def around_model(self, request, context, call):
        return call(request)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        (Cache(), "must be a list"),
        ([Cache], r"write Cache\(\)"),
        ([object()], "object has neither"),
        ([Around(lambda task, call: None)], r"must take \(task, context, call\)"),
        ([Yields()], "must return"),
        ([Returns()], "must yield"),
    ],
)
def test_what_is_no_hook_is_refused_at_once(hooks, message):
    with pytest.raises(TypeError, match=message):
        Kernel(Compiler(), model=Scripted(), hooks=hooks)
