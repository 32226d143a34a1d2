"""A crash leaves some first part of a run's entries. Every such part must resume rightly."""

import asyncio
import json
import random
import re
from collections import Counter

import pytest

import fanjoin
from fanjoin import Budget, Compiler, Kernel, ReAct, ToolContext, as_tool, tool
from fanjoin.adapters import FunctionModel, ToolCall
from fanjoin.bench import in_virtual_time
from support.journals import Notebook
from support.sampling import sample_or_whole

PLAN = (
    '1. look("a")\n2. ping("b")\n3. send("${1}")\n4. look(each(["c", $2]))\n5. send("e", after=[4])\njoin()'
)
STEPS = [
    {"id": "1", "goal": "Look", "tool": "look", "args": {"key": "a"}},
    {"id": "2", "goal": "Delegate"},
    {"id": "3", "goal": "Send", "tool": "send", "args": {"key": "$1"}, "dependencies": ["1"]},
]


class World:
    """Its timing, and what its samples say, differ with the seed."""

    def __init__(self, seed, plan=PLAN):
        self.random, self.plan = random.Random(seed), plan
        self.called, self.asked = Counter(), 0
        self.tools = [tool(self._tool(), name=name, effect=effect) for name, effect in EFFECTS.items()]

    def _tool(self):
        async def call(key: str, ctx: ToolContext) -> str:
            self.called[ctx.path] += 1
            await asyncio.sleep(self.random.random())
            return f"<{key}>"

        return call

    async def reply(self, request):
        self.asked += 1
        last = request.messages[-1]
        match request.purpose:
            case "plan" if "JSON" in request.messages[0].text and "goal" in request.messages[0].text:
                parts = [json.dumps(STEPS)]
            case "propose":
                parts = [f"{n}. Thought {self.random.random()}\n" for n in (1, 2)] + ["3. Final Answer: 7"]
            case "replan":
                parts = ["[]"]
            case "plan":
                parts = (PLAN if last.text.startswith("inner") else self.plan).splitlines(keepends=True)
            case "react" if last.role != "tool":
                parts = [ToolCall("ping", '{"key": "p"}'), ToolCall("send", '{"key": "s"}')]
            case "check" | "evaluate" | "judge":
                parts = ['{"passed": true}']
            case _:
                parts = ["Final Answer: ", self.random.choice("778")]
        for part in parts:
            await asyncio.sleep(self.random.random())
            yield part

    def kernel(self, name, journal):
        planner, tools = STRATEGIES[name], self.tools
        if name == "nested":
            self.plan = '1. ask("inner 1")\n2. vote("inner 2")\n3. send("${1} ${2}")'
            tools = [
                *tools,
                as_tool(Compiler(), name="ask", description="", tools=tools),
                as_tool(fanjoin.SelfConsistency(samples=3), name="vote", description=""),
            ]
        return Kernel(planner, model=FunctionModel(self.reply), tools=tools, journal=journal)


async def by_hand(run, question):
    async def branch(number):
        await asyncio.sleep(random.random())
        said = await run.ask(f"Branch {number}")
        dice = await run.step(f"dice {number}", random.random)
        return await run.call("ping", {"key": f"{said} {dice} {await run.ask('The same for all')}"})

    async def slow(run, _):
        run.keep(await run.ask("Begin"))
        await run.call("look", {"key": "slow"})
        await asyncio.sleep(100)

    try:
        await run.solve(slow, question, budget=Budget(seconds=5))
    except fanjoin.Exhausted as error:
        return [error.partial, str(await asyncio.gather(*map(branch, range(2)), return_exceptions=True))]


async def scarce(run, question):
    try:
        return await run.solve(Compiler(), question, budget=Budget(tool_calls=2, tokens=100_000))
    except fanjoin.Exhausted as error:
        return await run.ask(f"{error.reason}: {error.partial}")


async def twice_wrong(run, question, attempt):
    return len(attempt.tasks) < 0


EFFECTS = {"look": "read", "ping": "once", "send": "write"}
STRATEGIES = {
    "compiler": Compiler(),
    "nested": Compiler(),
    "react": ReAct(parallel=True),
    "votes": fanjoin.SelfConsistency(Compiler(), samples=4),
    "plan and execute": fanjoin.PlanAndExecute(check_goal=False),
    "reflexion": fanjoin.Reflexion(ReAct(), evaluate=twice_wrong, trials=2),
    "by hand": by_hand,
    "tree": fanjoin.TreeOfThoughts(width=2, depth=2, evaluate=lambda *_: random.random()),
    "gathered": lambda run, _: asyncio.gather(*(Compiler().solve(run, each) for each in "ab")),
    "scarce": scarce,
}


def recorded(lines):
    """The calls that have an outcome, those that began, and how many replies are whole."""
    entries = [json.loads(line) for line in lines]
    tasks = [entry["task"] for entry in entries if entry["kind"] == "called"]
    ended = {task["path"]: task for task in tasks if task["state"] not in ("pending", "cancelled")}
    begun = {task["path"] for task in tasks if task["attempts"] and task["tool"] in ("ping", "send")}
    return ended, begun, sum(entry.get("ending") == "done" for entry in entries)


async def finish(name, journal, seed):
    world = World(seed)
    kernel, doubted = world.kernel(name, journal), set()
    result = await kernel.run("?", run_id="r")
    while result.pending:
        assert {each.reason for each in result.pending} == {"unknown"}
        doubted |= {each.path for each in result.pending}
        result = await kernel.resume("r", deny=[each.id for each in result.pending])
    return world, result, doubted


@sample_or_whole
@pytest.mark.parametrize("name", STRATEGIES)
def test_a_crash_at_any_entry_repeats_nothing_and_loses_nothing(name, whole):
    async def check():
        _, unbroken, _ = await finish(name, journal := Notebook(), 0)
        assert unbroken.status == ("exhausted" if name == "reflexion" else "finished")
        lines = journal.lines["r"]
        for length in range(1, len(lines) + 1, 1 + len(lines) // (30 if whole else 8)):
            ended, begun, _ = recorded(lines[:length])
            world, result, doubted = await finish(name, cut := journal.cut("r", length), length)
            assert result.status == unbroken.status
            assert not world.called.keys() & (ended.keys() | begun)
            assert doubted <= begun - ended.keys()
            assert set(world.called.values()) <= {1}
            tasks = {each.path: each for task in result.tasks for each in (task, *task.items)}
            assert all(
                (tasks[path].state, tasks[path].value) == (was["state"], was["value"])
                for path, was in ended.items()
            )

            # All but the last entry: the same answer, with no call at all.
            world, again, _ = await finish(name, cut.cut("r", -1), length + 1)
            assert (world.asked, world.called, again.answer, again.details) == (
                0,
                {},
                result.answer,
                result.details,
            )
            assert again.usage.model_calls == result.usage.model_calls

    in_virtual_time(check())


async def test_an_intent_and_its_plan_are_stored_before_the_call_starts():
    journal, seen = Notebook(delay=0.5), []

    async def ping(key: str):
        seen.append((asyncio.get_running_loop().time(), "".join(journal.lines["r"])))

    async def reply(request):
        yield '1. ping("x")\n' if request.purpose == "plan" else "Done."
        await asyncio.sleep(10)

    await Kernel(Compiler(), model=FunctionModel(reply), tools=[ping], journal=journal).run("?", run_id="r")
    ((time, stored),) = seen
    assert time == 0.5  # while the plan still streams
    assert re.search(r'1\. ping\(.*"kind":"called"', stored)
