import asyncio
import json
import random
import re

import pytest
from hypothesis import given, settings

from fanjoin import Compiler, Kernel, Limits, ModelError, Throttled, tool
from fanjoin.bench import Latency, Workload, in_virtual_time, tune
from fanjoin.bench.cases import tuner as benchmark
from fanjoin.bench.comparison.estimates import percentile
from fanjoin.bench.pages.tuning import tuning_page
from fanjoin.bench.tuning import forecast
from fanjoin.bench.tuning.demand import Cap, Demand
from fanjoin.bench.tuning.replay import MODEL, replay
from fanjoin.bench.tuning.script import Script
from fanjoin.kernel.trace.reading import read_traces
from support import REPOSITORY
from support.browser import HOSTILE, opened
from support.models import Scripted
from support.orders import guessed
from support.runs import ask
from support.sampling import slow
from support.traces import (
    FORMAT_1,
    SHAPES,
    compiled,
    damaged_traces,
    kernel_for,
    paused_and_resumed,
    timed_tools,
)


@pytest.fixture(autouse=True)
def short_replays(monkeypatch, request):
    monkeypatch.setattr(forecast, "_MOST_RUNS", 100 if request.node.get_closest_marker("slow") else 20)


async def replayed(traces, limits=None):
    return await replay([(0, Script(trace)) for trace in read_traces(traces)], limits or {}, "strict")


def asking(seconds=1, tokens=100, **call):
    """The trace of one model call."""
    trace = in_virtual_time(Kernel(ask, model=Scripted([seconds, "ok"])).run("?")).trace
    trace["model_calls"][0] |= {"usage": {"input_tokens": tokens - 10, "output_tokens": 10}, **call}
    return trace


@pytest.mark.parametrize("shape", SHAPES)
async def test_recorded_queueing_is_not_replayed(shape):
    alone = await kernel_for(shape).run("?")
    crowded = kernel_for(shape, Limits(concurrency=1), Limits(concurrency=1), max_runs=2)
    queued = await asyncio.gather(*(crowded.run("?") for _ in range(3)))
    assert queued[-1].seconds > 1.5 * alone.seconds
    assert await replayed([alone, *queued]) == pytest.approx([alone.seconds] * 4)


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_replay_under_limits_ends_when_the_planner_itself_would(shape):
    alone, crowded = (
        await kernel_for(shape).run("?"),
        kernel_for(shape, Limits(concurrency=1), Limits(concurrency=2)),
    )
    moments = (0, 0.001, 0.002)  # runs go by their deadlines, so rounding would break a tie

    async def arrive(moment):
        await asyncio.sleep(moment)
        return await crowded.run("?")

    real = await asyncio.gather(*map(arrive, moments))
    limits = {MODEL: Limits(concurrency=1)} | dict.fromkeys(
        ("wait", "send", "spread", "fail"), Limits(concurrency=2)
    )
    arrivals = [(moment, Script(*read_traces(alone))) for moment in moments]
    # In "nested" a tool and a reply end in one instant, and which is noticed first moves the end by a call.
    assert max(await replay(arrivals, limits, "strict")) == pytest.approx(
        max(each.seconds for each in real), rel=0.07 if shape == "nested" else 0.04
    )


async def test_items_flow_one_by_one_in_a_replay_under_other_limits():
    plan = [1, "1. [wait(x) for x in [1, 2, 3]]\n2. [fail(str(x)) for x in $1]\n3. len($1)\n"]
    one = {"fail": Limits(concurrency=1), "expression": Limits(rpm=1)}
    # Behind a barrier, the three calls of 0.4 s would all queue after the slowest of line 1.
    assert await replayed(await compiled(plan), one) == [pytest.approx(1 + 3 + 0.4 + 0.5)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "limits",
    [{MODEL: Limits(concurrency=3)}, {name: Limits(concurrency=5) for name in ("fetch", "summarise")}],
    ids=["model", "tools"],
)
async def test_a_replay_of_pipelines_under_load_has_the_p95_of_the_compiler_itself(limits):
    work = Workload("pipeline", size=30, latency=Latency(sigma=0, tokens_per_chunk=5))

    async def serve(limits):
        tools = [tool(each, limits=limits.get(each.name)) for each in work.tools]
        kernel = Kernel(Compiler(), model=work.provider.model(limits=limits.get(MODEL)), tools=tools)

        async def arrive(number, question):
            await asyncio.sleep(0.6 * number)
            return await kernel.run(question.text)

        return await asyncio.gather(*(arrive(*each) for each in enumerate(work.questions)))

    free, crowded = await serve({}), await serve(limits)
    arrivals = [(0.6 * number, Script(trace)) for number, trace in enumerate(read_traces(free))]
    unlimited, real = (percentile((each.seconds for each in runs), 95) for runs in (free, crowded))
    assert real > 1.06 * unlimited
    assert percentile(await replay(arrivals, limits, "strict"), 95) == pytest.approx(real, rel=0.03)


async def test_backoffs_are_not_replayed():
    throttles = [Throttled(retry_after=20)]

    @tool(effect="read")
    async def search():
        if throttles:
            raise throttles.pop()
        await asyncio.sleep(2)

    model = Scripted([Throttled(retry_after=30)], [1, "1. search()\n", 1], [0.5, "Final Answer: x"])
    result = await Kernel(Compiler(), model=model, tools=[search]).run("?")
    assert (result.seconds > 50, await replayed(result)) == (True, [pytest.approx(3.5)])


async def test_the_wait_for_an_approval_is_not_replayed():
    _, resumed = await paused_and_resumed()
    assert await replayed(resumed) == [pytest.approx(4.5)]


async def test_a_planner_s_own_time_is_replayed():
    async def ponder(run, question):
        for _ in range(2):
            await run.step("think", lambda: asyncio.sleep(2))
            await run.ask(question)
        await asyncio.sleep(3)

    result = await Kernel(ponder, model=Scripted([1, "ok"])).run("?")
    assert await replayed([result] * 2, {MODEL: Limits(concurrency=1)}) == pytest.approx([9, 10])


async def test_a_tool_that_runs_a_planner_holds_no_place_meanwhile():
    result = await kernel_for("nested").run("?")
    assert await replayed(result, {"helper": Limits(concurrency=1)}) == [pytest.approx(result.seconds)]


@settings(max_examples=30)
@given(damaged_traces())
def test_times_and_paths_that_make_no_sense_still_come_to_an_end(trace):
    assert in_virtual_time(replayed(trace, {MODEL: Limits(concurrency=1)}))[0] < 100


@pytest.mark.parametrize(
    ("owner", "setting", "limit"),
    [(MODEL, "concurrency", 2), (MODEL, "rpm", 20), (MODEL, "tpm", 10_000), ("wait", "concurrency", 1)],
)
async def test_the_capacity_on_paper_is_what_the_scheduler_reaches(owner, setting, limit):
    result = await kernel_for("streamed").run("?")
    capacity = Demand([Script(*read_traces(result))], "strict").capacity({Cap(owner, setting): limit})
    seconds = await replayed([result] * 60, {owner: Limits(**{setting: limit})})
    assert 60 / max(seconds) == pytest.approx(capacity, rel=0.06)


@pytest.mark.slow
def test_the_limits_that_it_gives_meet_the_goal_on_other_arrivals():
    chance = random.Random(3)
    times = [chance.lognormvariate(0, 0.5) for _ in range(100)]
    tuning = tune([asking(each) for each in times], rate=4, p95=4, quota=Limits(rpm=600, concurrency=50))

    async def serve():
        model = Scripted(*([chance.choice(times), "ok"] for _ in range(600)), limits=tuning.limits)
        kernel, runs = Kernel(ask, model=model), []
        for _ in range(600):
            await asyncio.sleep(chance.expovariate(4))
            runs.append(asyncio.create_task(kernel.run("?")))
        return percentile((result.seconds for result in await asyncio.gather(*runs)), 95)

    assert 4 < tuning.forecast.concurrency < 10
    assert repr(tuning.limits) == f"Limits(concurrency={tuning.forecast.concurrency}, rpm=600)"
    assert tuning.forecast.p95 == pytest.approx(real := in_virtual_time(serve()), rel=0.15)
    assert real <= 4


@pytest.mark.parametrize(
    ("quota", "binding"),
    [
        (Limits(rpm=119, tpm=10**6), "rpm"),
        slow(Limits(rpm=1000, tpm=11_900), "tpm"),
        slow(Limits(output_tpm=1190, input_tpm=10**6), "output_tpm"),
        slow(Limits(rpm=1000, concurrency=2), "concurrency"),
    ],
    ids=str,
)
def test_a_rate_just_past_the_quota_is_out_of_reach_however_loose_the_goal(quota, binding):
    tuning = tune(asking(), rate=2.01, p95=3600, quota=quota)
    assert (tuning.limits, tuning.forecast.p95, tuning.binding) == (None, None, binding)
    assert tuning.forecast.throughput == pytest.approx(2, rel=0.02)
    assert "out of reach" in tuning.verdict
    assert "The goal is met at 1.8 runs a second" in tuning.verdict


@pytest.mark.slow
def test_tokens_that_cannot_be_used_do_not_count_as_room():
    tuning = tune(asking(tokens=6000), rate=1.3 / 60, p95=10**6, quota=Limits(tpm=10_000))
    assert (tuning.limits, 60 * tuning.forecast.throughput) == (None, pytest.approx(1, rel=0.05))


def test_a_request_that_can_never_fit_is_named():
    tuning = tune(asking(max_tokens=4000), rate=0.001, p95=9, quota=Limits(tpm=3000))
    assert "a single request is larger than all of tpm" in tuning.verdict
    json.dumps(tuning.report, allow_nan=False)


def test_anthropic_s_models_are_not_charged_their_cap():
    trace = asking(max_tokens=4000, provider="anthropic")
    for accounting, tokens in ((None, 100), ("openai", 4000)):
        uses = tune(trace, rate=1 / 60, p95=9, accounting=accounting).report["uses"]
        assert {"limit": "tpm", "needed": pytest.approx(tokens), "allowed": None} in uses


def test_a_goal_below_the_work_itself_blames_no_limit():
    tuning = tune(asking(3), rate=1, p95=2, quota=Limits(rpm=10_000))
    assert (tuning.limits, tuning.binding) == (None, None)
    assert "No quota is enough: with no waiting at all, the p95 is 3.00 s" in tuning.verdict


@pytest.mark.slow
def test_the_binding_limit_is_the_one_that_costs_time_and_not_the_fullest():
    result = in_virtual_time(compiled([1, "1. wait(1)\n2. wait(1)\n3. wait(1)\n"]))
    quotas = {"quota": Limits(rpm=10, burst=10), "tool_quotas": {"wait": Limits(concurrency=1)}}
    tuning = tune(result, rate=0.02, p95=3, **quotas)
    assert (tuning.limits, tuning.binding) == (None, "wait:concurrency")


@pytest.mark.slow
def test_a_very_high_rate_is_answered_from_a_share_of_it():
    tuning = tune(asking(), rate=10_000, p95=2, quota=Limits(rpm=10**7))
    assert 10_000 < tuning.forecast.concurrency < 15_000
    assert "0.4% of the traffic was replayed" in tuning.notes[-1]


def test_runs_that_did_not_finish_are_left_out_and_counted():
    failed = in_virtual_time(Kernel(ask, model=Scripted([ModelError("no")], retries=0)).run("?"))
    tuning = tune([asking(2), *[failed] * 30, asking() | {"status": "paused"}], rate=0.1, p95=9)
    assert (tuning.traces, tuning.forecast.p50) == (1, pytest.approx(2))
    assert tuning.notes[0] == "Runs that did not finish are left out: 30 failed, 1 paused."
    with pytest.raises(ValueError, match="nothing to replay"):
        tune(failed, rate=1, p95=1)


@pytest.mark.slow
@pytest.mark.parametrize("show", [False, True])
def test_a_run_with_guesses_replays_in_its_time_and_the_guesses_are_said_to_be_left_out(show):
    result = in_virtual_time(guessed(Compiler(), show=show))
    tuning = tune(result, rate=0.1, p95=9)
    assert tuning.forecast.p50 == pytest.approx(result.seconds)
    assert re.fullmatch("A prefetcher's guesses are not replayed.*: order, parcel.", tuning.notes[1])


def test_runs_without_a_model_need_no_limits():
    async def call(run, question):
        return await run.call("wait", {"seconds": 1})

    result = in_virtual_time(Kernel(call, model=Scripted(), tools=timed_tools()).run("?"))
    assert repr(tune(result, rate=1, p95=2, quota=Limits(rpm=1)).limits) == "Limits(rpm=1)"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 0}, "rate must be runs a second"),
        ({"rate": float("nan")}, "rate must be runs a second"),
        ({"p95": -1}, "p95 must be"),
        ({"p95": float("inf")}, "p95 must be"),
        ({"accounting": "free"}, "accounting must be one of"),
        ({"tool_quotas": {"wiat": Limits(rpm=1)}}, "never call a tool 'wiat'; .* spread, wait"),
    ],
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        tune(FORMAT_1, **{"rate": 1, "p95": 1} | options)


@pytest.mark.slow
def test_the_page_plots_both_curves_and_keeps_text_as_text(tmp_path):
    traces = [asking(model=HOSTILE), asking(2)]
    tuning = tune(traces, rate=4, p95=3, quota=Limits(rpm=600))
    (path := tmp_path / "tuning.html").write_text(tuning_page(tuning), encoding="utf-8")
    with opened(path, width=360) as window:
        assert window.locator("pre").text_content() == repr(tuning.limits)
        assert HOSTILE in window.locator(".notice").last.text_content()
        assert window.locator(".lines").count() == 4
        dots = window.locator(".lines").nth(1).locator(".colour-1 circle").all()
        heights = [dot.bounding_box()["y"] for dot in dots]
        assert heights[0] < heights[-1]  # the p95 falls as the concurrency rises


@pytest.mark.slow
def test_the_manual_s_programs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"json": json, "result": in_virtual_time(Kernel(ask, model=Scripted([1, "ok"])).run("?"))}
    text = (REPOSITORY / "docs" / "traces.md").read_text(encoding="utf-8")
    for program in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(program, names)
    assert capsys.readouterr().out == "Limits(concurrency=3, rpm=300, tpm=400000)\n"


@pytest.mark.slow
def test_the_benchmark_has_a_row_for_each_kind_of_limit_and_for_a_mix(monkeypatch):
    monkeypatch.setattr(forecast, "_MOST_RUNS", 20)
    _, *rows = benchmark.report(traces=3, runs=3)
    assert [(row[0], row[4][-1]) for row in rows[:-2]] == [(name, "%") for name in benchmark.QUOTAS]
    assert [row[1] for row in rows[-2:]] == ["chat's p95", "the batch's runs a second"]
