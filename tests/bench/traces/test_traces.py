import json

import pytest

from fanjoin import Budget, Compiler, Kernel, Limits, ReAct
from fanjoin.bench import Workload, compare
from fanjoin.bench.simulation.workload import WORKLOADS
from fanjoin.bench.traces.critical_path import critical_path, phases
from fanjoin.bench.traces.spans import span_tree
from fanjoin.kernel.trace.reading import read_traces
from support.models import Scripted
from support.orders import OPENING, QUESTION, Clerk, Orders, calling, guessed
from support.traces import FORMAT_1, PIPELINE, SHAPES, compiled, kernel_for, paused_and_resumed, timed_tools

TRACE = json.loads(FORMAT_1.read_text(encoding="utf-8"))
LINE = json.dumps(TRACE)
PRETTY = json.dumps(TRACE, indent=2, ensure_ascii=False)


def path_of(result):
    """Each stretch as its task's number or call's purpose, its phase, and its end."""
    (trace,) = read_traces(result)
    return [
        (
            getattr(each.span.record, "id", getattr(each.span.record, "purpose", None)),
            each.phase,
            round(each.end, 3),
        )
        for each in critical_path(span_tree(trace))
    ]


def test_a_trace_of_format_1_still_opens():
    (trace,) = read_traces(FORMAT_1)
    path = critical_path(span_tree(trace))
    assert (TRACE["version"], trace.question, len(trace.tasks), len(trace.model_calls)) == (1, "Café?", 7, 4)
    assert [each.span.path for each in path if each.phase == "running"][-1] == "run/round1/7"


async def test_the_fields_of_format_1_are_all_still_written():
    trace = (await kernel_for("each").run("?")).trace
    assert trace.keys() >= TRACE.keys()
    for records in ("tasks", "model_calls"):
        assert trace[records][0].keys() >= TRACE[records][0].keys()


@pytest.mark.parametrize(
    ("text", "encoding", "count"),
    [
        (PRETTY, "utf-8", 1),
        (PRETTY, "utf-8-sig", 1),
        (PRETTY.replace("\n", "\r\n"), "utf-16", 1),
        (f"\n{LINE}\r\n\r\n{LINE}", "utf-8", 2),
        (LINE.replace('"version": 1', '"version": 1.0, "added later": []'), "utf-8", 1),
        (PRETTY + PRETTY, "utf-8", 2),
        (f"[{LINE}, {LINE}, {LINE}]", "utf-8", 3),
    ],
    ids=["plain", "bom", "powershell", "lines", "rewritten", "appended", "list"],
)
def test_traces_are_read_however_they_were_saved(tmp_path, text, encoding, count):
    (path := tmp_path / "saved").write_bytes(text.encode(encoding))
    assert read_traces(path) == read_traces(TRACE) * count


def test_a_folder_gives_its_traces_and_nothing_else(tmp_path):
    for name, text in {"a.json": LINE, "b.JSONL": f"{LINE}\n{LINE}", "a.html": "<", "._a.json": "\0"}.items():
        (tmp_path / name).write_text(text)
    assert len(read_traces([str(tmp_path), TRACE])) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no trace"),
        ("[]", "holds no trace"),
        (LINE[:500], "is cut short or damaged"),
        (f"{LINE}\n\n{LINE[:-1]}", "line 3 is cut short"),
        (f"[{LINE}, 7]", "item 2 is not a trace"),
        ('{"version": 3, "name": "package"}', "is not a trace"),
        ("question,answer", "is not JSON"),
        (repr(TRACE), "save a trace with json.dump"),
        ("[" * 100_000, "too deep"),
        ('{"version": 2, "run_id": "a"}', "format version 2, and this fanjoin reads up to version 1"),
        (json.dumps(TRACE | {"tasks": [{"id": 1}]}), "damaged trace: tasks.0.path: field required"),
        (json.dumps(TRACE | {"seconds": float("nan")}), "damaged trace: seconds"),
    ],
    ids=range(12),
)
def test_a_file_that_cannot_be_read_is_named_with_its_fault(tmp_path, text, message):
    (path := tmp_path / "bad.json").write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=f"bad.json.*{message}"):
        read_traces(tmp_path)
    path.write_bytes(b"\x89PNG")
    with pytest.raises(ValueError, match="not text"):
        read_traces(path)


def test_what_is_not_there_is_named(tmp_path):
    for source, message in (
        (tmp_path, "holds no .json"),
        (tmp_path / "a", "No such file"),
        ([], "no traces"),
    ):
        with pytest.raises(ValueError, match=message):
            read_traces(source)


async def test_the_critical_path_leaves_a_plan_where_its_slowest_task_was_written():
    assert path_of(await compiled([0.5, "1. wait(0.1)\n", 0.3, "2. wait(3)\n", 1, "3. wait(1, $1)\n"])) == [
        ("plan", "first-token", 0.5),
        ("plan", "planning", 0.8),
        (2, "running", 3.8),
        ("join", "first-token", 4.3),
    ]


async def test_the_critical_path_follows_the_input_that_came_last():
    result = await compiled([1, "1. wait(2)\n2. wait(1)\n3. wait(1, [$1, $2])\n4. wait(2.5)\n"])
    assert path_of(result)[1:3] == [(1, "running", 3), (3, "running", 4)]


async def test_the_critical_path_follows_one_item_across_lines():
    path = critical_path(span_tree(*read_traces(await compiled(PIPELINE))))
    assert [each.span.path.removeprefix("run/round1/") for each in path if each.phase == "running"] == [
        "1",
        "2/0",
        "3/0-0-1",
        "3/0-0-2",
    ]


async def test_an_item_that_writes_waits_for_its_plan():
    assert path_of(await compiled([1, "1. [send(x) for x in [1, 2]]\n", 3]))[1:4] == [
        ("plan", "planning", 4),
        (1, "running", 5),
        (1, "running", 7),
    ]


async def test_the_items_of_a_planner_s_own_each_wait_for_what_their_line_needed():
    async def planner(run, question):
        async with run.plan() as plan:
            plan.add("wait", {"seconds": plan.each(plan.add("spread", {"width": 2}))})

    result = await Kernel(planner, model=Scripted(), tools=timed_tools()).run("?")
    assert path_of(result) == [(1, "running", 0.3), (2, "running", 1.7)]


async def test_a_wait_for_a_limit_is_told_from_work():
    result = await compiled([1, "1. wait(2)\n2. wait(1)\n"], tool_limits=Limits(concurrency=1))
    assert path_of(result)[1:3] == [(2, "limit", 3), (2, "running", 4)]


async def test_a_write_waits_for_its_plan_and_the_write_before_it_and_not_for_a_limit():
    assert path_of(await compiled([1, "1. send(1)\n2. send(2)\n", 3]))[1:4] == [
        ("plan", "planning", 4),
        (1, "running", 5),
        (2, "running", 7),
    ]


async def test_a_run_that_ran_out_of_time_was_held_by_what_was_cancelled():
    result = await compiled([1, "1. wait(9)\n2. wait(1)\n"], budget=Budget(seconds=4))
    assert path_of(result) == [("plan", "first-token", 1), (1, "running", 4)]


async def test_a_branch_that_lost_a_race_is_not_on_the_critical_path():
    async def race(run, question):
        async with run.as_completed(lambda run, time: run.call("wait", {"seconds": time}), [1, 5]) as ends:
            return await anext(ends)

    (trace,) = read_traces(await Kernel(race, model=Scripted(), tools=timed_tools()).run("?"))
    assert [each.span.record.state for each in critical_path(span_tree(trace))] == ["done"]


async def test_a_run_can_be_followed_when_it_pauses_and_when_it_has_been_resumed():
    paused, resumed = await paused_and_resumed()
    undecided = span_tree(*read_traces(paused)).children[-1]
    assert [(each.phase, each.begin, each.end) for each in phases(undecided)] == [("inputs", 1, 3)]
    assert path_of(paused)[-1] == (1, "running", 3)
    assert path_of(resumed)[-2:] == [(2, "running", 3.5), ("join", "first-token", 4.5)]


@pytest.mark.parametrize("shape", SHAPES)
async def test_the_critical_path_covers_the_run_with_calls_alone(shape):
    result = await kernel_for(shape, Limits(concurrency=1)).run("?")
    path = critical_path(span_tree(*read_traces(result)))
    assert result.status == "finished"
    assert [each.begin for each in path] == [0, *(each.end for each in path[:-1])]
    assert path[-1].end == result.seconds
    assert {each.phase for each in path} <= {"first-token", "planning", "limit", "running"}


def places(trace):
    """Each stretch of the critical path as its call's path, and its end."""
    path = critical_path(span_tree(*read_traces(trace)))
    return [(each.span.path.removeprefix("run/"), round(each.end, 3)) for each in path]


async def test_guesses_are_read_back_from_a_file_and_a_run_without_any_has_no_such_key(tmp_path):
    result = await guessed(calling(("order", {"id": "A-500"}), after=3))
    (tmp_path / "run.json").write_text(json.dumps(result.trace))
    (trace,) = read_traces(tmp_path)
    assert [(each.path, each.args, each.started, each.ended, each.used_by) for each in trace.guesses] == [
        ("run/guess:1", {"id": "A-500"}, 0, 1, result.tasks[0].path),
        ("run/guess:2", {"code": "P-500"}, 1, 2, None),
    ]
    assert not {"guesses", "follows"} & (await compiled("1. wait(1)")).trace.keys()
    assert (read_traces(FORMAT_1)[0].guesses, read_traces(FORMAT_1)[0].follows) == ([], None)


async def test_guesses_that_were_done_in_time_are_off_the_critical_path():
    assert [phase for _, phase, _ in path_of(await guessed(ReAct()))] == ["first-token"] * 3


async def test_the_critical_path_goes_through_the_guesses_that_a_task_waited_for():
    result = await guessed(calling(("parcel", {"code": "P-500"}), after=1.5))
    assert places(result) == [("guess:1", 1), ("guess:2", 2)]


async def test_the_critical_path_goes_through_the_guesses_that_a_model_was_shown():
    assert places(await guessed(Compiler(), show=True)) == [("guess:1", 1), ("guess:2", 2), ("plan:1", 4)]


async def test_the_critical_path_goes_from_a_guess_back_to_the_task_that_suggested_it():
    tools = [Orders().tools(prefetch=False)[0], Orders().tools()[1]]
    result = await guessed(ReAct(), tools=tools, show=True)
    assert places(result) == [("react:1", 2), ("round1/1", 3), ("guess:1", 4), ("react:2", 6)]


async def test_the_critical_path_begins_with_an_opening():
    result = await Kernel(Compiler(opening=OPENING), model=Clerk(), tools=Orders().tools()).run(QUESTION)
    assert places(result) == [("round1/1", 1), ("round1/2", 2), ("join:1", 4)]


@pytest.mark.slow
@pytest.mark.parametrize("prefetch", [True, "show"])
@pytest.mark.parametrize("name", WORKLOADS)
async def test_the_critical_path_covers_a_run_with_guesses_with_calls_alone(name, prefetch):
    work = Workload(name, size=12)
    planners = {"react": ReAct(parallel=True), "compiler": Compiler()}
    model = work.provider.model()
    found = await compare(work.questions, model=model, tools=work.tools, planners=planners, prefetch=prefetch)
    assert found.planners["compiler+prefetch"].guesses_used
    for trial in (each for each in found.trials if each.prefetch):
        path = critical_path(span_tree(*read_traces(trial.result)))
        assert [each.begin for each in path] == [0, *(each.end for each in path[:-1])]
        assert path[-1].end == trial.result.seconds
        assert sum(each.seconds for each in path if each.phase == "other") < 1e-6
