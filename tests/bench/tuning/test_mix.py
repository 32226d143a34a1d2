import asyncio
import json
import random
import statistics
from functools import cache
from itertools import repeat

import pytest

from fanjoin import Kernel, Limits
from fanjoin.bench import Traffic, in_virtual_time, tune
from fanjoin.bench.comparison.estimates import percentile
from fanjoin.bench.pages.tuning import tuning_page
from fanjoin.bench.tuning import forecast, tuner
from fanjoin.bench.tuning.arrivals import typical_arrivals
from support.browser import HOSTILE, opened
from support.models import Roles, Scripted
from support.runs import ask
from support.traces import compiled


@pytest.fixture(autouse=True)
def short_replays(monkeypatch):
    monkeypatch.setattr(forecast, "_MOST_RUNS", 20)
    monkeypatch.setattr(tuner, "_LOADS", ())


@cache
def asking(seconds):
    return in_virtual_time(Kernel(ask, model=Scripted([seconds, "ok"])).run("?"))


def chat_and_batch(**chat):
    return {"chat": Traffic(asking(1), **{"rate": 1, "priority": 1} | chat), "batch": Traffic(asking(2))}


def test_a_batch_takes_what_chat_leaves_and_holds_it_up_for_one_call_at_most():
    tuning = tune(mix=chat_and_batch(p95=3), quota=Limits(concurrency=4, rpm=10_000))
    chat, batch = json.loads(json.dumps(tuning.report))["forecast"]["classes"].values()
    assert 1 < chat["p95"] <= 3
    assert (batch["rate"], batch["throughput"]) == (None, pytest.approx(1.5, rel=0.07))
    assert (repr(tuning.limits), tuning.binding) == ("Limits(concurrency=4, rpm=10000)", "concurrency")
    assert tuning.verdict.startswith("The mix is within reach: chat has a p95 of")


def test_a_goal_that_the_batch_puts_out_of_reach_is_missed():
    tuning = tune(mix=chat_and_batch(p95=1.2), quota=Limits(concurrency=4))
    assert (tuning.limits, tuning.unlimited_p95, tuning.binding) == (None, pytest.approx(1), "concurrency")


def test_an_urgent_class_keeps_its_p95_while_a_lower_one_overloads_the_quota():
    mix = chat_and_batch() | {"reports": Traffic(asking(2), rate=1000)}
    tuning = tune(mix=mix, quota=Limits(concurrency=4))
    chat, batch, reports = tuning.forecast.classes.values()
    assert (chat.p95 < 3, reports.p95, reports.throughput) == (True, None, pytest.approx(1.5))
    assert (tuning.limits, batch.throughput) == (None, 0)
    assert "reports gets only 1.5 runs a second, so its queue grows without end" in tuning.verdict


def test_batches_share_what_is_left_unless_one_goes_first():
    mix = chat_and_batch() | {"equal": Traffic(asking(2)), "last": Traffic(asking(2), priority=-1)}
    _, *batches = tune(mix=mix, quota=Limits(concurrency=4)).forecast.classes.values()
    assert [each.throughput for each in batches] == pytest.approx([0.75, 0.75, 0], rel=0.15)


def test_a_full_tool_holds_up_only_the_class_that_calls_it():
    mix = {
        "chat": Traffic(asking(1), rate=1),
        "lookups": Traffic(in_virtual_time(compiled([1, "1. wait(1)\n"])), rate=2),
    }
    tuning = tune(mix=mix, tool_quotas={"wait": Limits(concurrency=1)})
    assert [each.p95 for each in tuning.forecast.classes.values()] == [pytest.approx(1), None]
    assert tuning.binding == "wait:concurrency"


def test_a_rare_class_is_replayed_often_enough_for_a_p95():
    tuning = tune(mix=chat_and_batch(rate=0.0001), quota=Limits(concurrency=4))
    chat, batch = tuning.forecast.classes.values()
    assert (1 < chat.p95 <= 3, batch.throughput) == (True, pytest.approx(2, rel=0.08))
    assert "Runs of chat" in tuning.notes[-1]


@pytest.mark.slow
def test_the_concurrency_that_it_suggests_meets_every_class_s_goal():
    def suggested(goal):
        mix = {"a": Traffic(asking(1), rate=2, p95=9, priority=1), "b": Traffic(asking(2), rate=1, p95=goal)}
        tuning = tune(mix=mix)
        assert tuning.forecast.classes["b"].p95 <= goal
        return tuning.forecast.concurrency

    assert suggested(2.1) > suggested(60) > 4


@pytest.mark.slow
@pytest.mark.parametrize("priority", [0, 1])
@pytest.mark.parametrize("settings", [{"concurrency": 4}, {"rpm": 240}], ids=str)
def test_a_mix_is_forecast_as_the_kernel_serves_it(monkeypatch, settings, priority):
    monkeypatch.setattr(forecast, "_MOST_RUNS", 200)
    chance = random.Random(3)
    times = {name: [chance.uniform(0.5, most) for _ in range(50)] for name, most in (("a", 1.5), ("b", 3))}
    mix = {
        "a": Traffic([asking(each) for each in times["a"]], rate=1.5, priority=priority),
        "b": Traffic([asking(each) for each in times["b"]]),
    }
    chat, batch = tune(mix=mix, quota=Limits(**settings)).forecast.classes.values()

    async def serve():
        async def solve(run, question):
            return await run.ask(question, purpose="answer")

        model = Roles(Limits(**settings), answer=lambda text: [chance.choice(times[text[-1]]), "ok"])
        kernel, runs, ended = Kernel(solve, model=model), [], []

        async def work_off():
            async with kernel.run_many(repeat("b")) as results:
                async for each in results:
                    ended.append(each)

        behind = asyncio.create_task(work_off())
        for moment in sorted(chance.uniform(0, 800) for _ in range(1200)):
            await asyncio.sleep(moment - asyncio.get_running_loop().time())
            runs.append(asyncio.create_task(kernel.run("a", priority=priority)))
        results = await asyncio.gather(*runs)
        behind.cancel()
        return percentile((each.seconds for each in results), 95), len(ended) / 800

    assert (chat.p95, batch.throughput) == pytest.approx(in_virtual_time(serve()), rel=0.1)


def test_the_arrivals_that_are_replayed_queue_alike_whatever_the_seed():
    def p95_of_the_wait(seed):
        free_at, waits = 0, []
        for moment, _ in typical_arrivals({"run": 1}, {"run": 1}, [(200, 200 / 0.75)], random.Random(seed)):
            waits.append(max(free_at - moment, 0))
            free_at = moment + waits[-1] + 1
        return percentile(waits, 95)

    found = [p95_of_the_wait(seed) for seed in range(6)]
    assert statistics.stdev(found) < 0.1 * statistics.fmean(found)  # for single draws it is about 0.4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"mix": {}}, "a mix needs a class with a rate"),
        (lambda: {"mix": {"a": asking(1)}}, "the class a must be a Traffic"),
        (lambda: {"mix": {"a": Traffic([], rate=1)}}, "no trace of a is of a run that finished"),
        (lambda: {"mix": chat_and_batch()}, "batch has no rate, and no quota limits it"),
        (lambda: {"mix": chat_and_batch(priority=-1)}, "batch has no rate and a higher priority than chat"),
        (lambda: {"mix": chat_and_batch(priority=0.5)}, "priority must be a whole number"),
        (lambda: {"mix": chat_and_batch(), "rate": 1}, "either traces, rate and p95, or a mix"),
        (lambda: {"traces": asking(1), "rate": 1}, "either traces, rate and p95, or a mix"),
    ],
)
def test_a_bad_mix_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tune(**options())


@pytest.mark.slow
def test_the_page_has_each_class_and_keeps_its_name_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr(tuner, "_LOADS", (0.5, 1.2))
    mix = {HOSTILE: Traffic(asking(1), rate=1, p95=9, priority=1), "batch": Traffic(asking(2))}
    tuning = tune(mix=mix, quota=Limits(concurrency=4))
    (path := tmp_path / "tuning.html").write_text(tuning_page(tuning), encoding="utf-8")
    with opened(path, width=360) as window:
        names = window.locator(".headline dt").all_text_contents()
        assert names == [f"{HOSTILE}: p95", "batch: runs a second", "Binding limit"]
        assert window.locator(".lines").count() == 3
