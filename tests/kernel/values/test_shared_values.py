"""A large value is stored once, however many tasks take it."""

import json
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from fanjoin import Compiler, JournalError, Kernel, tool
from fanjoin.bench import view
from fanjoin.kernel.journal.index import JournalIndex
from fanjoin.kernel.trace.reading import read_traces
from fanjoin.kernel.trace.repeats import with_repeats
from fanjoin.kernel.values import codec, convert
from fanjoin.kernel.values.convert import digest, to_json
from fanjoin.kernel.values.digests import digest_arguments
from fanjoin.kernel.values.memo import Memo
from fanjoin.kernel.values.state import state_of
from support.journals import Notebook
from support.models import Scripted

MARK = "needle"
TEXT = MARK + "x" * 60_000
ROWS = [{"id": id, "name": MARK if id == 7 else "a name of thirty characters...."} for id in range(1500)]
TASKS = 12


class Document(BaseModel):
    body: Any
    page: int = 0


class Handle:
    def __str__(self):
        return TEXT


def kernel_for(value, calls, hint=Any, journal=None):
    async def get() -> Any:
        return value

    async def use(doc: hint, i: int) -> int:
        return i

    @tool(effect="write", approval=True)
    async def pay(doc: Any) -> str:
        return "paid"

    plan = "\n".join(f"{id}. {call}" for id, call in enumerate(["get()", *calls, "pay($1)"], 1))
    return Kernel(
        Compiler(examples=(), max_result_chars=5),
        model=Scripted(plan, "Final Answer: done"),
        tools=[get, use, pay],
        journal=journal,
    )


def calls_with(argument):
    return [f"use({argument.replace('#', str(i))}, {i})" for i in range(TASKS)]


WAYS = {
    "text": (TEXT, calls_with("$1"), str),
    "rows": (ROWS, calls_with("$1"), Any),
    "bytes": (TEXT.encode(), calls_with("$1"), bytes),
    "each": (ROWS, [f"use($1, each({list(range(TASKS))}))"], Any),
    "in a list": (ROWS, calls_with("[#, $1]"), Any),
    "in a dict": (TEXT, calls_with('{"n": #, "doc": [$1]}'), Any),
    "in a record": (ROWS, calls_with('{"page": #, "body": $1}'), Document),
    "a field": (Document(body=ROWS), calls_with("$1.body"), Any),
    "copied by validation": (ROWS, calls_with("$1"), list[dict[str, Any]]),
    "with no lasting form": (Handle(), calls_with("$1"), Any),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
async def test_it_stands_once_in_the_journal_and_in_the_trace(way):
    kernel = kernel_for(*WAYS[way], journal := Notebook())
    paused = await kernel.run("?", run_id="r")
    result = await kernel.resume("r", approve=[each.id for each in paused.pending])
    assert {task.state for task in result.tasks[:-1]} == {"done"}
    assert len("".join(journal.lines["r"])) < 1.9 * len(convert.to_text(WAYS[way][0]))
    for trace in (paused.trace, result.trace, (await kernel.resume("r")).trace):
        assert json.dumps(trace).count(MARK) == 1
    saved = json.loads(json.dumps(paused.trace))
    (read,) = read_traces(saved)
    assert [task.args for task in read.tasks] == [to_json(task.args) for task in paused.tasks]
    assert (saved, "<html" in view(saved)) == (paused.trace, True)


@pytest.mark.parametrize("value", [TEXT, ROWS], ids=["text", "rows"])
async def test_loaded_tasks_hold_one_object(value):
    kernel = kernel_for(value, calls_with("$1"), journal=Notebook())
    paused = await kernel.run("?", run_id="r")
    await kernel.resume("r", approve=[paused.pending[0].id])
    loaded = [task.args["doc"] for task in (await kernel.resume("r")).tasks[1:]]
    assert (loaded[0], len(set(map(id, loaded)))) == (value, 1)


@pytest.mark.slow
async def test_a_journal_that_is_cut_anywhere_goes_on_and_stores_it_once():
    await kernel_for(ROWS, calls_with("[$1]")[:2], journal=(whole := Notebook())).run("?", run_id="r")
    for length in range(1, len(whole.lines["r"]) + 1):
        result = await kernel_for(
            ROWS, calls_with("[$1]")[:2], journal=(cut := whole.cut("r", length))
        ).resume("r")
        assert result.tasks[0].value in (ROWS, None)  # `None` if the cut left it in doubt
        assert "".join(cut.lines["r"]).count(MARK) <= 1


async def test_a_journal_that_lacks_a_shared_part_is_damaged():
    await kernel_for(TEXT, [], journal=(journal := Notebook())).run("?", run_id="r")
    journal.lines["r"] = [line.replace('{"shared":{"', '{"shared":{"x') for line in journal.lines["r"]]
    JournalIndex("r", journal.lines["r"])
    with pytest.raises(JournalError, match="damaged"):
        await kernel_for(TEXT, [], journal=journal).resume("r")


@pytest.mark.parametrize("changed", [2, True, 1.0])
async def test_a_value_that_is_changed_in_place_is_not_taken_for_its_old_state(changed):
    rows, read = [{"id": id} for id in range(500)], []

    async def planner(run, question):
        before = await run.step("before", lambda: rows)
        read.append(repr(before[1]))
        before[1]["id"] = changed
        read.append(repr((await run.step("after", lambda: rows))[1]))
        await run.call(tool(lambda: "paid", name="pay", approval=True))

    kernel = Kernel(planner, model=Scripted(""), journal=Notebook())
    await kernel.resume((await kernel.run("?")).run_id)
    assert read == ["{'id': 1}", f"{{'id': {changed}}}"] * 2


async def test_lists_that_were_only_equal_come_back_apart():
    kernel = kernel_for([[0] * 500, [0] * 500], [], journal=Notebook())
    first, second = (await kernel.resume((await kernel.run("?")).run_id)).tasks[0].value
    assert (first == second, first is second) == (True, False)


@pytest.mark.parametrize("way", ["rows", "each", "in a list", "copied by validation"])
async def test_it_is_not_written_out_again_for_each_task(way, monkeypatch):
    visits = []

    def counting(function):
        def counted(*args):
            visits.extend(each for each in args if type(each) is dict and each.get("name") == MARK)
            return function(*args)

        return counted

    monkeypatch.setattr(convert, "_convert", counting(convert._convert))
    monkeypatch.setattr(codec.Encoder, "_composite", counting(codec.Encoder._composite))
    assert (await kernel_for(*WAYS[way], Notebook()).run("?")).trace
    assert len(visits) < TASKS / 2


async def test_an_ordinary_trace_has_no_repeats():
    trace = (await kernel_for("x" * 20_000, calls_with("$1")).run("?")).trace
    assert ("repeats" in trace, trace["tasks"][2]["args"]["doc"]) == (False, "x" * 20_000)


async def test_a_trace_says_where_a_repeated_value_stands():
    trace = (await kernel_for(TEXT, calls_with("[$1]")[:1]).run("?")).trace
    assert (trace["version"], trace["tasks"][1]["args"]["doc"]) == (1, ["<the same as tasks.0.value>"])
    assert trace["repeats"][0] == {"at": ["tasks", 1, "args", "doc", 0], "same_as": ["tasks", 0, "value"]}
    assert with_repeats(trace)["pending"][0]["args"] == {"doc": TEXT}
    with pytest.raises(ValueError, match="damaged trace: repeats"):
        read_traces(trace | {"repeats": [{"at": ["tasks", 9, "value"], "same_as": []}]})


LARGE = ["é" * 10_000, ROWS[:40], tuple(range(40)), set(range(40)), Document(body=(1, b"a")), "x" * 2_600_000]
arguments = st.recursive(
    st.one_of(
        st.integers(0, len(LARGE) - 1).map(LARGE.__getitem__), st.text(max_size=2), st.floats(), st.none()
    ),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner),
        st.dictionaries(st.text(max_size=2) | st.integers(0, 1), inner, max_size=3),
    ),
    max_leaves=5,
)


@pytest.mark.slow
@given(st.lists(st.dictionaries(st.text(max_size=2), arguments, max_size=3), max_size=2))
def test_the_digest_of_arguments_keeps_its_value(calls):
    with Memo():
        assert [digest_arguments(args) for args in calls * 2] == [digest(args) for args in calls] * 2


def test_the_digest_of_arguments_follows_a_change_in_place():
    args = {"rows": [{"id": id} for id in range(5000)]}
    with Memo():
        before = digest_arguments(args)
        args["rows"][1]["id"] = True
        assert before != digest_arguments(args) == digest(args)


def test_a_value_that_holds_itself_or_keeps_doubling_has_no_state():
    circular, doubling = [], ["x" * 1000]
    circular.append(Document(body=circular))
    for _ in range(60):
        doubling = [doubling, doubling]
    assert (state_of(circular), state_of(doubling)) == (None, None)
