"""A large run is right, does work in step with its size, and lets other runs go on.

Work is counted in function calls, which no clock can blur. Benchmark `stalls` has the times.
"""

import asyncio
import cProfile
import json
from itertools import pairwise

import pytest

from fanjoin import Budget, Compiler, Kernel, tool
from fanjoin.adapters import SQLiteJournal
from fanjoin.bench.cases.stalls import MODES, measure
from fanjoin.bench.cases.support.large_runs import RUNS
from fanjoin.dispatch.fetching import STARTS_PER_TURN
from fanjoin.kernel.values.previews import quoted_preview, shorten
from support import real_time
from support.journals import Notebook
from support.models import Scripted
from support.runs import run_plan, states

# Each of their model calls is sent all that came before, so their work does grow faster than their turns.
RESENDING = {"native-turns", "text-turns", "replans"}


def calls_made(name, scale):
    large = RUNS[name](scale)
    with cProfile.Profile() as profile:
        measure(large, "plain")
    return sum(each.callcount for each in profile.getstats())


@pytest.mark.slow
@pytest.mark.parametrize("name", [each for each in RUNS if each not in RESENDING])
def test_work_grows_no_faster_than_the_run(name):
    measure(RUNS[name](1), "plain")  # pays for imports
    # Quadratic work would give 16. A little over 4 is the one-off cost of shortening a long result.
    assert calls_made(name, 4) < 5 * calls_made(name, 1)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["each-write", "models", "shared-by-writes", "approvals", "native-turns"])
def test_every_task_of_a_large_run_ends_as_it_should(name, mode):
    assert measure(RUNS[name](1), mode).seconds > 0  # it raises if any did not


async def test_tasks_that_become_ready_together_start_over_several_turns_of_the_loop():
    started, seen = [], []

    @tool(effect="read")
    async def numbers() -> list[int]:
        return list(range(500))

    @tool(effect="read")
    async def note(n: int) -> int:
        started.append(n)
        return n

    async def neighbour():
        while len(started) < 500:
            seen.append(len(started))
            await asyncio.sleep(0)
        seen.append(len(started))

    _, result = await asyncio.gather(
        neighbour(), run_plan("1. numbers()\n2. note(each($1))", [numbers, note])
    )
    assert result.tasks[1].value == started == list(range(500))
    assert max(after - before for before, after in pairwise(seen)) <= STARTS_PER_TURN


async def test_a_late_bad_line_blocks_a_write_even_behind_a_backlog():
    saved = []

    @tool(effect="read")
    async def look(n: object) -> object:
        return n

    @tool(effect="read")
    async def double(n: int) -> int:
        return 2 * n

    @tool(effect="write")
    async def save(n: int) -> None:
        saved.append(n)

    lines = ['look("no number")', "save(1)", *(f"look([$1, {n}])" for n in range(300)), "double($1)"]
    plan = "\n".join(f"{number}. {line}" for number, line in enumerate(lines, 1))
    result = await run_plan(plan, [look, double, save], budget=Budget(tool_calls=None))
    assert (result.tasks[-1].state, result.tasks[1].cause, saved) == ("rejected", "unsound_plan", [])


@pytest.mark.slow
async def test_the_nearest_of_a_thousand_tools_is_suggested():
    async def look(n: int) -> int:
        return n

    tools = [tool(look, name=f"github_list_repository_thing_{n}") for n in range(1000)]
    result = await run_plan("1. github_get_repository_thing_617(1)", tools)
    assert "github_list_repository_thing_617" in result.tasks[0].error


async def test_large_reads_share_a_call_only_if_all_their_arguments_are_equal():
    calls = []

    @tool(effect="read")
    async def table(last: int) -> list[int]:
        return [*range(5000), last]

    @tool(effect="read")
    async def last_of(rows: list[int]) -> int:
        calls.append(rows[-1])
        await asyncio.sleep(1)
        return rows[-1]

    plan = "1. table(1)\n2. table(2)\n3. last_of($1)\n4. last_of($1)\n5. last_of($2)"
    result = await run_plan(plan, [table, last_of])
    assert [task.value for task in result.tasks[2:]] == [1, 1, 2]
    assert sorted(calls) == [1, 2]


@pytest.mark.parametrize(("changes", "writes"), [(False, 1), (True, 2)])
async def test_a_write_of_a_large_value_is_a_repeat_only_if_the_value_is_as_it_was(changes, writes):
    rows, saved = [{"id": n} for n in range(3000)], []

    @tool(effect="read")
    async def table() -> object:
        if saved and changes:
            rows[1500]["id"] = -1
        return rows

    @tool(effect="write")
    async def save(rows: object) -> None:
        saved.append(rows[1500]["id"])

    model = Scripted("1. table()\n2. save($1)", "3. table()\n4. save($3)", "Finish(done)")
    async with Kernel(Compiler(), model=model, tools=[table, save]) as kernel:
        await kernel.run("?")
    assert saved == [1500, -1][:writes]


@real_time
async def test_a_run_of_many_writes_and_a_large_result_resumes_without_repeating_any(tmp_path):
    saved, rows = [], [{"id": n, "name": "x" * 100} for n in range(3000)]

    @tool(effect="read")
    async def table() -> object:
        saved.append("read")
        return rows

    @tool(effect="write")
    async def save(n: int) -> None:
        saved.append(n)

    @tool(effect="write", approval=True)
    async def publish(rows: object) -> None:
        saved.append(rows)

    lines = ["table()", *(f"save({n})" for n in range(80)), "publish($1)"]
    plan = "\n".join(f"{number}. {line}" for number, line in enumerate(lines, 1))

    def kernel(reply):
        journal = SQLiteJournal(tmp_path / "runs.db")
        return Kernel(Compiler(), model=Scripted(reply), tools=[table, save, publish], journal=journal)

    async with kernel(plan) as first:
        paused = await first.run("?")
    async with kernel("Finish(done)") as second:
        result = await second.resume(paused.run_id, approve=[each.id for each in paused.pending])
    assert (result.answer, set(states(result))) == ("done", {"done"})
    assert saved == ["read", *range(80), rows]


def test_the_ends_of_a_long_text_are_quoted_as_the_whole_would_be():
    text = 'a "b"\n' + "c" * 500_000 + "\\ d"
    short, whole = quoted_preview(text, 200), shorten(json.dumps(text), 200)
    assert (short[:40], short[-20:], len(short)) == (whole[:40], whole[-20:], len(whole))


@pytest.mark.parametrize("turns", [2, 4, 6, 8])
async def test_a_row_that_changes_while_its_table_is_read_ahead_is_stored_as_changed(turns):
    rows, changes = [{"id": n, "left": 1} for n in range(2000)], []

    async def change():
        for _ in range(turns):
            await asyncio.sleep(0)
        rows[0]["left"] = 2

    @tool(effect="read")
    async def stock() -> object:
        changes.append(asyncio.create_task(change()))
        return {"all": rows, "newest": rows[::-1]}

    async def planner(run, question):
        for _ in range(2):
            await run.call("stock")
            await changes[-1]
        return "ok"

    kernel = Kernel(planner, model=Scripted(), tools=[stock], journal=Notebook())
    stored = await kernel.resume((await kernel.run("?")).run_id)
    assert stored.tasks[1].value["newest"][-1]["left"] == 2
