"""A plan of expressions can be paused, or cut at any entry of its journal, and ends as it would have."""

import asyncio
import json
from collections import Counter
from random import Random
from typing import Any

import pytest

from fanjoin import Budget, Compiler, JournalError, Kernel, ToolContext, ToolError, as_tool, tool
from fanjoin.adapters import FunctionModel, ToolCall
from fanjoin.bench import in_virtual_time
from support.journals import Notebook
from support.random_expressions import ROWS, as_plan, draw_lines
from support.runs import nothing_left_running, states
from support.sampling import sample_or_whole

LIST = '1. look(["a", "b", "c"])\n'
PAYMENTS = LIST + "2. [pay(look(each), 1) for each in $1]\n3. finish($2)"
PLANS = {
    "payments": PAYMENTS,
    "flow": LIST + '2. look(each($1))\n3. [ping(x) for x in $2 if look(x) != "b"]\n4. finish(len($3))',
    "conditions": '1. look(3)\n2. pay("a", $1) if $1 > 5\n3. look($2)\n4. pay("b", $1) if 1\n5. finish($4)',
    "ok": '1. look(each(["a", "bad", "c"]))\n2. pay(each(ok($1)), 2)\n3. finish(ok($1) + $2)',
    "failure": '1. look(each(["a", "bad"]))\n2. [pay(x, 1) for x in $1]\n3. look($1[0])',
    "chain": '1. put(pay(look("a"), 1)) + put("z")\n2. [pay(x, 2) for x in [$1, "b"]]\n3. finish(put($2))',
    "fault": LIST + "2. [put(x) for x in $1]\n3. [look(x) / 2 for x in $2[::-1]]\n4. pay($3[0], 1)",
    "nested": LIST + "2. [helper(x) + within(x) for x in $1[:2]]\n3. put($2)",
    "key": '1. max(["a", "c"], key=lambda x: ping(x))\n2. finish(f"{pay($1, 1)} for {$1}")',
    "replan": '1. found = look(each(["a", "bad"]))\n---\n2. [pay(x, 1) for x in ok(found)]\n3. finish($2)',
}


class World:
    """One process. Its timing differs with the seed, and its model answers with the results it was shown."""

    def __init__(self, plan, journal=None, *, seed=0, protocol="text", **options):
        self.plans, self.random, self.protocol = plan.split("---\n"), Random(seed), protocol
        self.journal, self.options = journal or Notebook(), options
        self.calls, self.writes, self.pauses = Counter(), [], []

    def tools(self):
        async def look(value: Any, ctx: ToolContext):
            await self.work(ctx)
            if value == "bad":
                raise ToolError("404")
            return value

        async def rows(ctx: ToolContext):
            return await look(ROWS, ctx)

        async def put(value: Any, ctx: ToolContext):
            await self.work(ctx)
            self.writes.append(value)
            return value

        async def pay(to: str, amount: int, ctx: ToolContext):
            return await put(f"{amount} to {to}", ctx)

        async def within(key: str, ctx: ToolContext):
            return await ctx.run.call("look", {"value": key.upper()})

        async def helper(run, question):
            return await run.call("pay", {"to": question, "amount": 9})

        return [
            *(tool(each, effect="read") for each in (look, rows, within)),
            tool(look, name="ping"),
            tool(put, effect="write"),
            paying := tool(pay, effect="write", approval=True),
            as_tool(helper, name="helper", description="Pays.", tools=[paying]),
        ]

    async def work(self, ctx):
        self.calls[ctx.path] += 1
        await asyncio.sleep(self.random.choice([0, 1, 1, 2]))

    async def reply(self, request):
        first = max(at for at, each in enumerate(request.messages) if each.text.startswith("Go?"))
        turn = sum(each.role == "assistant" for each in request.messages[first:])
        if turn >= len(self.plans):
            yield "Final Answer: no more"
            return
        plan = self.plans[turn]
        for piece in (json.dumps({"plan": plan}) if self.protocol == "native" else plan).split(" "):
            await asyncio.sleep(self.random.choice([0, 0, 0.5]))
            yield (
                ToolCall("run_plan", f"{piece} ", id=f"p{turn}") if self.protocol == "native" else f"{piece} "
            )

    @property
    def kernel(self):
        planner, model = Compiler(protocol=self.protocol), FunctionModel(self.reply)
        return Kernel(planner, model=model, tools=self.tools(), journal=self.journal, **self.options)

    async def begin(self):
        with nothing_left_running():
            return await (
                self.kernel.resume("r") if self.journal.lines else self.kernel.run("Go?", run_id="r")
            )

    async def see_through(self, decide=lambda pending: {}):
        """`decide` gives the changes with which a call is approved, or `None` to deny it."""
        result = await self.begin()
        while result.status == "paused":
            self.pauses.append(result.pending)
            assert len(self.pauses) < 40
            decisions = {each.id: {} if each.reason == "unknown" else decide(each) for each in result.pending}
            approve = {id: each for id, each in decisions.items() if each is not None}
            with nothing_left_running():
                result = await self.kernel.resume("r", approve=approve, deny=list(decisions.keys() - approve))
        return result


DECISIONS = {
    "approve": lambda pending: {},
    "deny": lambda pending: None if pending.args["to"] == "b" else {},
    "edit": lambda pending: {"amount": 7} if pending.args["to"] in "ab" else {},
}


def outcome(result):
    def of(task):
        return task.path, task.tool, task.state, task.cause, task.args, task.value, [*map(of, task.items)]

    calls = [(each.tool, each.state, each.outcome) for message in result.messages for each in message.calls]
    return result.status, result.answer, sorted(map(of, result.tasks)), calls


def has_cut_reply(result):
    """What was recorded of such a reply is the plan, and its writes are held."""
    return any(each["state"] == "cut" and each["replayed"] for each in result.trace["model_calls"])


def recorded(lines, *, ended):
    tasks = [entry["task"] for entry in map(json.loads, lines) if "task" in entry]
    return Counter(each["path"] for each in tasks if (each["state"] not in ("pending", "cancelled")) == ended)


async def check_every_cut(plan, decide, *, every=1, **options):
    def at_once(pending, context):
        return False if (changes := decide(pending)) is None else changes or True

    unbroken = World(plan, approver=at_once, **options)
    expected = outcome(await unbroken.see_through())
    paused = World(plan, seed=1, **options)
    assert (outcome(await paused.see_through(decide)), paused.writes) == (expected, unbroken.writes)
    lines = paused.journal.lines["r"]
    for length in range(len(lines), 0, -every):
        world = World(plan, paused.journal.cut("r", length), seed=length, **options)
        result = await world.see_through(decide)
        if not has_cut_reply(result):
            assert outcome(result) == expected, length
            assert world.writes == paused.writes[len(paused.writes) - len(world.writes) :], length
        started, ended = (recorded(lines[:length], ended=each) for each in (False, True))
        shown = {each.path for pause in world.pauses for each in pause if each.reason == "unknown"}
        assert not world.calls.keys() & ended.keys(), length
        assert world.calls.keys() & started.keys() <= shown, length
        assert set(recorded(world.journal.lines["r"], ended=True).values()) == {1}, length


@pytest.mark.parametrize("protocol", ["text", "native"])
@pytest.mark.parametrize("decision", DECISIONS)
@pytest.mark.parametrize("name", PLANS)
@pytest.mark.slow
async def test_a_run_that_is_cut_at_any_entry_ends_as_it_would_have(name, decision, protocol):
    await check_every_cut(PLANS[name], DECISIONS[decision], protocol=protocol)


@pytest.mark.parametrize("name", PLANS)
async def test_a_run_that_is_cut_at_some_entries_ends_as_it_would_have(name):
    random = Random(name)
    decide, protocol = random.choice([*DECISIONS.values()]), random.choice(["text", "native"])
    await check_every_cut(PLANS[name], decide, protocol=protocol, every=12)


@sample_or_whole
def test_a_random_plan_is_replayed_as_it_ran(whole):
    for seed in range(100 if whole else 2):
        lines = [as_plan(each).replace("look(", "ping(") for each in draw_lines(Random(seed))]
        plan = "".join(f"{at}. {line}\n" for at, line in enumerate(lines, 1))
        first = World(plan, seed=seed)
        result = in_virtual_time(first.see_through())
        again = World(plan, first.journal.cut("r", -1), seed=seed + 1)
        assert (outcome(in_virtual_time(again.see_through())), again.calls) == (outcome(result), {}), plan
        for length in range(1, count := len(first.journal.lines["r"]), 1 + count // 6):
            world = World(plan, first.journal.cut("r", length), seed=length)
            resumed = in_virtual_time(world.see_through())
            # After a fault, timing decides how far the other calls have come.
            if set(states(result)) == {"done"} and not has_cut_reply(resumed):
                assert outcome(resumed) == outcome(result), (length, plan)
            assert not world.calls.keys() & recorded(first.journal.lines["r"][:length], ended=True).keys()


@pytest.mark.parametrize("protocol", ["text", "native"])
async def test_all_the_approvals_of_a_list_are_pending_at_once(protocol):
    world = World(PAYMENTS, protocol=protocol)
    await world.see_through()
    assert [sorted(each.args["to"] for each in pause) for pause in world.pauses] == [["a", "b", "c"]]
    assert world.writes == ["1 to a", "1 to b", "1 to c"]


async def test_a_denial_stops_a_list_at_its_item():
    await (world := World(PAYMENTS)).see_through(DECISIONS["deny"])
    assert world.writes == ["1 to a"]


@pytest.mark.slow
async def test_a_large_computation_is_not_taken_for_a_run_that_is_stuck():
    plan = '1. look(5000)\n2. sum(len(x) for x in "a" * $1)\n3. [pay(x, $2) for x in "ab"]\n4. finish($3)'
    await check_every_cut(plan, DECISIONS["approve"], every=9)


async def test_a_raised_budget_lets_a_list_go_on():
    plan = LIST + '2. pay("a", 1)\n3. [ping(x) for x in $1 if x == "a" or $2]\n4. finish($3)'
    world = World(plan, budget=Budget(tool_calls=2))
    paused = await world.begin()
    result = await world.kernel.resume(
        "r", approve=[each.id for each in paused.pending], budget=Budget(tool_calls=9)
    )
    assert (paused.status, result.answer, set(world.calls.values())) == ("paused", ["a", "b", "c"], {1})


class Connection:
    """No journal can store it."""

    def __init__(self):
        self.name, self._lock = "a", asyncio.Lock()


@pytest.mark.parametrize(
    ("line", "written"),
    [("[pay(each.name, 1) for each in $1]", ["1 to a"]), ("[put(each) for each in $1]", [])],
)
async def test_a_result_that_cannot_be_stored_keeps_its_fields_and_reaches_no_tool(line, written):
    class Connected(World):
        def tools(self):
            async def connect():
                return [Connection()]

            return [*super().tools(), connect]

    world = Connected(f'1. connect()\n2. pay("z", 1)\n3. {line}')
    assert (await world.see_through()).status == "finished"
    assert world.writes[1:] == written


class Deployed(World):
    removed = None

    def tools(self):
        return [each for each in super().tools() if each.name != self.removed]


@pytest.mark.parametrize("removed", ["ping", "put", "look"])
async def test_what_is_recorded_stands_when_a_deploy_removes_a_tool(removed):
    plan = LIST + '2. [put(ping(x) + "!") for x in $1]\n3. look(1) + 1\n---\n4. pay($2[0], $3)\n5. finish($4)'
    world = Deployed(plan)
    paused = await world.begin()
    world.removed, calls = removed, world.calls.copy()
    result = await world.kernel.resume("r", approve=[paused.pending[0].id])
    assert (result.answer, (world.calls - calls).total()) == ("2 to a!", 1)


async def test_a_pending_write_whose_tool_is_gone_is_a_divergence_that_changes_nothing():
    world = Deployed(PAYMENTS)
    paused = await world.begin()
    world.removed, lines = "pay", list(world.journal.lines["r"])
    with pytest.raises(JournalError, match="diverges"):
        await world.kernel.resume("r", approve=[each.id for each in paused.pending])
    assert world.journal.lines["r"] == lines
    world.removed = None
    assert (await world.see_through()).answer == ["1 to a", "1 to b", "1 to c"]


async def test_a_line_that_was_halfway_when_its_tool_was_removed_still_tells_of_its_writes():
    world = Deployed('1. [put(x) for x in "abc"] + [ping(1)]')
    await world.begin()
    lines = world.journal.lines["r"]
    length = next(at for at in range(len(lines)) if len(recorded(lines[:at], ended=False)) == 3)
    world.journal, world.removed = world.journal.cut("r", length), "ping"
    (line,) = (result := await world.begin()).tasks
    assert (line.state, [each.state for each in line.items if each.tool == "put"]) == (
        "rejected",
        ["done", "unknown"],
    )
    assert [
        each.state for each in result.messages[-2].calls + result.messages[-1].calls if each.tool == "put"
    ] == ["done", "unknown"]


async def test_what_is_recorded_stands_when_a_deploy_renames_a_parameter():
    class Renamed(World):
        def tools(self):
            async def put(text: str):
                raise AssertionError

            return [*(each for each in super().tools() if each.name != "put"), tool(put, effect="write")]

    plan = LIST + '2. [put(value=x) + "!" for x in $1]\n3. pay($2[0], 1)\n4. finish($3)'
    paused = await (first := World(plan)).begin()
    result = await Renamed(plan, first.journal).kernel.resume("r", approve=[paused.pending[0].id])
    assert result.answer == "1 to a!"


def every_task(tasks):
    return [each for task in tasks for each in (task, *every_task(task.items))]


@pytest.mark.parametrize("name", ["flow", "chain", "nested"])
@sample_or_whole
async def test_a_deadline_or_a_cancellation_leaves_nothing_pending_or_running(name, whole):
    options = {"approver": lambda pending, context: True}
    await (unbroken := World(PLANS[name], **options)).begin()
    for halves in range(3, 30, 1 if whole else 11):
        result = await World(PLANS[name], budget=Budget(seconds=halves / 2), **options).begin()
        assert "pending" not in [task.state for task in every_task(result.tasks)], halves
        world = World(PLANS[name], **options)
        with nothing_left_running():
            running = asyncio.create_task(world.kernel.run("Go?", run_id="r"))
            await asyncio.wait([running], timeout=halves / 2)
            running.cancel()
            await asyncio.wait([running])
        result = await world.see_through()
        assert "pending" not in [task.state for task in every_task(result.tasks)], halves
        assert world.writes == ([] if has_cut_reply(result) else unbroken.writes), halves
