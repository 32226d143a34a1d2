import asyncio
import contextvars
import datetime
import threading
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, PlainSerializer, RootModel, computed_field

from fanjoin import Budget, Compiler, Kernel, Limits, Message, ToolContext, ToolError, as_tool, tool
from support import real_time
from support.models import Scripted
from support.runs import run_plan, solve, states


class Address(BaseModel):
    city: str


def test_the_schema_comes_from_hints_and_docstring():
    @tool
    async def ship(to: Address, ctx: ToolContext[str], speed: Literal["slow", "fast"] = "slow"):
        """Ship a parcel.

        Args:
            speed: How soon.
        """

    assert (ship.name, ship.description, ship.parameters) == ("ship", "Ship a parcel.", ["to", "speed"])
    assert ship.schema["required"] == ["to"]
    speed = {"type": "string", "enum": ["slow", "fast"], "default": "slow", "description": "How soon."}
    assert ship.schema["properties"]["speed"] == speed


def test_a_tool_can_still_be_called_directly():
    assert tool(effect="read")(lambda: 0, name="zero")() == 0


async def test_arguments_arrive_as_their_hinted_types():
    async def book(where: Address, day: datetime.date, /, guests: Annotated[int, Field(gt=0)] = 2):
        return where, day, guests

    result = await run_plan('1. book({"city": "Oslo"}, "2027-01-02")\n2. book({}, "soon", 0)', [book])
    assert result.tasks[0].value == (Address(city="Oslo"), datetime.date(2027, 1, 2), 2)
    assert all(fault in result.tasks[1].error for fault in ("where.city", "day:", "guests:"))


async def test_a_reference_reads_the_data_of_models_and_dataclasses_and_passes_objects_whole(shop):
    @dataclass
    class Customer:
        address: Address
        _secret: str = "hunter2"

    async def find():
        return Customer(Address(city="Oslo"))

    async def greet(customer: Customer):
        return customer.address.city

    result = await run_plan(
        "1. find()\n2. echo($1.address.city)\n3. greet($1)\n4. echo($1._secret)", [find, greet, shop.echo]
    )
    assert [task.value for task in result.tasks[1:]] == ["Oslo", "Oslo", None]


async def test_what_a_partial_binds_is_hidden_and_cannot_be_overridden():
    async def fetch(url: str, key: str, **more):
        return key == "sk-secret"

    model = Scripted('1. fetch("a")\n2. fetch("a", key="mine")', "ok")
    result = await solve(Compiler(), model, [partial(fetch, key="sk-secret")])
    assert [task.value for task in result.tasks] == [True, True]
    assert "sk-secret" not in f"{model.requests} {result.trace}"


async def test_loose_hints_and_composed_schemas_take_what_they_promise():
    async def ship(to: list[Address], note: str = None):  # noqa: RUF013
        return to[0].city

    async def merge(**args):
        return args

    schema = {"properties": {"a": {}}, "allOf": [{"properties": {"b": {}}}]}
    result = await run_plan(
        '1. ship([{"city": 7}], None)\n2. merge(a=1, b=2)', [ship, tool(merge, schema=schema)]
    )
    assert [task.value for task in result.tasks] == ["7", {"a": 1, "b": 2}]


async def test_a_result_is_shown_as_its_own_serialisers_say_even_if_they_raise(shop):
    class Login(BaseModel):
        password: Annotated[str, PlainSerializer(lambda _: "***")]

    class Broken(BaseModel):
        @computed_field
        def ratio(self) -> float:
            return 1 / 0

    async def fetch():
        return {"login": Login(password="hunter2"), "ids": RootModel[list[int]]([1, 2])}

    async def broken():
        return Broken()

    model = Scripted("1. fetch()\n2. echo(each($1.ids))\n3. broken()", "ok")
    result = await solve(Compiler(), model, [fetch, broken, shop.echo])
    assert '$1 = {"login": {"password": "***"}, "ids": [1, 2]}\n$2 = [1, 2]' in model.said()
    assert result.trace["tasks"][2]["value"] == "<Broken: it cannot be read>"


async def test_a_json_schema_with_a_callable_is_a_tool():
    async def find(**args):
        return args

    schema = {
        "properties": {"zip": {"type": "string"}, "n": {"type": "integer", "minimum": 1}},
        "required": ["zip"],
    }
    result = await run_plan(
        '1. find(12345, n=2)\n2. find("a", 0)\n3. find("a", m=1)', [tool(find, schema=schema)]
    )
    assert (result.tasks[0].value, states(result)) == (
        {"zip": "12345", "n": 2},
        ["done", "rejected", "rejected"],
    )


@pytest.mark.parametrize(
    ("mishap", "error"),
    [
        (ValueError("no"), "ValueError: no"),
        (asyncio.CancelledError(), "CancelledError"),
        (SystemExit(3), "SystemExit: 3"),
        (TimeoutError("its own"), "TimeoutError: its own"),
        (ExceptionGroup("group", [KeyError("k")]), "KeyError: 'k'"),
        ("hang", "timed out after 2 s"),
        ("cancel", "CancelledError"),
    ],
)
async def test_whatever_a_tool_does_fails_its_task_alone(shop, mishap, error):
    @tool(timeout=2)
    async def risky():
        if isinstance(mishap, BaseException):
            raise mishap
        if mishap == "cancel":
            asyncio.current_task().cancel()
        await asyncio.sleep(100)

    result = await run_plan("1. risky()\n2. wait(3)\n3. echo($1)", [risky, *shop.tools])
    assert (states(result), result.tasks[0].error, result.answer) == (
        ["failed", "done", "skipped"],
        error,
        "done",
    )


async def test_the_model_sees_a_tool_error_s_message_but_only_the_class_of_others(shop):
    async def strict():
        raise ToolError("try the full name")

    model = Scripted("1. boom()\n2. strict()", "Finish(done)")
    result = await solve(Compiler(), model, [shop.boom, strict])
    assert ("RuntimeError" in model.said(), "try the full name" in model.said()) == (True, True)
    assert ("hunter2" in model.said(), "hunter2" in result.tasks[0].error) == (False, True)


async def test_a_cancelled_tool_s_clean_up_runs_to_its_end():
    log = []

    async def tidy():
        try:
            await asyncio.sleep(100)
        finally:
            await asyncio.sleep(1)
            log.append("closed")

    result = await run_plan("1. tidy()", [tidy], budget=Budget(seconds=5))
    assert (log, states(result), result.seconds) == (["closed"], ["cancelled"], 6)


async def test_the_context_reaches_tools_and_never_the_model():
    async def whoami(ctx: "ToolContext[Unimportable]"):  # noqa: F821
        return ctx.context["user"] == "tenant-9", ctx.path, ctx.idempotency_key

    model = Scripted('1. whoami()\n2. whoami()\n3. whoami(ctx="forged")', "Finish(done)")
    result = await solve(Compiler(), model, [whoami], context={"user": "tenant-9"}, run_id="r")
    first, second, forged = result.tasks
    assert (first.value[:2], forged.state) == ((True, "run/round1/1"), "rejected")
    assert not any("tenant-9" in message.text for message in model.requests[-1].messages)

    again, other = [
        (await run_plan("1. whoami()", [whoami], context={"user": ""}, run_id=id)).tasks[0] for id in "rs"
    ]
    assert first.value[2] == again.value[2]
    assert len({first.value[2], second.value[2], other.value[2]}) == 3


async def test_a_guard_sees_the_final_arguments_and_the_context(shop):
    guarded = tool(shop.search, guard=lambda args, user: args["query"] == user or "not yours")
    plan = '1. echo("ada")\n2. search($1)\n3. search("bob")\n4. search(each(["ada", "eve"]))'
    result = await run_plan(plan, [shop.echo, guarded], context="ada")
    assert (states(result), result.tasks[2].error) == (
        ["done", "done", "rejected", "rejected"],
        "not allowed: not yours",
    )
    assert {args["query"] for name, args in shop.calls if name == "search"} == {"ada"}


async def refusing_guard(args, context):
    return False


@pytest.mark.parametrize("guard", [refusing_guard, lambda *_: None, lambda *_: 1 / 0])
async def test_a_guard_that_does_not_say_yes_refuses(shop, guard):
    assert (states(await run_plan('1. search("a")', [tool(shop.search, guard=guard)])), shop.calls) == (
        ["rejected"],
        [],
    )


async def test_a_guard_is_asked_again_after_a_wait(shop):
    verdicts = iter([True, False])
    result = await run_plan(
        ['1. send("hi")\n', 5], [tool(shop.send, effect="write", guard=lambda *_: next(verdicts))]
    )
    assert (states(result), shop.sent) == (["rejected"], [])


async def test_a_planner_as_a_tool_has_only_its_own_tools_and_no_history(shop):
    inner = Scripted('1. search("a")\n2. boom()', "Finish(found)")
    expert = as_tool(Compiler(), name="expert", description="Ask.", tools=[shop.search], model=inner)
    result = await run_plan(
        '1. expert("q")\n2. echo($1)', [expert, *shop.tools], history=[Message("user", "private")]
    )
    assert [(task.tool, task.state) for task in result.tasks] == [
        ("expert", "done"),
        ("search", "done"),
        ("boom", "rejected"),
        ("echo", "done"),
    ]
    assert (result.tasks[3].value, result.usage.model_calls) == ("found", 4)
    assert result.tasks[1].path.startswith("run/round1/1/solve:")
    assert "private" not in [message.text for message in inner.requests[0].messages]


@real_time
async def test_sync_tools_run_at_once_in_threads_with_the_caller_s_context_variables():
    everyone, tenant = threading.Barrier(100), contextvars.ContextVar("tenant")

    def meet(n: int):
        everyone.wait(timeout=30)
        return tenant.get()

    tenant.set("ada")
    assert (await run_plan(f"1. meet(each({list(range(100))}))", [meet])).tasks[0].value == ["ada"] * 100


@real_time
async def test_a_stuck_thread_does_not_hold_up_the_run_but_keeps_its_permit():
    release, log = threading.Event(), []

    @tool(timeout=0.05, limits=Limits(concurrency=1))
    def stuck(name: str):
        log.append(f"{name} in")
        release.wait(30)
        log.append(f"{name} out")

    assert states(await run_plan('1. stuck("a")', [stuck])) == ["failed"]
    waiting = await run_plan('1. stuck("b")', [stuck], budget=Budget(seconds=0.05))
    release.set()
    await run_plan('1. stuck("c")', [tool(stuck, timeout=30)])
    assert (waiting.tasks[0].started, log) == (None, ["a in", "a out", "c in", "c out"])


@real_time
async def test_partials_callable_objects_and_stop_iteration_work_as_tools(shop):
    class Doubler:
        async def __call__(self, n: int):
            return 2 * n

    tools = [
        tool(Doubler(), name="double"),
        partial(shop.add, 10),
        tool(lambda: next(iter(())), name="empty"),
    ]
    result = await run_plan("1. double(2)\n2. add(1)\n3. empty()", tools)
    assert [task.value for task in result.tasks] == [4, 11, None]
    assert "StopIteration" in result.tasks[2].error


def fine(): ...
def join(): ...
def spread(*items): ...
def unknown_type(x: "Nowhere"): ...  # noqa: F821
def generator():
    yield


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tool(lambda: 0), "give it a name="),
        (lambda: tool(join), "ends a plan"),
        (lambda: tool(spread), r"instead of \*args"),
        (lambda: tool(unknown_type), "cannot be found"),
        (lambda: tool(generator), "not yield"),
        (lambda: tool(fine, effect="writes"), "effect must be one of"),
        (lambda: tool(fine, timeout=0), "timeout must be"),
        (lambda: tool(fine, limits=4), "limits must be a Limits"),
        (lambda: tool(fine, schema={"type": "dict"}), "schema is not valid"),
        (lambda: tool("search"), "must be a function"),
        (lambda: Kernel(Compiler(), model=Scripted(), tools=[fine, tool(join, name="fine")]), "two tools"),
        (lambda: Kernel(Compiler(), model=Scripted(), tools=fine), "a list of functions"),
    ],
)
def test_a_caller_s_mistake_raises_at_construction(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


async def test_an_argument_too_large_for_json_is_rejected_and_not_replaced_by_a_note():
    save = tool(lambda rows: None, name="save", schema={"properties": {"rows": {}}})
    result = await solve(lambda run, _: run.call(save, {"rows": ["x" * 1000] * 6000}))
    assert (result.tasks[0].state, "too large" in result.tasks[0].error) == ("rejected", True)
