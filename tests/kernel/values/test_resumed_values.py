"""After a resume, and after a deploy that changes a result's class, the model is sent what it was before."""

import dataclasses
import itertools
import json
import pickle
from collections import namedtuple
from typing import Any, Generic, TypeVar

import pytest
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    RootModel,
    computed_field,
    create_model,
    field_serializer,
    model_serializer,
)

from fanjoin import Compiler, JournalError, Kernel, tool
from fanjoin.kernel.replay.stored_runs import read_state
from fanjoin.kernel.values import classes
from fanjoin.kernel.values.codec import decode
from fanjoin.kernel.values.convert import digest, to_text
from support.journals import Notebook
from support.models import Scripted

T = TypeVar("T")
ticks = itertools.count()


class Order(BaseModel):
    id: int = 1

    @computed_field
    @property
    def age(self) -> int:
        return next(ticks)


class Shipment(BaseModel):
    orders: list[Order]


class Stamped(BaseModel):
    at: int = 0

    @field_serializer("at")
    def now(self, at):
        return next(ticks)


class Card(BaseModel):
    number: str

    @field_serializer("number")
    def mask(self, number):
        return f"**{number[-1]}"


class Sealed(BaseModel):
    order: Order

    @field_serializer("order")
    def mask(self, order):
        return {"id": "hidden", "age": "hidden"}


class Money(BaseModel):
    cents: int

    @model_serializer
    def text(self):
        return f"{self.cents} cents"


class Swapped(BaseModel):
    a: int = Field(alias="b")
    b: int = Field(alias="a")


class Page(BaseModel, Generic[T]):
    items: list[T]


@dataclasses.dataclass(slots=True)
class Box:
    content: object


def user(name="User", *, extra="ignore", **changes):
    fields = {"name": (str, ...), "token": (str, Field(exclude=True))} | changes
    kept = {key: each for key, each in fields.items() if each}
    return create_model(name, __config__=ConfigDict(extra=extra), **kept)


@pytest.fixture(autouse=True)
def same_tool_descriptions(monkeypatch):
    """Prompts describe the class of a tool's result. These tests are about the results themselves."""
    monkeypatch.setattr("fanjoin.kernel.tools.tool.result_schema", lambda hint: {})


class Program:
    """A run that is shown a value, pauses at `pay`, and is shown everything again in its last prompt."""

    def __init__(self, value, hint=None, *, plan="", pay="pay()", takes=Any):
        self.value, self.hint, self.takes = value, hint or type(value), takes
        self.journal, self.paid, self.taken = Notebook(), [], []
        self.model = Scripted(f"1. get()\n{plan}", f"Replan: more\n5. {pay}", "Final Answer: done")

    def kernel(self):
        async def get() -> self.hint:
            return self.value

        async def take(value: self.takes) -> Any:
            self.taken.append(value)
            return value

        @tool(effect="write", approval=True)
        async def pay(value: self.takes = None) -> str:
            self.paid.append(value)
            return "paid"

        return Kernel(Compiler(examples=()), model=self.model, tools=[get, take, pay], journal=self.journal)

    async def pause(self):
        self.paused = await self.kernel().run("?", run_id="r")
        return self

    def deploy(self, hint):
        classes._named.clear()  # as in a new process
        self.hint = hint

    async def resume(self):
        result = await self.kernel().resume("r", approve=[self.paused.pending[0].id])
        assert result.status == "finished"
        return result

    async def assert_shown_the_same(self):
        result = await self.resume()
        before, after = (self.model.requests[index].messages for index in (1, -1))
        assert after[: len(before)] == before
        assert "SECRET" not in f"{self.model.requests}{result.trace}"
        shown = [(task["args"], task["value"]) for task in self.paused.trace["tasks"][:-1]]
        assert [(task["args"], task["value"]) for task in result.trace["tasks"][: len(shown)]] == shown
        return result


VALUES = {
    "root": lambda: RootModel[list[int]]([1, 2]),
    "root of text": lambda: RootModel[str]("a"),
    "root of models": lambda: RootModel[dict[str, Order]]({"a": Order()}),
    "computed": Order,
    "computed within a model": lambda: Shipment(orders=[Order(), Order()]),
    "computed within containers": lambda: {"a": [(Order(), Box(Order()))], 3: Stamped()},
    "many": lambda: [Order(id=id) for id in range(100)],
    "serializer that reads the clock": Stamped,
    "mask": lambda: Card(number="SECRET1"),
    "masked holder": lambda: Sealed(order=Order()),
    "model serializer": lambda: Money(cents=5),
    "aliases": lambda: Swapped(a=1, b=2),
    "generic": lambda: Page[Order](items=[Order()]),
    "excluded": lambda: [user()(name="ann", token="SECRET")],
}


@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
@pytest.mark.parametrize("in_memory", [False, True])
async def test_the_model_is_shown_the_same_and_tools_get_instances(make, in_memory):
    program = Program(value := make(), plan="2. take($1)", pay="pay($1)")
    if in_memory:
        program.journal = None
        kernel = program.kernel()
        program.kernel = lambda: kernel
    await (await program.pause()).assert_shown_the_same()
    assert (program.paid, type(program.paid[0])) == ([value], type(value))


@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
async def test_the_model_is_shown_the_same_when_every_class_is_gone(make, monkeypatch):
    program = await Program(make(), Any, plan="2. take($1)").pause()
    monkeypatch.setattr(classes.Classes, "find", lambda *_: None)
    await program.assert_shown_the_same()


async def test_a_reference_reads_the_computed_field_that_it_read_before():
    program = await Program(Order(), plan="2. take($1.age)", pay="pay($1.age)").pause()
    await program.assert_shown_the_same()
    assert program.paid == program.taken == [program.paused.trace["tasks"][1]["value"]]


async def test_a_result_keeps_its_view_within_a_model_that_validation_made():
    program = Program(Order(), plan='2. take({"orders": [$1]})', pay='pay({"orders": [$1]})', takes=Shipment)
    await (await program.pause()).assert_shown_the_same()
    assert program.paid == [Shipment(orders=[Order()])]


async def test_a_view_does_not_undo_the_mask_of_its_holder():
    program = await Program(Order(), plan='2. take({"order": $1})', takes=Sealed).pause()
    assert program.paused.trace["tasks"][1]["value"] == {"order": {"id": "hidden", "age": "hidden"}}


DEPLOYS = {
    "renamed": lambda: user("Customer"),
    "removed": lambda: dict,
    "gained a field": lambda: user(plan=(str, "free")),
    "gained a required field": lambda: user(plan=(str, ...)),
    "lost a field": lambda: create_model("User", token=(str, Field(exclude=True))),
    "lost the excluded field": lambda: user(token=None, extra="allow"),
    "excludes another field": lambda: create_model("User", name=(str, Field(exclude=True)), token=(str, ...)),
    "excludes nothing": lambda: user(token=(str, ...)),
}


@pytest.mark.parametrize("change", DEPLOYS)
@pytest.mark.parametrize("nested", [False, True])
async def test_a_deploy_changes_nothing_that_the_model_sees(change, nested):
    old, new = user(), DEPLOYS[change]()
    value, at = old(name="ann", token="SECRET"), "$1.a[0]" if nested else "$1"
    program = Program(
        {"a": [value]} if nested else value,
        dict[str, list[old]] if nested else old,
        plan=f"2. take({at}.name)\n3. take({at}.token)",
        pay=f"pay({at})",
    )
    await program.pause()
    program.deploy(dict[str, list[new]] if nested else new)
    program.model._replies = (
        *program.model._replies[:2],
        f"Replan: again\n6. take({at}.token)",
        "Final Answer: x",
    )
    result = await program.assert_shown_the_same()
    assert (type(program.paid[0]), result.tasks[-1].state, program.taken) == (new, "rejected", ["ann"])
    assert getattr(program.paid[0], "token", "SECRET") == "SECRET"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (dataclasses.make_dataclass("P", "xy"), dataclasses.make_dataclass("P", "x", slots=True)),
        (
            dataclasses.make_dataclass("P", "xy"),
            dataclasses.make_dataclass("P", [*"xy", ("z", list, dataclasses.field(default_factory=list))]),
        ),
        (namedtuple("P", "x y"), namedtuple("P", "x y z", defaults=[0])),
    ],
)
async def test_other_records_may_change_too(old, new):
    program = await Program(old(1, 2), plan="2. take($1.y)", pay="pay($1)").pause()
    program.deploy(new)
    await program.assert_shown_the_same()
    assert (type(program.paid[0]), repr(program.paid[0])[:5]) == (new, "P(x=1")


async def test_a_field_that_is_excluded_by_a_rule_cannot_be_read():
    kind = user(token=(str, Field(exclude_if=bool)))
    program = await Program(kind(name="ann", token="SECRET"), plan="2. take($1.token)").pause()
    await program.assert_shown_the_same()


async def test_an_object_that_a_tool_gives_again_is_read_again():
    program = await Program(Order(), plan="2. take($1.age)\n3. get(after=$2)\n4. take($3.age)").pause()
    first, second = program.taken
    assert first < second


async def test_a_record_that_is_changed_in_place_is_read_again():
    async def planner(run, question):
        order = await run.step("order", Order)
        before = to_text(order), digest(order)
        assert (to_text(order), digest(order)) == before
        order.id = 2
        return json.loads(to_text(order))["id"]

    result = await Kernel(planner, model=Scripted(""), journal=Notebook()).run("?")
    assert pickle.loads(pickle.dumps(result)).answer == 2


async def test_records_that_are_too_large_to_show_keep_their_own_digests():
    cards = [Card(number=digit * 6_000_000) for digit in "12"]

    async def planner(run, question):
        return [digest(each) for each in await run.step("cards", lambda: cards)]

    result = await Kernel(planner, model=Scripted(""), journal=Notebook()).run("?")
    assert result.answer == [digest(each) for each in cards]


def as_format_1(program):
    def without_view(plain):
        if plain.get("$") == "record":
            return {key: plain[key] for key in ("$", "class", "fields", "hidden", "unset") if key in plain}
        return plain

    lines = program.journal.lines["r"]
    lines[:] = [
        json.dumps(json.loads(line, object_hook=without_view), separators=(",", ":")) for line in lines
    ]


async def paused_in_format_1(value, *, then, pay="pay()"):
    """Its value is in no prompt before the pause."""
    program = Program(value)
    program.model = Scripted(f"1. get()\n2. {pay}", *then, "Final Answer: x")
    as_format_1(await program.pause())
    return program


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("renamed", '{"name": "ann"}'),
        ("gained a field", '{"name": "ann"}'),
        ("gained a required field", '{"name": "ann"}'),
        ("removed", "<User: not shown, as its class is gone and may have excluded fields>"),
    ],
)
async def test_format_1_shows_no_field_that_may_have_been_excluded(change, shown):
    value = user()(name="ann", token="SECRET")
    program = await paused_in_format_1(value, then=["Replan: x\n3. take($1.token)\n4. take($1)"])
    program.deploy(DEPLOYS[change]())
    result = await program.resume()
    assert f"$1 = {shown}\n" in program.model.said(1)
    assert "SECRET" not in f"{program.model.requests}{result.trace}"
    assert [task.state for task in result.tasks[2:]] == [
        "rejected",
        "rejected" if change == "removed" else "done",
    ]


def test_format_1_does_not_take_a_parameters_class_for_the_one_that_is_gone():
    stored = {"$": "record", "class": "gone:User", "fields": {"name": "ann", "token": "SECRET"}}
    found = classes.Classes([user("NewUser", token=(str, ...))], results=[dict])
    assert "SECRET" not in to_text(decode(stored, found))


async def test_format_1_shows_a_record_whose_digest_proves_that_nothing_was_excluded():
    program = await paused_in_format_1(user(token=None)(name="ann"), pay="pay($1)", then=[])
    program.deploy(dict)
    await program.resume()
    assert (program.paid, '$1 = {"name": "ann"}' in program.model.said()) == ([{"name": "ann"}], True)


async def test_format_1_keeps_an_approval_that_needs_a_withheld_record_until_its_class_is_back():
    kind = user()
    program = await paused_in_format_1(kind(name="ann", token="SECRET"), pay="pay($1)", then=[])
    program.deploy(dict)
    with pytest.raises(JournalError):
        await program.resume()
    assert (await read_state(program.journal, "r")).pending[0].args["value"]["name"] == "ann"
    program.deploy(kind)
    await program.resume()
    assert program.paid == [program.value]


async def test_format_1_gives_a_root_model_back():
    program = await paused_in_format_1(RootModel[list[int]]([1, 2]), pay="pay($1[1])", then=[])
    await program.resume()
    assert (program.paid, "$1 = [1, 2]" in program.model.said()) == ([2], True)
