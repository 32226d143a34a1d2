"""A run is paused by one version of a program, and resumed by another."""

import asyncio
import itertools
import uuid

import pydantic
import pytest

from fanjoin import (
    Budget,
    Compiler,
    JournalError,
    Kernel,
    ModelError,
    PlanAndExecute,
    Reflexion,
    ToolContext,
    as_tool,
    tool,
)
from fanjoin.adapters import FunctionModel
from support.journals import Notebook
from support.models import Roles, Scripted
from support.runs import now, states


class World:
    """A model that never says the same twice, and tools that remember their calls."""

    def __init__(self):
        self.journal, self.asked, self.paid, self.looked_up = Notebook(), [], [], []
        self.tools = [tool(self.pay, effect="write", approval=True), tool(self.look_up, effect="read")]

    async def reply(self, request):
        self.asked.append(prompt := request.messages[-1].text)
        number = len(self.asked)
        await asyncio.sleep(len(prompt))
        yield f"{prompt} #{number}"

    async def pay(self, to: str):
        self.paid.append(to)

    async def look_up(self, name: str = ""):
        self.looked_up.append(name)
        return name

    def kernel(self, planner, tools=None, model=None):
        model = model or FunctionModel(self.reply)
        return Kernel(planner, model=model, tools=tools or self.tools, journal=self.journal)

    async def deploy(self, before, after):
        """Pause in one kernel, and approve in the other."""
        paused = await before.run("?", run_id="r")
        self.lines, began = list(self.journal.lines["r"]), now()
        try:
            return await after.resume("r", approve=[each.id for each in paused.pending])
        finally:
            self.seconds = now() - began

    async def versions(self, program):
        """`program(run, version)` is executed as version 1, and then as version 2."""
        before, after = (self.kernel(lambda run, _, v=version: program(run, v)) for version in (1, 2))
        return await self.deploy(before, after)


@pytest.fixture
def world():
    return World()


async def test_a_model_call_is_named_by_its_place(world):
    async def planner(run, question):
        return await run.ask(question) + await run.ask("and?")

    results = [await world.kernel(planner).run(question) for question in "ab"]
    assert [[call["path"] for call in each.trace["model_calls"]] for each in results] == [
        ["run/ask:1", "run/ask:2"]
    ] * 2


async def sequential(run, v):
    await run.call("pay", {"to": await run.ask(f"a{v}") + await run.ask(f"b{v}")})


async def gathered(run, v):
    async def chain(word):
        return await run.ask(await run.ask(f"{word}{v}") + str(v))

    await run.call("pay", {"to": "".join(await asyncio.gather(chain("aaa"), chain("b")))})


async def nested(run, v):
    async def inner(run, question):
        await run.call("pay", {"to": await run.ask(question)})

    await run.solve(inner, f"day {v}", instructions=f"It is day {v}.")


async def renamed(run, v):
    async def inner(run, question):
        await run.call("pay", {"to": await run.ask(question)})

    await run.solve(inner, "a", name=f"version {v}")


async def mapped(run, v):
    await run.call("pay", {"to": "".join(await run.map(lambda run, item: run.ask(item), [f"a{v}", f"b{v}"]))})


async def within_a_tool(run, v):
    async def clerk(ctx: ToolContext):
        await ctx.run.call("pay", {"to": await ctx.run.ask(f"a{v}")})

    await run.call(clerk)


async def one_call_fewer(run, v):
    if v == 1:
        await run.ask("dropped", purpose="classify")
        await run.call("look_up")
        await run.ask("dropped too")
    await run.call("pay", {"to": await run.ask("a")})


@pytest.mark.parametrize(
    "program", [sequential, gathered, nested, renamed, mapped, within_a_tool, one_call_fewer]
)
async def test_other_prompts_get_the_recorded_replies(world, program):
    result = await world.versions(program)
    assert (result.status, len(world.paid), world.seconds < 1) == ("finished", 1, True)
    assert (
        result.usage.model_calls
        == len(world.asked)
        == sum(each["replayed"] for each in result.trace["model_calls"])
    )


async def test_harmless_calls_may_be_added_and_are_recorded(world):
    async def program(run, v):
        if v == 2:
            await run.call("look_up", {"name": await run.ask("new", purpose="classify")})
            await run.step("today", now)
        await run.call("pay", {"to": await run.ask(f"a{v}")})
        await run.call("pay", {"to": "b"})

    (second,) = (await world.versions(program)).pending
    await world.kernel(lambda run, _: program(run, 2)).resume("r", approve=[second.id])
    assert (world.paid, world.asked, world.looked_up) == (["a1 #1", "b"], ["a1", "new"], ["new #2"])


async def test_an_added_read_that_hangs_spends_the_budget(world):
    async def program(run, v):
        if v == 2:
            await run.call(tool(asyncio.Event().wait, name="hang", effect="read"))
        await run.call("pay", {"to": "a"})

    assert ((await world.versions(program)).status, world.journal.lines["r"]) == ("exhausted", world.lines)


async def test_a_read_with_other_arguments_is_made_again(world):
    async def program(run, v):
        async with run.plan() as plan:
            plan.add("look_up", {"name": f"v{v}"}, id=1)
            plan.add("pay", {"to": "a"}, id=2)

    assert (states(await world.versions(program)), world.looked_up) == (["done", "done"], ["v1", "v2"])


@pytest.mark.parametrize("effect", ["read", "once", "write"])
@pytest.mark.parametrize("change", ["removed", "a new default", "a new parameter"])
async def test_a_call_that_is_done_stands_whatever_becomes_of_its_tool(world, effect, change):
    async def with_default(name: str, loud: bool = True): ...
    async def with_parameter(name: str, loud: bool): ...

    changed = {"a new default": [with_default], "a new parameter": [with_parameter], "removed": []}[change]

    def kernel(*versions):
        tools = [world.tools[0], *(tool(each, name="note", effect=effect) for each in versions)]
        return world.kernel(Compiler(), tools, Roles(plan=['1. note("a")\n2. pay($1)'], join=["ok"]))

    result = await world.deploy(kernel(world.look_up), kernel(*changed))
    assert (states(result), world.looked_up, world.paid) == (["done", "done"], ["a"], ["a"])


async def test_a_recorded_plan_keeps_the_order_of_parameters(world):
    async def before(source: str, target: str): ...

    async def after(target: str, source: str):
        world.paid.append(f"{source} to {target}")

    def kernel(move):
        model = Roles(plan=['1. pay("a")\n2. move("ann", "bob")'], join=["ok"])
        return world.kernel(Compiler(), [world.tools[0], tool(move, name="move", effect="write")], model)

    await world.deploy(kernel(before), kernel(after))
    assert world.paid == ["a", "ann to bob"]


async def test_a_write_is_not_repeated_under_its_tool_s_new_name(world):
    def kernel(name):
        model = Roles(plan=['1. note("x")\n2. pay("a")'], join=['Replan: again\n3. jot("x")', "ok"])
        return world.kernel(
            Compiler(), [world.tools[0], tool(world.look_up, name=name, effect="write")], model
        )

    assert states(await world.deploy(kernel("note"), kernel("jot"))) == ["done", "done", "rejected"]


async def test_a_call_in_doubt_whose_tool_is_gone_stays_unknown(world):
    async def move():
        await asyncio.sleep(10)

    def kernel(*tools):
        return world.kernel(Compiler(), [*world.tools, *tools], Roles(plan=["1. move()"], join=["ok"]))

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(kernel(move).run("?", run_id="r"), 5)
    assert states(await kernel().resume("r")) == ["unknown"]


async def test_a_step_that_is_done_stands_when_its_tool_is_gone(world):
    steps = '[{"tool": "look_up", "args": {"name": "a"}}, {"tool": "pay", "args": {"to": "$1"}}]'

    def kernel(tools):
        return world.kernel(PlanAndExecute(check_goal=False), tools, Roles(plan=[steps], aggregate=["ok"]))

    assert ((await world.deploy(kernel(world.tools), kernel(world.tools[:1]))).answer, world.paid) == (
        "ok",
        ["a"],
    )


async def test_an_item_that_has_moved_does_not_get_another_s_reply(world):
    async def program(run, v):
        items = ["tea", "car"][:: 1 if v == 1 else -1]
        replies = await run.map(lambda run, item: run.ask(item), items)
        await run.call("pay", {"to": "a"})
        return [reply.startswith(item) for item, reply in zip(items, replies, strict=True)]

    assert (await world.versions(program)).answer == [True, True]


async def test_a_nested_planner_that_is_added_does_not_get_another_s_reply(world):
    async def ask(run, question):
        return await run.ask(question)

    async def program(run, v):
        kind = await run.solve(ask, "which kind?", name="classify") if v == 2 else ""
        await run.call("pay", {"to": await run.solve(ask, f"day {v}", name="draft")})
        return kind

    assert ((await world.versions(program)).answer, world.paid) == ("which kind? #2", ["day 1 #1"])


class Payment(pydantic.BaseModel):
    to: str
    id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)


@pytest.mark.parametrize("hint", [pydantic.RootModel[list[Payment]], dict[int, Payment]])
async def test_generated_values_are_as_shown_wherever_they_stand(world, hint):
    @tool(effect="write", approval=True)
    async def pay(payments: hint):
        world.paid.append({"payments": payments})

    written = {"1": {"to": "a"}} if hint == dict[int, Payment] else [{"to": "a"}]
    kernel = world.kernel(lambda run, _: run.call("pay", {"payments": written}), [pay])
    (pending,) = (await kernel.run("?", run_id="r")).pending
    await kernel.resume("r", approve=[pending.id])
    assert world.paid == [pending.args]


async def test_an_approved_call_runs_with_the_defaults_that_were_shown(world):
    def kernel(currency):
        @tool(effect="write", approval=True)
        async def pay(payment: Payment, currency: str = currency):
            world.paid.append({"payment": payment, "currency": currency})

        return world.kernel(Compiler(), [pay], Roles(plan=['1. pay({"to": "a"})'], join=["ok"]))

    (pending,) = (await kernel("USD").run("?", run_id="r")).pending
    assert (await kernel("EUR").resume("r")).pending == [pending]
    await kernel("EUR").resume("r", approve=[pending.id])
    assert world.paid == [pending.args]


async def test_a_call_that_nobody_has_approved_yet_is_shown_anew(world):
    def kernel(to):
        async def planner(run, _):
            async with run.plan() as plan:
                plan.add("pay", {"to": to}, id=1)

        return world.kernel(planner)

    (old,) = (await kernel("a").run("?", run_id="r")).pending
    (new,) = (await kernel("b").resume("r")).pending
    await kernel("b").resume("r", approve=[old.id])
    assert world.paid == []
    await kernel("b").resume("r", approve=[new.id])
    assert world.paid == ["b"]


async def pays_another(run, v):
    await run.call("pay", {"to": f"v{v}"})


async def pays_another_under_gather(run, v):
    await asyncio.gather(run.call("look_up"), pays_another(run, v))


async def pays_another_in_a_plan(run, v):
    async with run.plan() as plan:
        plan.add("pay", {"to": f"v{v}"}, id=1)


async def pays_nobody_under_gather(run, v):
    await asyncio.gather(
        run.call("look_up"), run.call("pay", {"to": "v1"}) if v == 1 else run.call("look_up")
    )
    await run.call("pay", {"to": "v2"})


async def has_done_another(run, v):
    async def note(to: str): ...

    await run.call(note, {"to": f"v{v}"})
    await run.call("pay", {"to": "a"})


@pytest.mark.parametrize(
    "program",
    [
        pays_another,
        pays_another_under_gather,
        pays_another_in_a_plan,
        pays_nobody_under_gather,
        has_done_another,
    ],
)
async def test_a_true_divergence_is_found_at_once_and_put_in_words(world, program):
    with pytest.raises(JournalError, match=r'diverges.*"v1".*"v2"'):
        await world.versions(program)
    assert (world.seconds < 1, world.paid, world.journal.lines["r"]) == (True, [], world.lines)


async def test_denying_the_call_that_is_no_longer_made_lets_the_run_go_on(world):
    (old,) = (await world.kernel(lambda run, _: pays_another(run, 1)).run("?", run_id="r")).pending
    (new,) = (await world.kernel(lambda run, _: pays_another(run, 2)).resume("r", deny=[old.id])).pending
    assert new.args == {"to": "v2"}


async def test_a_sibling_that_is_quicker_this_time_does_not_take_another_s_reply(world):
    def planner(delays):
        async def ask(run, word):
            await asyncio.sleep(delays[word])
            return await run.ask(word)

        return lambda run, _: asyncio.gather(ask(run, "a"), ask(run, "b"))

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(world.kernel(planner({"a": 9, "b": 1})).run("?", run_id="r"), 5)
    assert (await world.kernel(planner({"a": 0, "b": 3})).resume("r")).answer == ["a #2", "b #1"]


async def test_what_was_said_under_a_spent_budget_is_not_taken_for_the_answer(world):
    def kernel(note):
        model = Roles(
            plan=['1. look_up("a")\n2. pay("b")'], join=lambda last: "gave up" if "No more" in last else "ok"
        )
        return world.kernel(Compiler(joiner_prompt=note), model=model)

    await kernel("Answer.").run("?", run_id="r", budget=Budget(tool_calls=0))
    (pending,) = (await kernel("Answer.").resume("r", budget=Budget(tool_calls=9))).pending
    assert (await kernel("Reply.").resume("r", approve=[pending.id])).answer == "ok"


async def test_nor_is_what_was_said_on_the_way_to_a_failure(world):
    async def planner(run, _):
        try:
            await run.ask("first")
        except ModelError:
            await run.ask("apologise")
            raise
        return await run.ask("second")

    kernel = world.kernel(planner, model=Scripted([RuntimeError("down")], "sorry", "one", "two"))
    assert ((await kernel.run("?", run_id="r")).status, (await kernel.resume("r")).answer) == (
        "failed",
        "two",
    )


async def test_a_date_in_a_delegate_s_instructions(world):
    def kernel(day):
        clerk = as_tool(
            Compiler(), name="clerk", description="", tools=world.tools, instructions=f"Day {day}"
        )
        model = Roles(plan=lambda last: '1. clerk("pay")' if last == "?" else f'1. pay("{day}")', join=["ok"])
        return world.kernel(Compiler(), [clerk], model)

    assert ((await world.deploy(kernel(1), kernel(2))).status, world.paid) == ("finished", ["1"])


async def test_a_resume_without_the_context_is_refused_until_the_run_is_over(world):
    kernel = world.kernel(lambda run, _: run.call("pay", {"to": run.context}))
    (pending,) = (await kernel.run("?", run_id="r", context="a")).pending
    before = list(world.journal.lines["r"])
    for refused in (kernel.resume("r", approve=[pending.id]), kernel.run("?", run_id="r")):
        with pytest.raises(ValueError, match="had a context"):
            await refused
    assert world.journal.lines["r"] == before
    await kernel.resume("r", approve=[pending.id], context="a")
    assert ((await kernel.resume("r")).status, world.paid) == ("finished", ["a"])


async def test_identical_calls_of_two_chains_in_one_instant_keep_their_results(world):
    numbers = itertools.count()

    async def ticket():
        return next(numbers)

    async def planner(run, _):
        async def chain(first):
            await first
            return await run.call(ticket)

        chains = chain(run.ask("a")), chain(run.call(tool(lambda: asyncio.sleep(1), name="wait")))
        await run.call("pay", {"to": str(await asyncio.gather(*chains))})

    assert (await world.deploy(world.kernel(planner), world.kernel(planner))).status == "finished"


@pytest.mark.parametrize("turns", range(8))
async def test_a_cancellation_as_a_line_arrives_stores_no_task_without_its_line(world, turns):
    plans, go = itertools.count(), asyncio.Event()

    async def reply(request):
        if request.purpose == "plan":
            await go.wait()
            yield f'1. look_up("{next(plans)}")\n'
            await asyncio.sleep(1)
        else:
            yield "Yes." if request.purpose == "judge" else "Final Answer: x"

    kernel = world.kernel(Reflexion(Compiler()), [world.look_up], FunctionModel(reply))
    running = asyncio.create_task(kernel.run("?", run_id="r"))
    await asyncio.sleep(0.5)
    go.set()
    for _ in range(turns):
        await asyncio.sleep(0)
    running.cancel()
    await asyncio.wait([running])
    result = await kernel.resume("r")
    result = await kernel.resume("r", deny=[each.id for each in result.pending])
    assert (result.status, len(world.looked_up) <= 1) == ("finished", True)
