import asyncio
import dataclasses
import datetime
import enum
from decimal import Decimal

import pydantic
import pytest

from fanjoin import (
    Budget,
    Compiler,
    JournalError,
    Kernel,
    Message,
    ReAct,
    RunBusy,
    SelfConsistency,
    ToolContext,
    tool,
)
from fanjoin.adapters import Usage
from support.journals import Notebook
from support.models import Roles, Scripted
from support.runs import nothing_left_running, states


async def interrupt(kernel, after, **options):
    """Leave the journal as a crash `after` that many seconds would."""
    journal = kernel.journal
    running = asyncio.create_task(kernel.run("?", run_id="r", **options))
    await asyncio.sleep(after)
    left = Notebook(journal.lines)
    running.cancel()
    await asyncio.wait([running])
    return left


def compiler(plan, tools, journal=None, join="Final Answer: done", **options):
    compiler.model = Roles(plan=[plan], join=[join])
    return Kernel(Compiler(), model=compiler.model, tools=tools, journal=journal or Notebook(), **options)


async def test_a_finished_run_gives_its_result_again(shop):
    kernel = compiler('1. search("a")', shop.tools)
    first = await kernel.run("?", run_id="r", history=[Message("user", "Before.")])
    for again in (await kernel.run("?", run_id="r"), await kernel.resume("r")):
        assert (again.answer, again.messages, again.usage) == (first.answer, first.messages, first.usage)
        assert again.tasks == [dataclasses.replace(task, replayed=True) for task in first.tasks]
    assert (len(shop.calls), len(compiler.model.requests)) == (1, 2)
    with pytest.raises(ValueError, match="with another question"):
        await kernel.run("Something else?", run_id="r")


async def test_a_call_in_doubt_runs_again_only_if_approved_and_with_the_same_key():
    keys = []

    @tool(effect="write")
    async def charge(ctx: ToolContext):
        keys.append(ctx.idempotency_key)
        await asyncio.sleep(10)

    left = await interrupt(compiler("1. charge()", [charge]), 5, budget=Budget(tool_calls=1))
    kernel = compiler("", [charge], left, approver=lambda *_: True)
    paused = await kernel.resume("r")
    (doubt,) = paused.pending
    assert (states(paused), doubt.reason, len(keys)) == (["unknown"], "unknown", 1)

    denied = await compiler("", [charge], Notebook(left.lines)).resume("r", deny=[doubt.id])
    assert (denied.status, states(denied), len(keys)) == ("finished", ["unknown"], 1)
    assert "may have taken effect" in compiler.model.said("join")[0]

    approving = asyncio.create_task(kernel.resume("r", approve=[doubt.id]))
    await asyncio.sleep(5)
    crashed_again = compiler("", [charge], Notebook(left.lines))
    assert (states(await approving), keys) == (["done"], keys[:1] * 2)
    # That approval was for one more try, however often it is sent.
    (second_doubt,) = (await crashed_again.resume("r", approve=[doubt.id])).pending
    assert (second_doubt.id != doubt.id, len(keys)) == (True, 2)


async def test_a_write_in_doubt_is_not_repeated_by_a_replan(shop):
    left = await interrupt(compiler('1. send("a", 10)', shop.tools), 5)
    model = Roles(join=['Replan: again\n2. send("a", 10)', "Final Answer: unsure"])
    kernel = Kernel(Compiler(), model=model, tools=shop.tools, journal=left)
    result = await kernel.resume("r", deny=[(await kernel.resume("r")).pending[0].id])
    assert states(result) == ["unknown", "rejected"]


async def test_a_plan_cut_by_a_crash_is_a_cut_stream(shop):
    plan = ['1. search("a")\n2. send("b")\n', 10, '3. search("c")']
    result = await compiler(plan, shop.tools, await interrupt(compiler(plan, shop.tools), 5)).resume("r")
    assert (states(result), len(shop.calls), shop.sent) == (["done", "skipped"], 1, [])
    assert [request.purpose for request in compiler.model.requests] == ["join"]
    assert "The plan is incomplete" in compiler.model.said("join")[0]


async def test_a_reply_that_nothing_came_of_is_asked_for_again(shop):
    slow = ["Final Answer: half", 10, " and the rest"]
    left = await interrupt(compiler('1. search("a")', shop.tools, join=slow), 5)
    assert (await compiler("", shop.tools, left, join=slow).resume("r")).answer == "half and the rest"


@pytest.mark.parametrize("how", ["cancelled", "closed"])
async def test_a_stopped_run_keeps_the_write_that_it_waited_for(shop, how):
    kernel = compiler('1. send("a", 10)\n2. send("b")', shop.tools)
    with nothing_left_running():
        running = asyncio.create_task(kernel.run("?", run_id="r"))
        await asyncio.sleep(5)
        running.cancel() if how == "cancelled" else await kernel.aclose()
        await asyncio.wait([running])
    assert (states(await kernel.resume("r")), shop.sent) == (["done", "done"], ["a", "b"])


async def test_a_run_whose_provider_failed_goes_on_with_another_model(shop):
    kernel = compiler('1. send("a")', shop.tools, join=[RuntimeError("down")])
    assert (await kernel.run("?", run_id="r")).status == "failed"
    assert (await kernel.resume("r")).status == "failed"
    other = Scripted("Final Answer: sent")
    other.name = "other"
    assert ((await kernel.resume("r", model=other)).answer, shop.sent) == ("sent", ["a"])


async def test_a_reply_that_was_retried_is_replayed_with_its_attempts():
    async def planner(run, _):
        seen = []
        async with run.stream("?") as reply:
            while True:
                try:
                    return [
                        *seen,
                        "".join([seen.append(part) or part async for part in reply]),
                        await run.ask("!"),
                    ]
                except Exception:
                    assert reply.retry()

    model = Scripted(["a", RuntimeError("cut")], ["b"], [10, "c"], retries=1)
    left = await interrupt(Kernel(planner, model=model, journal=Notebook()), 5)
    assert (await Kernel(planner, model=Scripted("d"), journal=left).resume("r")).answer == ["a", "b", "d"]


@pytest.mark.parametrize("budget", [Budget(model_calls=3), Budget(tokens=350), Budget(seconds=35)])
async def test_what_was_spent_stays_spent_until_the_budget_is_raised(budget):
    async def planner(run, _):
        return [await run.ask(f"Question {number}") for number in range(5)]

    def kernel(journal):
        return Kernel(planner, model=model, journal=journal)

    model = Scripted([10, "Reply", Usage(input_tokens=16, output_tokens=100)])
    resumed = kernel(await interrupt(kernel(Notebook()), 25, budget=budget))
    for _ in range(2):
        result = await resumed.resume("r")
        assert (result.status, result.usage.output_tokens) == ("exhausted", 300)
    result = await resumed.resume("r", budget=Budget(model_calls=9, tokens=None, seconds=99))
    assert (result.answer, result.usage.output_tokens) == (["Reply"] * 5, 500)


async def test_a_larger_budget_runs_the_tasks_that_were_refused(shop):
    kernel = compiler('1. search("a")\n2. search("b")\n3. send($2)', shop.tools)
    assert states(await kernel.run("?", run_id="r", budget=Budget(tool_calls=1))) == [
        "done",
        "rejected",
        "skipped",
    ]
    result = await kernel.resume("r", budget=Budget(tool_calls=3))
    assert (result.status, states(result), len(shop.calls)) == ("finished", ["done"] * 3, 2)


async def test_an_early_stop_falls_as_it_fell():
    async def planner(run, question):
        vote = await run.solve(SelfConsistency(samples=5), question)
        return vote, await run.ask("Go on")

    model = Scripted([9, "1"], [9, "1"], [1, "2"], [2, "2"], [3, "2"], [100])
    left = await interrupt(Kernel(planner, model=model, journal=Notebook()), 50)
    result = await Kernel(planner, model=(model := Scripted("1")), journal=left).resume("r")
    assert (result.answer, len(model.requests), result.usage.model_calls) == (("2", "1"), 1, 6)


async def test_results_and_answers_come_back_with_their_types():
    def make():  # as if in another process, where the classes are others
        class Size(enum.Enum):
            BIG = 1

        @dataclasses.dataclass(frozen=True)
        class Line:
            price: Decimal
            size: Size

        class Order(pydantic.BaseModel):
            lines: tuple[Line, ...]
            due: datetime.date

        async def order() -> Order:
            return Order(lines=[Line(Decimal("1.10"), Size.BIG)], due="2027-01-02")

        @tool(approval=True)
        async def ship(what):
            assert what == await order()
            return what

        return Order, [order, ship]

    journal = Notebook()
    output, tools = make()
    paused = await compiler("1. order()\n2. ship($1)\n3. finish($2)", tools, journal).run(
        "?", run_id="r", output=output
    )
    for _ in range(2):
        output, tools = make()
        result = await compiler("", tools, journal).resume("r", approve=[paused.pending[0].id], output=output)
        assert (type(result.answer), result.answer.lines[0].price) == (output, Decimal("1.10"))


async def test_a_value_that_cannot_be_stored_reaches_no_tool_in_a_false_form():
    class Connection:
        pass

    used = []

    async def connect():
        return Connection()

    async def read(through: Connection):
        return "rows"

    async def secret():
        return {"token": pydantic.SecretStr("hunter2")}

    @tool(approval=True)
    async def write(through):
        used.append(through)

    plan = "1. connect()\n2. read($1)\n3. write($1)\n4. secret()\n5. write($4)"
    kernel = compiler(plan, [connect, read, write, secret], journal := Notebook())
    paused = await kernel.run("?", run_id="r")
    result = await kernel.resume("r", approve=[each.id for each in paused.pending])
    assert (states(result), used) == (["done", "done", "rejected", "done", "rejected"], [])
    assert "could not be kept" in result.tasks[2].error
    assert "hunter2" not in str(journal.lines)


async def original(run, _):
    return await run.call("mail", {"to": await run.ask("To whom?")})


async def other_call(run, _):
    await run.ask("To whom?")
    return await run.call("send", {"text": "something else"})


async def no_call(run, _):
    return "done"


async def lost_in_thought(run, _):
    await asyncio.Event().wait()


@pytest.mark.parametrize("planner", [other_call, no_call, lost_in_thought, ReAct()])
async def test_a_planner_that_diverges_is_refused_and_nothing_changes(shop, planner):
    mail = tool(lambda to: shop.send(to), name="mail", approval=True)
    kernel = Kernel(
        original, model=(model := Scripted("Ada")), tools=[mail, *shop.tools], journal=(journal := Notebook())
    )
    approve = [(await kernel.run("?", run_id="r")).pending[0].id]
    before = list(journal.lines["r"])
    with nothing_left_running(), pytest.raises(JournalError, match=r"diverges.*recorded call run/.*original"):
        await kernel.resume("r", approve=approve, planner=planner)
    assert (journal.lines["r"], shop.sent, len(model.requests)) == (before, [], 1)


async def mail_with_default(to: str, copy_to: str = "everyone"):
    pytest.fail("nobody approved these arguments")


async def mail_by_number(to: int):
    pytest.fail("it cannot take a name")


@pytest.mark.parametrize(
    ("changed", "cause"),
    [([], "unknown tool"), ([mail_with_default], "other arguments"), ([mail_by_number], "bad arguments")],
)
async def test_so_are_tools(shop, changed, cause):
    async def planner(run, _):
        async with run.plan() as plan:
            plan.add("mail", {"to": "Ada"}, id=1)
            plan.add(shop.search, {"query": "x"}, id=2)

    async def mail(to: str): ...

    kernel = Kernel(planner, model=Scripted(""), tools=[tool(mail, approval=True)], journal=Notebook())
    approve = [(await kernel.run("?", run_id="r")).pending[0].id]
    with pytest.raises(JournalError, match=f"diverges.*{cause}"):
        await kernel.resume("r", approve=approve, tools=[tool(each, name="mail") for each in changed])
    ungated = await kernel.resume("r", tools=[mail])
    assert [each.id for each in ungated.pending] == approve


@pytest.mark.parametrize("room", range(4))
async def test_a_journal_that_fails_stops_the_run_before_any_unrecorded_side_effect(shop, room):
    journal = Notebook(room=room, delay=0.1)
    with nothing_left_running(), pytest.raises(JournalError, match="disk is full"):
        await compiler('1. send("a")\n2. send("b")\n3. send("c")', shop.tools, journal).run("?", run_id="r")
    assert all(f'"args":{{"text":"{text}"' in "".join(journal.lines["r"]) for text in shop.sent)
    assert (len(shop.sent) <= room, journal.owned) == (True, set())


async def test_a_run_has_one_owner(shop):
    journal = Notebook()
    running = asyncio.create_task(compiler('1. send("a", 10)', shop.tools, journal).run("?", run_id="r"))
    await asyncio.sleep(1)
    with pytest.raises(RunBusy):
        await compiler("", shop.tools, journal).resume("r")
    assert ((await running).status, shop.sent) == ("finished", ["a"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: [lines[0].replace('"format":2', '"format":3'), *lines[1:]], "format 3.*upgrade"),
        (lambda lines: lines[1:], "first entry is missing"),
        (lambda lines: [*lines[:-1], lines[-1][:-5]], "damaged"),
        (lambda lines: [*lines, "[]"], "damaged"),
    ],
)
async def test_entries_that_cannot_be_read_are_refused(shop, change, message):
    await compiler('1. search("a")', shop.tools, journal := Notebook()).run("?", run_id="r")
    with pytest.raises(JournalError, match=message):
        await compiler("", shop.tools, Notebook({"r": change(journal.lines["r"])})).resume("r")


async def test_a_run_that_was_stopped_with_its_time_spent_is_exhausted(shop):
    kernel = compiler('1. send("a", 10)', shop.tools)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(kernel.run("?", run_id="r", budget=Budget(seconds=5)), 2)
    assert ((await kernel.resume("r")).status, shop.sent) == ("exhausted", ["a"])
