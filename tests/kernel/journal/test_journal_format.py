"""What was stored in format 1 opens in every later version. Never write the fixture again."""

import asyncio
import dataclasses
import datetime
import shutil
from decimal import Decimal

import pytest

from fanjoin import Compiler, Kernel, Message, ReAct, SelfConsistency, as_tool, tool
from fanjoin.adapters import SQLiteJournal, ToolCall
from support import REPOSITORY, real_time
from support.models import Roles

pytestmark = real_time

FIXTURE = REPOSITORY / "tests" / "data" / "journal_format_1.sqlite"


@dataclasses.dataclass
class Invoice:
    total: Decimal
    due: datetime.date


INVOICE = Invoice(Decimal("19.90"), datetime.date(2027, 1, 31))
PLAN = '1. invoice("A-1")\n2. clerk("Who ordered A-1?")\n3. charge($1.total, $2)\n4. join()'


async def by_hand(run, question):
    vote = await run.solve(SelfConsistency(samples=3), question)
    return await run.call("charge", {"amount": await run.step("price", lambda: Decimal(5)), "whom": vote})


def open_kernel(path, model, calls, seconds=0):
    """The program that wrote the fixture."""

    @tool(effect="read")
    async def invoice(order: str) -> Invoice:
        """Give an order's invoice."""
        calls.append("invoice")
        return INVOICE

    @tool(effect="write", approval=True)
    async def charge(amount: Decimal, whom: str) -> str:
        """Take money."""
        calls.append((amount, whom))
        await asyncio.sleep(seconds)
        return "charged"

    clerk = as_tool(ReAct(), name="clerk", description="Ask the clerk.", tools=[invoice])
    return Kernel(Compiler(), model=model, tools=[invoice, clerk, charge], journal=SQLiteJournal(path))


def first_model():
    return Roles(
        plan=[PLAN],
        react=lambda last: [ToolCall("invoice", '{"order": "A-1"}')] if "Who" in last else "Ada",
        join=["Final Answer: Charged."],
        reason=["Final Answer: Ada"],
    )


@pytest.fixture
def calls():
    return []


@pytest.fixture
async def kernel(tmp_path, calls):
    async with open_kernel(
        shutil.copy(FIXTURE, tmp_path), Roles(join=["Final Answer: Resumed."]), calls
    ) as kernel:
        yield kernel


async def test_its_runs_are_listed(kernel):
    assert {run.run_id: run.status for run in await kernel.journal.runs()} == {
        "finished": "finished",
        "paused": "paused",
        "by hand": "paused",
        "killed": "interrupted",
    }


async def test_a_finished_run_gives_its_result(kernel, calls):
    result = await kernel.resume("finished")
    assert (result.answer, result.usage.model_calls, calls) == ("Charged.", 4, [])
    assert [task.value for task in result.tasks] == [INVOICE, "Ada", INVOICE, "charged"]
    assert result.messages[0] == Message("user", "Hello.")


@pytest.mark.parametrize(
    ("run_id", "reason", "amount", "answer"),
    [
        ("paused", "approval", "19.90", "Resumed."),
        ("killed", "unknown", "19.90", "Resumed."),
        ("by hand", "approval", "5", "charged"),
    ],
)
async def test_an_unfinished_run_goes_on(kernel, calls, run_id, reason, amount, answer):
    """This also holds the built-in prompts still: a run whose prompts have changed cannot be replayed."""
    planner = by_hand if run_id == "by hand" else None
    (pending,) = (await kernel.resume(run_id, planner=planner)).pending
    result = await kernel.resume(run_id, approve=[pending.id], planner=planner)
    assert (pending.reason, result.answer, calls) == (reason, answer, [(Decimal(amount), "Ada")])
