import asyncio
import itertools
import json

import pytest

from fanjoin import (
    Budget,
    Compiler,
    Kernel,
    Limits,
    PlanAndExecute,
    ReAct,
    RunError,
    ToolContext,
    UnknownRun,
    as_tool,
    tool,
)
from fanjoin.adapters import ToolCall
from support.journals import Notebook
from support.models import Roles, Scripted
from support.runs import nothing_left_running, now, states


class Bank:
    def __init__(self):
        self.paid, self.texted = [], []

    async def pay(self, to: str, amount: int = 1):
        self.paid.append((to, amount))
        return f"paid {to}"

    async def text(self, to: str):
        self.texted.append(to)
        return f"texted {to}"

    def tools(self, approval=True, **options):
        return [tool(self.pay, effect="write", approval=approval, **options), tool(self.text, approval=True)]


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture(params=["in memory", "journalled"])
def kernel_for(request, bank, shop):
    def make(plan, tools=None, planner=None, **options):
        make.model = Roles(plan=[plan], join=["Final Answer: done"])
        return Kernel(
            planner or Compiler(),
            model=make.model,
            tools=[*(tools or bank.tools()), *shop.tools],
            journal=Notebook() if request.param == "journalled" else None,
            **options,
        )

    return make


def ids(result):
    return [each.id for each in result.pending]


async def test_a_gated_task_waits_while_all_that_is_independent_goes_on(kernel_for, bank, shop):
    kernel = kernel_for('1. search("Ada")\n2. pay($1, "5")\n3. wait(9)\n4. echo($2)\n5. echo($3)')
    with nothing_left_running():
        paused = await kernel.run("?")
    assert (paused.status, paused.answer, paused.seconds) == ("paused", None, 9)
    assert states(paused) == ["done", "pending", "done", "pending", "done"]
    assert [(each.tool, each.args) for each in paused.pending] == [("pay", {"to": "<Ada>", "amount": 5})]
    assert json.loads(json.dumps(paused.trace))["pending"][0]["id"] == paused.pending[0].id
    with pytest.raises(RunError, match="waits for a decision on pay"):
        paused.raise_for_status()
    assert not bank.paid

    with nothing_left_running():
        result = await kernel.resume(paused.run_id, approve=ids(paused))
    assert (result.status, result.answer, result.pending, states(result)) == (
        "finished",
        "done",
        [],
        ["done"] * 5,
    )
    assert bank.paid == [("<Ada>", 5)]
    assert [name for name, _ in shop.calls] == ["search", "echo", "echo"]
    assert (result.usage.model_calls, len(kernel_for.model.requests), now()) == (2, 2, 9)

    again = await kernel.resume(paused.run_id, approve=ids(paused))
    assert (again.answer, again.usage, len(bank.paid)) == ("done", result.usage, 1)
    assert [task.value for task in again.tasks] == [task.value for task in result.tasks]


@pytest.mark.parametrize(
    "order", list(itertools.permutations(range(4)))[::3], ids=lambda order: "".join(map(str, order))
)
async def test_decisions_come_in_any_order_and_in_part(kernel_for, bank, order):
    kernel = kernel_for('1. pay("a")\n2. pay("b")\n3. text("c")\n4. text("d")')
    result = await kernel.run("?")
    asked = ids(result)
    assert len(set(asked)) == 4  # the second write too, though it is behind the first
    for turn, index in enumerate(order):
        assert ids(result) == [asked[each] for each in sorted(order[turn:])]
        result = await kernel.resume(result.run_id, **{"deny" if index % 2 else "approve": [asked[index]]})
    assert (result.status, states(result)) == ("finished", ["done", "rejected"] * 2)
    assert (bank.paid, bank.texted) == ([("a", 1)], ["c"])
    assert "approval was denied" in kernel_for.model.said("join")[0]


async def test_decisions_that_arrive_together_are_all_kept(kernel_for, bank):
    kernel = kernel_for('1. text("a")\n2. text("b")')
    paused = await kernel.run("?")
    results = await asyncio.gather(*(kernel.resume(paused.run_id, approve=[id]) for id in ids(paused) * 2))
    assert ([each.status for each in results], bank.texted) == (["paused", *["finished"] * 3], ["a", "b"])


async def test_writes_after_a_denied_one_are_skipped_or_rejected(kernel_for, bank):
    kernel = kernel_for('1. pay("a")\n2. pay("b")\n3. pay("c")')
    first, second, third = ids(paused := await kernel.run("?"))
    result = await kernel.resume(paused.run_id, approve=[second], deny={first: "too much", third: ""})
    assert (states(result), bank.paid) == (["rejected", "skipped", "rejected"], [])
    assert "approval was denied: too much" in kernel_for.model.said("join")[0]


async def test_a_denied_call_is_not_asked_for_again(bank):
    model = Roles(plan=['1. text("a")'], join=['Replan: again\n2. text("a")', "Final Answer: no"])
    kernel = Kernel(Compiler(), model=model, tools=bank.tools())
    paused = await kernel.run("?")
    result = await kernel.resume(paused.run_id, deny=ids(paused))
    assert (result.answer, states(result), bank.texted) == ("no", ["rejected"] * 2, [])
    assert "not asked again" in result.tasks[1].error


@pytest.mark.parametrize(
    "rule", [lambda args: args["amount"] > 10, lambda args, limit: asyncio.sleep(1, args["amount"] > limit)]
)
async def test_a_predicate_gates_some_calls(kernel_for, bank, rule):
    paused = await kernel_for('1. pay("a", 5)\n2. pay("b", 50)', bank.tools(rule)).run("?", context=10)
    assert (bank.paid, [each.args["to"] for each in paused.pending]) == ([("a", 5)], ["b"])


async def test_a_predicate_that_fails_lets_nothing_through(kernel_for, bank):
    result = await kernel_for('1. pay("a")', bank.tools(lambda args: args["typo"])).run("?")
    assert (states(result), bank.paid) == (["rejected"], [])


async def test_the_guard_is_asked_before_approval_and_again_after(kernel_for, bank):
    kernel = kernel_for('1. pay("a")', bank.tools(guard=lambda _, allowed: allowed))
    assert states(await kernel.run("?", context=False)) == ["rejected"]
    paused = await kernel.run("?", context=True)
    result = await kernel.resume(paused.run_id, approve=ids(paused), context=False)
    assert (states(result), bank.paid) == (["rejected"], [])


@pytest.mark.parametrize("other", ["nonsense()", "send('fail')"])
async def test_a_write_that_will_be_skipped_does_not_pause_the_run(kernel_for, other):
    result = await kernel_for(f'1. {other}\n2. pay("a")').run("?")
    assert (result.status, states(result)[1]) == ("finished", "skipped")


async def test_nor_does_one_whose_plan_proves_unsound_later(kernel_for):
    result = await kernel_for('1. pay("a")\n2. wait(5)\n3. echo($2.missing)').run("?")
    assert (result.status, states(result)) == ("finished", ["skipped", "done", "rejected"])


async def test_each_item_has_an_id_of_its_own(kernel_for, bank):
    kernel = kernel_for('1. pay("first")\n2. pay(each(["a", "b"]))\n3. text(each(["c", "d"]))')
    paused = await kernel.run("?")
    assert [each.args["to"] for each in paused.pending] == ["first", "a", "b", "c", "d"]
    first, a, b, c, d = ids(paused)
    assert ids(await kernel.resume(paused.run_id, approve=[a, d], deny=[c])) == [first, b]
    result = await kernel.resume(paused.run_id, approve=[first, b])
    assert (states(result), bank.texted) == (["done", "done", "rejected"], ["d"])
    assert [to for to, _ in bank.paid] == ["first", "a", "b"]


async def test_wrong_decisions_change_nothing(kernel_for, bank):
    kernel = kernel_for('1. text("a")\n2. text("b")')
    paused, other = await kernel.run("?"), await kernel.run("?")
    a, b = ids(paused)
    with pytest.raises(ValueError, match="has no pending call"):
        await kernel.resume(paused.run_id, approve=[a, ids(other)[1]])
    with pytest.raises(ValueError, match="both approved and denied"):
        await kernel.resume(paused.run_id, approve=[a], deny=[a])
    with pytest.raises(TypeError, match="takes ids"):
        await kernel.resume(paused.run_id, approve=paused.pending)
    with pytest.raises(UnknownRun, match="nope"):
        await kernel.resume("nope")
    assert ids(await kernel.resume(paused.run_id, deny=a)) == [b]
    with pytest.raises(ValueError, match="has been denied already"):
        await kernel.resume(paused.run_id, approve=[a])
    assert not bank.texted


async def test_an_approval_covers_only_the_arguments_shown(kernel_for):
    basket, bought = {"tea"}, []

    @tool(approval=True)
    async def buy(items):
        bought.append(items)

    async def shopping(run, _):
        return await run.call(buy, {"items": await run.call(get_basket)})

    async def get_basket():
        return basket

    async def approver(pending, _):
        pending.args["items"].add("only in the copy")
        basket.add("a car")
        return True

    result = await kernel_for("", [buy], shopping, approver=approver).run("?")
    assert (bought, basket) == ([], {"tea", "a car"})
    assert "changed after they were shown" in result.reason


async def test_a_callback_decides_in_place_and_its_wait_spends_no_time(kernel_for, bank):
    asked = []

    async def approver(pending, context):
        asked.append((pending.args["to"], context, now()))
        await asyncio.sleep(1000)
        return {"a": True, "b": "not today", "c": None}[pending.args["to"]]

    kernel = kernel_for(['1. pay("a")\n2. pay("b")\n', 3, '3. text("c")\n4. wait(2, $1)'], approver=approver)
    paused = await kernel.run("?", context="me", budget=Budget(seconds=6))
    assert asked == [("a", "me", 0), ("b", "me", 0), ("c", "me", 3)]  # while the plan still streams
    assert (states(paused), bank.paid) == (["done", "rejected", "pending", "done"], [("a", 1)])
    await asyncio.sleep(1e6)
    assert (await kernel.resume(paused.run_id, approve=ids(paused), context="me")).status == "finished"


async def test_work_before_and_after_a_pause_does_spend_time(kernel_for):
    kernel = kernel_for("1. wait(4)\n2. text($1)\n3. wait(4, $2)", budget=Budget(seconds=6))
    paused = await kernel.run("?")
    result = await kernel.resume(paused.run_id, approve=ids(paused))
    assert (result.status, result.seconds) == ("exhausted", 6)


@pytest.mark.parametrize("answer", [1, object(), RuntimeError("down")])
async def test_only_true_approves(kernel_for, bank, answer):
    def approver(*_):
        if isinstance(answer, Exception):
            raise answer
        return answer

    assert states(await kernel_for('1. pay("a")', approver=approver).run("?")) == ["rejected"]
    assert not bank.paid


async def test_a_callback_is_cancelled_when_its_question_is_moot(kernel_for):
    kernel = kernel_for('1. send("fail")\n2. pay("a")', approver=lambda *_: asyncio.sleep(1000, True))
    with nothing_left_running():
        result = await kernel.run("?")
    assert (states(result), result.seconds) == (["failed", "skipped"], 1)


async def test_waiting_holds_no_permit(kernel_for, bank):
    tools = bank.tools(lambda args: args["to"] == "big", limits=Limits(concurrency=1))

    async def planner(run, to):
        return await run.call("pay", {"to": to})

    kernel = kernel_for("", tools, planner, max_runs=1)
    assert [(await kernel.run(to)).status for to in ("big", "small")] == ["paused", "finished"]


@pytest.mark.parametrize("how", ["plan", "map", "gather", "semaphore"])
async def test_a_planner_s_own_waits_do_not_hide_its_calls(kernel_for, bank, how):
    async def planner(run, _):
        lock = asyncio.Semaphore(2 if how == "semaphore" else 3)

        async def text(run, to):
            async with lock:
                await asyncio.sleep(1.5 * (to == "b"))
                return await run.call("text", {"to": to})

        if how == "gather":
            return await asyncio.gather(*(text(run, to) for to in "abc"))
        if how != "plan":
            return await run.map(text, "abc")
        async with run.plan() as plan:
            handles = [plan.add("text", {"to": await asyncio.sleep(1.5, to)}) for to in "abc"]
        return [await each for each in handles]

    kernel = kernel_for("", planner=planner)
    result = await kernel.run("?")
    assert len(result.pending) == (2 if how == "semaphore" else 3)
    while result.pending:
        result = await kernel.resume(result.run_id, approve=ids(result)[:1])
    assert (result.answer, sorted(bank.texted)) == (["texted a", "texted b", "texted c"], ["a", "b", "c"])


async def test_pausing_is_no_error_for_the_planner_to_handle(kernel_for):
    async def planner(run, _):
        try:
            return await run.call("text", {"to": "a"})
        except BaseException:
            return "swallowed"

    kernel = kernel_for("", planner=planner)
    paused = await kernel.run("?")
    assert (paused.status, paused.answer) == ("paused", None)
    assert (await kernel.resume(paused.run_id, approve=ids(paused))).answer == "texted a"


async def test_a_call_within_a_nested_planner_pauses_the_whole_run(kernel_for, bank, shop):
    turns = [[ToolCall("search", '{"query": "x"}')], [ToolCall("pay", '{"to": "a"}')], "Paid."]
    inner = Scripted(*turns)
    clerk = as_tool(ReAct(), name="clerk", description="", tools=[*bank.tools(), shop.search], model=inner)
    kernel = kernel_for('1. clerk("pay a")\n2. wait(3)', [clerk])
    paused = await kernel.run("?")
    assert [each.tool for each in paused.pending] == ["pay"]
    result = await kernel.resume(paused.run_id, approve=ids(paused))
    assert [(task.tool, task.state) for task in result.tasks] == [
        (name, "done") for name in ("clerk", "search", "pay", "wait")
    ]
    assert (len(inner.requests), len(shop.calls), len(bank.paid), result.usage.model_calls) == (3, 1, 1, 5)


@pytest.mark.parametrize("effect", ["read", "once", "write"])
async def test_a_tool_that_the_pause_cuts_short_is_in_doubt_unless_it_only_reads(kernel_for, bank, effect):
    @tool(effect=effect)
    async def errand(ctx: ToolContext):
        await asyncio.sleep(30)
        return await ctx.run.call("text", {"to": "a"})

    kernel = kernel_for("1. errand()", [errand, *bank.tools()])
    with nothing_left_running():
        paused = await kernel.run("?")
    doubt = [] if effect == "read" else [("errand", "unknown")]
    assert ([(each.tool, each.reason) for each in paused.pending], now()) == (
        [*doubt, ("text", "approval")],
        30,
    )
    result = await kernel.resume(paused.run_id, approve=ids(paused))
    assert (states(result), bank.texted) == (["done", "done"], ["a"])


async def test_streams_end_with_the_pause_and_take_up_from_it(kernel_for):
    kernel = kernel_for('1. search("x")\n2. text($1)')
    async with kernel.stream("?") as events:
        *seen, last = [event async for event in events]
    assert "cancelled" not in [event.task.state for event in seen if event.type == "task"]
    async with kernel.stream_resume(last.result.run_id, approve=ids(last.result)) as events:
        seen = [event async for event in events]
    assert {
        (each.task.tool, each.task.replayed)
        for each in seen
        if each.type == "task" and each.task.ended is not None
    } == {
        ("search", True),
        ("text", False),
    }
    assert "".join(event.text for event in seen if event.type == "answer_delta") == "done"


async def test_memory_keeps_any_object_but_only_so_many_runs():
    handle, seen = object(), []

    async def connect():
        return handle

    @tool(approval=True)
    async def use(connection):
        seen.append(connection)

    model = Roles(plan=["1. connect()\n2. use($1)"], join=["Final Answer: done"])
    kernel = Kernel(Compiler(), model=model, tools=[connect, use], max_paused=2)
    first, second, third = [await kernel.run("?") for _ in range(3)]
    with pytest.raises(UnknownRun, match="no journal"):
        await kernel.resume(first.run_id)
    await kernel.resume(third.run_id, approve=ids(third))
    await kernel.run("?")  # takes the place of the finished run, though that is newer
    await kernel.resume(second.run_id, approve=ids(second))
    assert seen == [handle, handle]


async def test_a_gated_function_need_not_be_one_of_the_run_s_tools(bank, shop):
    async def planner(run, _):
        return await run.call(
            bank.tools()[1], {"to": await run.call(shop.search, {"query": await run.ask("?")})}
        )

    kernel = Kernel(planner, model=(model := Scripted("a")))
    paused = await kernel.run("?")
    assert (await kernel.resume(paused.run_id, approve=ids(paused))).answer == "texted <a>"
    assert (len(shop.calls), len(model.requests)) == (1, 1)


async def test_plan_review_pauses_the_same_way(shop):
    def plan(query):
        return json.dumps([{"id": "1", "goal": "Look", "tool": "search", "args": {"query": query}}])

    model = Roles(plan=[plan("old")], replan=[plan("new")], aggregate=["Found."])
    kernel = Kernel(PlanAndExecute(review=True, check_goal=False), model=model, tools=shop.tools)
    first = await kernel.run("?")
    assert (first.pending[0].tool, first.pending[0].args["steps"][0]["args"]) == (
        "review_plan",
        {"query": "old"},
    )
    second = await kernel.resume(first.run_id, deny={first.pending[0].id: "look for the new one"})
    assert "sent it back: look for the new one" in model.said("replan")[0]
    assert not shop.calls
    assert (await kernel.resume(first.run_id, approve=ids(second))).answer == "Found."
    assert shop.calls == [["search", {"query": "new"}]]
    refused = await kernel.run("?")
    assert (await kernel.resume(refused.run_id, deny=ids(refused))).reason == "the reviewer refused the plan"


def test_settings_are_checked(bank):
    for wrong in ("yes", lambda: True):
        with pytest.raises(TypeError, match="approval must be"):
            bank.tools(wrong)
    with pytest.raises(TypeError, match="approver must be"):
        Kernel(Compiler(), model=Scripted(""), approver=True)
    with pytest.raises(TypeError, match="journal must be"):
        Kernel(Compiler(), model=Scripted(""), journal="runs.db")
    with pytest.raises(TypeError, match="telemetry must be"):
        Kernel(Compiler(), model=Scripted(""), telemetry=True)


async def test_a_paused_run_s_state_can_be_read_without_a_journal():
    kernel = Kernel(
        Compiler(),
        model=Scripted("1. pay(5)", "Finish(paid)"),
        tools=[tool(lambda amount: None, name="pay", approval=True)],
    )
    paused = await kernel.run("Pay?")
    state, (call,) = await kernel.state(paused.run_id), paused.pending
    assert (state.status, state.pending) == ("paused", [call])
    await kernel.resume(paused.run_id, approve=[call.id])
    state = await kernel.state(paused.run_id)
    assert (state.answer, state.pending, state.asked) == ("paid", [], {call.id: call})
    with pytest.raises(UnknownRun):
        await kernel.state("another")
