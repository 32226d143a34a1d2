"""A recorded reply keeps the meaning that it had, whatever the plan language has come to make of its text.

The fixture holds a run of `Compiler()` for each of these, paused in format 1. Never write it again.
"""

import shutil

import pytest

from fanjoin import Compiler, Kernel
from fanjoin.adapters import SQLiteJournal
from support import REPOSITORY, real_time
from support.models import Scripted
from support.stored_programs import calls, orders, owner, pay

pytestmark = real_time

# By run id: the model's replies up to the pause, and whom the run then pays.
RUNS = {
    "prose after a write": (['1. pay("Ada")\nThat settles it, unless you object.'], "Ada"),
    "prose before an open plan": (['Let me pay her.\n1. pay("Ada")'], "Ada"),
    "a comment": (['1. pay("Ada")  # she has waited long\n2. join()'], "Ada"),
    "a condition as a remark": (['1. owner("A-1")\n2. pay("Ada") if $1 == "Bob"\n3. join()'], "Ada"),
    "both kinds of reference": (['1. owner("A-1")\n2. pay("${1} and $1")\n3. join()'], "Ada and Ada"),
    "a nested call": (['1. pay(owner("A-2"))\n2. join()', 'Replan: plainly\n2. pay("Ada")'], "Ada"),
    "a comprehension": (["1. orders()\n2. [pay(x) for x in $1]", 'Replan: plainly\n3. pay("Ada")'], "Ada"),
    "no plan": (["Ada should be paid.", 'Replan: do it\n1. pay("Ada")'], "Ada"),
}


def open_kernel(path, *replies):
    model = Scripted(*replies)
    return Kernel(Compiler(), model=model, tools=[orders, owner, pay], journal=SQLiteJournal(path))


@pytest.mark.parametrize("run_id", RUNS)
async def test_the_approved_call_is_carried_out_and_no_other(tmp_path, run_id):
    stored = shutil.copy(REPOSITORY / "tests" / "data" / "plans_format_1.sqlite", tmp_path)
    calls.clear()
    async with open_kernel(stored, "Final Answer: Done.") as kernel:
        (pending,) = (await kernel.resume(run_id)).pending
        result = await kernel.resume(run_id, approve=[pending.id])
    assert (result.answer, calls) == ("Done.", [f"pay {RUNS[run_id][1]}"])
