"""A comparison is fair to every planner, and says no more than it knows."""

import asyncio
import json
import math
import random
import re
import statistics
from contextlib import suppress
from itertools import combinations

import pytest

from fanjoin import Budget, Compiler, Exhausted, ReAct, TaskFailed, ToolError, tool
from fanjoin.adapters import FunctionModel
from fanjoin.bench import Faults, FollowUp, SimulatedProvider, Workload, compare
from fanjoin.bench.cases.ablations import ABLATIONS, measure
from fanjoin.bench.comparison.calls import calls_of
from fanjoin.bench.comparison.estimates import interval_of_median
from fanjoin.bench.comparison.report import faults, guesses, summary_row, times
from fanjoin.kernel.models.price import Price
from fanjoin.kernel.records import Task
from support import REPOSITORY
from support.orders import Clerk, Orders

SECONDS = [str(number) for number in range(1, 21)]


def sleeper(factor, fails=lambda seconds: False):
    async def solve(run, question):
        if fails(int(question)):
            raise Exhausted("gave up")
        await asyncio.sleep(int(question) * factor)
        return question

    return solve


async def race(questions=SECONDS, *, planners, **options):
    return await compare(questions, model=SimulatedProvider(str).model(), planners=planners, **options)


async def test_the_report_names_each_ambiguous_number_once():
    async def solve(run, question):
        return "1.234"

    questions = [("?", "1,234"), ("?", 1.234), ("?", 1234), ("?", 7)]
    found = await race(questions, planners={"a": solve, "b": solve}, repeats=2)
    named = [
        "question 1: the expected 1,234 may be 1.234 or 1234",
        "question 3: a reply's 1.234 may be 1.234 or 1234",
    ]
    assert (found.planners["a"].accuracy, found.report["ambiguities"]) == (0.75, named)
    assert "; ".join(named) in "".join(faults(found))


async def test_times_and_a_paired_speedup():
    found = await race(planners={"slow": sleeper(3), "fast": sleeper(1)})
    slow, (speedup,) = found.planners["slow"], found.speedups
    assert (slow.p50, slow.p95, slow.failed, slow.accuracy) == (30, 57, 0, None)
    # Unpaired, times from 1 to 20 would give a wide interval.
    assert (speedup.planner, speedup.over, times(speedup)) == ("fast", "slow", "3.00x (95%: 3.00 to 3.00)")


async def test_failing_at_once_is_slow_and_wrong():
    planners = {"steady": sleeper(2), "quitter": sleeper(1, lambda seconds: seconds > 8)}
    found = await race([(each, each) for each in SECONDS], planners=planners)
    quitter = found.planners["quitter"]
    assert (quitter.runs, quitter.failures, quitter.accuracy) == (20, {"gave up": 12}, 0.4)
    assert quitter.p50 == quitter.p95 == quitter.first_token_p50 == math.inf
    assert times(found.speedups[0]) == "0.00x (95%: 0.00 to 2.00; 12 with a failure)"
    assert summary_row("quitter", quitter)[1:3] == ["12/20", "failed"]
    assert json.loads(json.dumps(found.report, allow_nan=False))["planners"]["quitter"]["p50"] is None


@pytest.mark.parametrize(
    ("fails", "worded"),
    [
        (lambda seconds: True, "unknown (no question finished under both)"),
        (lambda seconds: seconds > 1, "unknown (baseline failed too often)"),
        (lambda seconds: seconds > 12, "2.00x (95%: 2.00 or more; 8 with a failure)"),
    ],
)
async def test_a_failing_baseline_gives_no_invented_speedup(fails, worded):
    found = await race(planners={"baseline": sleeper(2, fails), "other": sleeper(1)})
    assert times(found.speedups[0]) == worded
    json.dumps(found.report, allow_nan=False)


async def test_a_planner_that_takes_no_time_has_no_speedup():
    found = await race(planners={"baseline": sleeper(1), "instant": sleeper(0)})
    assert times(found.speedups[0]) == "unknown (instant took no time)"


async def test_a_run_out_of_time_has_failed():
    found = await race(["1", "9"], planners={"only": sleeper(1)}, budget=Budget(seconds=5))
    assert (found.planners["only"].failed, found.planners["only"].p95, found.speedups) == (1, math.inf, [])


async def test_planners_take_turns_and_each_comes_first_as_often():
    found = await race(SECONDS[:6], planners=dict.fromkeys("abc", sleeper(1)))
    assert [trial.number for trial in found.trials] == sorted([*range(1, 7)] * 3)
    orders = ["".join(t.planner for t in found.trials[start : start + 3]) for start in range(0, 18, 3)]
    assert len(set(orders)) == 6
    for one, other in combinations("abc", 2):
        assert sum(order.index(one) < order.index(other) for order in orders[:2]) == 1


async def test_repeats_do_not_pass_for_more_questions():
    found = await race(["1", "2", "3"], planners={"slow": sleeper(2), "fast": sleeper(1)}, repeats=10)
    assert (found.planners["fast"].runs, found.speedups[0].confidence) == (30, 0.75)


@pytest.mark.parametrize(("count", "ranks"), [(6, (1, 6)), (10, (2, 9)), (20, (6, 15)), (100, (40, 61))])
def test_the_interval_is_that_of_the_sign_test(count, ranks):
    assert interval_of_median(range(1, count + 1)) == (*ranks, 0.95)


def test_the_interval_covers_the_true_median():
    chance = random.Random(0)
    intervals = [interval_of_median([chance.lognormvariate(0, 1) for _ in range(30)]) for _ in range(1000)]
    assert 0.94 < statistics.fmean(each.low < 1 < each.high for each in intervals) < 0.98


async def test_the_first_token_is_that_of_the_answer_that_stood():
    async def wavering(run, question):
        for step in (lambda: run.answer_delta("No"), run.answer_reset, *[lambda: run.answer_delta("ha")] * 2):
            await asyncio.sleep(1)
            step()
        return "haha"

    summary = (await race(["?"], planners={"it": wavering})).planners["it"]
    assert (summary.first_token_p50, summary.p50) == (3, 4)


async def test_the_tokens_are_those_that_the_provider_counted():
    work = Workload("fan-out", size=2)
    found = await compare(work.questions, model=work.provider.model(), tools=work.tools)
    assert [(each.accuracy, each.cost) for each in found.planners.values()] == [(1, None)] * 3
    counted = sum(2 * (each.input_tokens + each.output_tokens) for each in found.planners.values())
    assert counted == sum(served.real_tokens for served in work.provider.log)


async def test_a_refused_call_leaves_a_priced_cost_known():
    work = Workload("two-lookups", size=4, faults=Faults(server_error=0.3))
    model = work.provider.model(retries=0, price=Price(input=1, output=4))
    summaries = (await compare(work.questions, model=model, tools=work.tools)).planners.values()
    assert any(each.failed for each in summaries)
    for each in summaries:
        assert each.cost == pytest.approx((each.input_tokens + 4 * each.output_tokens) / 1e6)


async def test_each_planner_continues_its_own_conversation():
    def echo(name):
        async def solve(run, question):
            return f"{name}({' '.join(each.text for each in run.history)})"

        return solve

    questions = ["1", FollowUp("2", "x"), "3"]
    found = await race(questions, planners={"x": echo("x"), "y": echo("y")}, repeats=2)
    answers = [(each.turn, each.result.answer, each.right) for each in found.trials if each.planner == "y"]
    assert answers == [(1, "y()", None), (2, "y(1 y())", False), (1, "y()", None)] * 2
    assert found.planners["x"].accuracy == 1


async def test_a_speedup_compares_whole_conversations():
    async def steady(run, question):
        await asyncio.sleep(2)

    found = await race(["1", FollowUp("1"), FollowUp("10")], planners={"it": sleeper(1), "steady": steady})
    assert (found.planners["it"].p50, found.speedups[0].median, found.speedups[0].questions) == (1, 2, 1)


async def test_the_warm_up_sends_each_prefix_once_runs_no_tool_and_is_not_counted():
    requests, sent = [], []

    @tool(effect="write")
    async def send() -> None:
        sent.append(requests[-1].messages[-1].text)

    async def model(request):
        is_cold = request.messages[0] not in [each.messages[0] for each in requests]
        requests.append(request)
        await asyncio.sleep(100 if is_cold else 1)
        yield '1. send()\n2. finish("sent")'

    planners = {"a": Compiler(), "b": Compiler(planner_prompt="Plan.")}
    options = {"model": FunctionModel(model), "tools": [send], "planners": planners, "allow_writes": True}
    found = await compare(["Timed?"], **options)
    assert [(each.p50, each.model_calls, each.tool_calls) for each in found.planners.values()] == [
        (1, 1, 1)
    ] * 2
    assert [each.messages[:-1] for each in requests[:2]] == [each.messages[:-1] for each in requests[2:]]
    assert (sent, "Timed?" in str(requests[:2])) == (["Timed?"] * 2, False)

    requests.clear()
    assert (await compare(["Timed?"], warm_up=False, **options)).planners["a"].p50 == 100


async def test_the_warm_up_survives_a_planner_that_calls_a_tool_first_or_raises():
    called = []

    async def note(text: str) -> None:
        called.append(text)

    async def eager(run, question):
        await run.call("note", {"text": question})

    async def unused(request):
        yield ""

    await compare(["1"], model=FunctionModel(unused), tools=[note], planners={"a": eager, "b": sleeper(1)})
    assert called == ["1"]


async def test_a_simulated_model_is_not_warmed_up():
    work = Workload("chain", size=1)
    found = await compare(work.questions, model=work.provider.model(), tools=work.tools)
    assert len(work.provider.log) == sum(each.model_calls for each in found.planners.values())


@pytest.mark.parametrize(
    ("broken", "worded"),
    [
        (0, "1.00x (95%: 1.00 to 1.00)"),
        (1, "1 with tool faults)"),
        (2, "meaningless"),
        (4, "meaningless"),
    ],
)
async def test_a_speedup_says_when_tool_calls_went_wrong(broken, worded):
    async def look(number: int) -> None:
        if number < broken:
            raise ToolError("down")

    async def solve(run, question):
        await asyncio.sleep(1)
        if int(question) < 4:
            with suppress(TaskFailed):
                await run.call("look", {"number": int(question)})

    found = await race([str(each) for each in range(9)], planners={"a": solve, "b": solve}, tools=[look])
    assert worded in times(found.speedups[0])
    report = found.report["planners"]["a"]
    assert (report["failed"], report["tool_calls"], report["failed_calls"]) == (0, 4, broken)
    assert report["call_faults"] == ({"look failed: down": broken} if broken else {})


def task(state, *items, tool="look", attempts=1, cause=None):
    return Task(
        id=1,
        path="1",
        tool=tool,
        args={},
        planned=0,
        state=state,
        items=items,
        attempts=attempts,
        cause=cause,
    )


@pytest.mark.parametrize(
    ("made", "outcomes"),
    [
        (task("failed", task("done"), task("failed"), task("rejected")), ["done", "failed", "rejected"]),
        (task("done", attempts=0), []),  # each() of an empty list, or a read that was shared
        (task("unknown"), ["failed"]),
        (task("skipped", cause="dependency"), []),
        (task("skipped", cause="not_taken"), []),
        (task("skipped", cause="unsound_plan"), ["rejected"]),
        (task("done", tool="expression", attempts=0), []),
        (task("done", tool="expression"), ["done"]),  # a tool of that name
        (task("rejected", tool="expression"), ["rejected"]),
        (task("done", task("done"), task("skipped", cause="not_taken"), tool="expression"), ["done"]),
        (task("rejected", task("done"), tool="expression"), ["done", "rejected"]),
    ],
)
def test_only_real_calls_count(made, outcomes):
    assert [call.outcome for call in calls_of([made])] == outcomes


async def test_writes_need_permission():
    sent = []

    @tool(effect="write")
    async def send() -> None:
        sent.append(1)

    async def sender(run, question):
        await run.call("send", {})

    with pytest.raises(ValueError, match="would repeat the side effects of send"):
        await race(["?"], planners={"a": sender, "b": sender}, tools=[send])
    assert sent == []
    await race(["?"], planners={"a": sender, "b": sender}, tools=[send], allow_writes=True)
    assert sent == [1, 1]


@pytest.mark.parametrize(
    ("questions", "options", "message"),
    [
        ("questions.csv", {}, "read_questions"),
        ([], {}, "no questions"),
        ([" "], {}, "must be text"),
        ([FollowUp("And?")], {}, "needs a question before it"),
        (["?"], {"planners": {}}, "no planners"),
        (["?"], {"planners": [sleeper(1)]}, "must be a Mapping"),
        (["?"], {"repeats": 0}, "repeats"),
    ],
)
async def test_a_caller_s_mistake_raises(questions, options, message):
    async def unused(request):
        yield ""

    with pytest.raises((TypeError, ValueError), match=message):
        await compare(questions, model=FunctionModel(unused), **options)


def test_the_manual_s_program(capsys):
    manual = (REPOSITORY / "docs" / "compare.md").read_text(encoding="utf-8")
    (program,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    exec(program, {})
    assert 1.5 < float(capsys.readouterr().out.split()[0]) < 3


@pytest.mark.parametrize("part", [part for part in ABLATIONS if part != "Hedging"])
def test_an_ablation_changes_the_time_and_not_the_answers(part):
    without, with_it, workloads = ABLATIONS[part]
    before, after = (measure(workloads[-1], setup, 5) for setup in (without, with_it))
    assert all(trial.right for trial in before + after)
    assert sum(trial.seconds for trial in after) < sum(trial.seconds for trial in before)


ORDERS = [f"Where is order A-{100 + 7 * number}?" for number in range(8)]


async def clerks(questions, shop, planners=None, **options):
    planners = planners or {"react": ReAct()}
    return await compare(
        questions, model=Clerk(), tools=shop.tools()[:2], planners=planners, warm_up=False, **options
    )


async def test_each_planner_gets_a_prefetcher_of_its_own_that_starts_each_repeat_untrained():
    found = await clerks(ORDERS[:5], Orders(), {"a": ReAct(), "b": ReAct()}, prefetch=True, repeats=2)
    taken = {name: [] for name in found.planners}
    for trial in found.trials:
        taken[trial.planner].append(round(trial.seconds))
    learning = taken["a+prefetch"][:5]
    assert (learning[0], learning[-1]) == (8, 6)
    assert taken == {"a": [8] * 10, "a+prefetch": learning * 2, "b": [8] * 10, "b+prefetch": learning * 2}
    assert [(each.planner, each.over) for each in found.speedups] == [
        ("b", "a"),
        ("a+prefetch", "a"),
        *(("b+prefetch", over) for over in ("a", "a+prefetch", "b")),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("prefetch", [True, "show"])
async def test_the_extra_tool_calls_are_those_that_the_tools_got(prefetch):
    async def tires(run, question):
        return await (run.ask(question) if "A-999" in question else run.solve(ReAct(), question))

    shop, questions = Orders(), [*ORDERS * 3, "Where is order A-999?"]
    found = await clerks(questions, shop, {"p": tires}, prefetch=prefetch)
    plain, twin = found.planners.values()
    assert twin.extra_tool_calls == len(shop.calls) - 2 * plain.tool_calls > 0
    assert (plain.guesses_started, bool(twin.guesses_shown)) == (0, prefetch == "show")
    assert twin.guesses_started == twin.guesses_used + twin.guesses_unused
    (line,) = guesses(found)
    assert f"Extra tool calls: {twin.extra_tool_calls} ({len(shop.calls) - 48}, against 48 without" in line
    assert (
        sum(run["guesses_used"] for run in json.loads(json.dumps(found.report))["runs"]) == twin.guesses_used
    )


async def test_a_prefetcher_that_had_too_little_to_learn_from_says_so():
    (line,) = guesses(await clerks(ORDERS[:1], Orders(), prefetch=True))
    assert line.startswith("Guesses under react+prefetch: none. It needs more questions")


async def test_prefetching_that_cannot_work_says_why():
    with pytest.raises(ValueError, match="no tool may be prefetched: mark"):
        await race(planners={"a": sleeper(1)}, prefetch=True)
    with pytest.raises(ValueError, match="prefetch must be True, False or"):
        await clerks(ORDERS, Orders(), prefetch="hide")
    with pytest.raises(ValueError, match=r"'a\+prefetch' is needed for 'a'"):
        await clerks(ORDERS, Orders(), {"a": ReAct(), "a+prefetch": ReAct()}, prefetch=True)
