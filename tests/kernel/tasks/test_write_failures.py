"""A write that was started is made again only if it has said that nothing happened."""

import asyncio
import dataclasses
import datetime
import http.client
import ssl
import urllib.error
import uuid
from decimal import Decimal

import httpx
import pydantic
import pytest

from fanjoin import Compiler, Kernel, OutcomeUnknown, Throttled, ToolContext, ToolError, tool
from support.journals import Notebook
from support.models import Scripted
from support.runs import run_plan, solve, states


class APITimeoutError(Exception):
    """As an SDK would define it."""


def wrapping(error):
    wrapper = RuntimeError("the charge failed")
    wrapper.__cause__ = error
    return wrapper


def failing(*errors, **options):
    """A write that raises these in turn, and then succeeds. `keys` has one for each time that it ran."""

    @tool(effect="write", **options)
    async def charge(ctx: ToolContext):
        charge.keys.append(ctx.idempotency_key)
        if len(charge.keys) <= len(errors):
            raise errors[len(charge.keys) - 1]

    charge.keys = []
    return charge


async def twice(write, first="charge()", second="charge()", *others):
    return await solve(
        Compiler(), Scripted(f"1. {first}", f"Replan: again\n2. {second}", "ok"), [write, *others]
    )


@pytest.mark.parametrize(
    ("error", "state", "cause"),
    [
        (httpx.ReadTimeout("slow"), "unknown", "timeout"),
        (TimeoutError(), "unknown", "timeout"),
        (APITimeoutError(), "unknown", "timeout"),
        (wrapping(TimeoutError()), "unknown", "timeout"),
        (ExceptionGroup("two", [KeyError(), httpx.ReadError("reset")]), "unknown", "interrupted"),
        (httpx.RemoteProtocolError("closed"), "unknown", "interrupted"),
        (BrokenPipeError(), "unknown", "interrupted"),
        (http.client.IncompleteRead(b""), "unknown", "interrupted"),
        (ssl.SSLEOFError(), "unknown", "interrupted"),
        (urllib.error.URLError(TimeoutError()), "unknown", "timeout"),
        (asyncio.CancelledError(), "unknown", "interrupted"),
        (OutcomeUnknown("the bank is still thinking"), "unknown", "interrupted"),
        (KeyError("receipt"), "failed", "error"),
        (Throttled(), "failed", "error"),
    ],
    ids=repr,
)
async def test_a_write_that_raised_is_not_repeated(error, state, cause):
    first, second = (await twice(charge := failing(error))).tasks
    assert ((first.state, first.cause), second.cause, len(charge.keys)) == ((state, cause), "repeat", 1)


async def test_a_tool_error_says_that_nothing_happened():
    error = ToolError("declined")
    error.__cause__ = TimeoutError()
    assert states(await twice(failing(error))) == ["failed", "done"]


async def test_the_model_is_told_of_the_doubt_and_no_secret():
    result = await twice(failing(httpx.ReadTimeout("https://bank/?key=hunter2")))
    assert result.tasks[0].feedback == "ReadTimeout, and may have taken effect"


@pytest.mark.parametrize("effect", ["read", "once", "write"])
async def test_outcome_unknown_is_final_for_any_tool(effect):
    charge = failing(OutcomeUnknown("no answer yet"))
    (task,) = (await run_plan("1. charge()", [tool(charge, effect=effect, retries=2)])).tasks
    assert (task.state, task.attempts, task.feedback.startswith("no answer yet")) == ("unknown", 1, True)


async def test_nor_is_it_repeated_by_a_tool_of_the_default_effect():
    assert states(await twice(tool(failing(OutcomeUnknown()), effect="once"))) == ["unknown", "rejected"]


async def test_a_hook_that_rewords_an_exception_cannot_say_that_nothing_happened():
    class Rewording:
        async def around_tool(self, task, context, call):
            try:
                return await call()
            except Exception as error:
                raise ToolError("the bank is slow") from error

    model = Scripted("1. charge()", "Replan: again\n2. charge()", "ok")
    result = await Kernel(Compiler(), model=model, tools=[failing(TimeoutError())], hooks=[Rewording()]).run(
        "?"
    )
    assert (states(result), result.tasks[0].feedback[:16]) == (["unknown", "rejected"], "the bank is slow")


async def test_its_own_retries_keep_one_key():
    result = await twice(charge := failing(httpx.ReadTimeout("slow"), KeyError(), retries=2))
    assert (states(result), len(charge.keys), len(set(charge.keys))) == (["done", "rejected"], 3, 1)


@pytest.mark.parametrize(
    ("errors", "state"),
    [
        ([TimeoutError(), ToolError("duplicate key")], "unknown"),
        ([TimeoutError(), KeyError()], "unknown"),
        ([KeyError(), ToolError("duplicate key")], "failed"),
    ],
)
async def test_a_later_attempt_cannot_speak_for_an_earlier_one(errors, state):
    assert states(await twice(failing(*errors, retries=1))) == [state, "rejected"]


async def test_nor_can_one_that_runs_a_call_in_doubt_again():
    async def charge(amount: int):
        if journal.crashed:
            raise ToolError("duplicate key")
        journal.crashed = Notebook(journal.lines)

    def kernel(journal, *replies):
        return Kernel(
            Compiler(), model=Scripted(*replies), tools=[tool(charge, effect="write")], journal=journal
        )

    journal = Notebook()
    journal.crashed = None
    await kernel(journal, "1. charge(5)", "ok").run("?", run_id="r")
    resumed = kernel(journal.crashed, "Replan: again\n2. charge(5)", "ok")
    (doubt,) = (await resumed.resume("r")).pending
    assert states(await resumed.resume("r", approve=[doubt.id])) == ["unknown", "rejected"]


class Line(pydantic.BaseModel):
    sku: str = pydantic.Field(alias="SKU")
    id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)
    tags: list[str] = pydantic.Field(default_factory=list)
    stamp: str | None = None

    @pydantic.model_validator(mode="after")
    def stamped(self):
        self.stamp = self.stamp or uuid.uuid4().hex
        return self


@dataclasses.dataclass
class Note:
    text: str
    id: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)


@tool(effect="write")
async def charge(
    amount: Decimal = Decimal(1),
    lines: list[Line] | None = None,
    notes: dict[str, Note] | None = None,
    at: datetime.datetime | None = None,
    urgent: bool = False,
    nonce: str = pydantic.Field(default_factory=lambda: uuid.uuid4().hex),
):
    return "charged"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("", ""),
        ("10", '"10.00"'),
        ("2.5", '"25e-1"'),
        ("", "urgent=False"),
        ('at="2027-01-01T12:00:00Z"', 'at="2027-01-01T13:00:00+01:00"'),
        ('lines=[{"SKU": "a"}]', 'lines=[{"tags": [], "SKU": "a"}]'),
        ('lines=[{"SKU": "a", "stamp": null}]',) * 2,
        ('notes={"k": {"text": "hi"}}', 'notes={"k": {"text": "hi"}}'),
    ],
)
async def test_two_spellings_are_one_write(first, second):
    assert states(await twice(charge, f"charge({first})", f"charge({second})")) == ["done", "rejected"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("10", "10.01"),
        ("", "urgent=True"),
        ('nonce="a"', 'nonce="b"'),
        ('lines=[{"SKU": "a"}]', 'lines=[{"SKU": "b"}]'),
        ('lines=[{"SKU": "a"}]', 'lines=[{"SKU": "a", "tags": ["gift"]}]'),
        ('"1e999999999"', '"2e999999999"'),
    ],
)
async def test_what_was_asked_for_tells_writes_apart(first, second):
    assert states(await twice(charge, f"charge({first})", f"charge({second})")) == ["done", "done"]


async def test_a_record_that_is_passed_on_counts_whole():
    async def draft() -> Line:
        return Line(SKU="a")

    result = await twice(charge, "draft()\n3. charge(lines=[$1])", "draft()\n4. charge(lines=[$2])", draft)
    assert states(result) == ["done"] * 4
