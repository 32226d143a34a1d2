import math
import re

import pytest

from fanjoin import Budget, Compiler, Kernel, SelfConsistency, as_tool
from fanjoin.adapters import OpenAIChat
from fanjoin.bench import in_virtual_time
from fanjoin.bench.simulation.http_server import HttpResponse
from fanjoin.kernel.models.model import LogProbs
from support import data, real_time
from support.models import Scripted
from support.provider import DONE, event, provider, refuses
from support.runs import solve
from support.sampling import sample_or_whole


def tally(result):
    return [(group["answer"], group["samples"]) for group in result.details["run"]["tally"]]


async def test_samples_fan_out_together_and_the_tally_is_in_the_result():
    model = Scripted([3, "$1,000"], [1, "7"], [2, "1000.0"], [1, OSError()], [1, "?"])
    result = await solve(
        SelfConsistency(stop=None, key=lambda text: SelfConsistency().key(text.strip("?"))), model
    )
    assert (result.answer, result.seconds, tally(result)) == ("$1,000", 3, [("$1,000", [0, 2]), ("7", [1])])
    assert (result.details["run"]["abstained"], {each.temperature for each in model.requests}) == (
        [3, 4],
        {0.7},
    )


@pytest.mark.parametrize("times", [(1, 2, 3, 4), (4, 3, 2, 1)])
async def test_a_tie_goes_to_the_earliest_numbered_sample_whatever_finished_first(times):
    model = Scripted(*([time, text] for time, text in zip(times, ["b", "a", "A", "B"], strict=True)))
    assert (await solve(SelfConsistency(samples=4), model)).answer == "b"


@pytest.mark.parametrize(
    ("stop", "samples", "seconds"), [("lead", 5, 3), ("lead", 20, 11), ("beta", 20, 4), (None, 5, 5)]
)
async def test_stopping_early_cancels_the_rest(stop, samples, seconds):
    result = await solve(
        SelfConsistency(samples=samples, stop=stop), Scripted(*([n, "a"] for n in range(1, 21)))
    )
    assert (result.seconds, result.details["run"]["stopped_by"]) == (seconds, stop)


async def test_waves_trade_latency_for_calls():
    result = await solve(SelfConsistency(samples=7, wave=2), Scripted([1, "a"]))
    assert (result.seconds, result.usage.model_calls) == (2, 4)


def sure(text, probability):
    return [text, LogProbs((math.log(probability),) * 3)]


@pytest.mark.parametrize("weight", ["logprob", {"a": 0.3, "b": 0.9}.get])
async def test_weights_can_outvote_a_majority(weight):
    model = Scripted(sure("a", 0.3), sure("a", 0.3), sure("b", 0.9))
    assert (await solve(SelfConsistency(samples=3, weight=weight), model)).answer == "b"


@pytest.mark.parametrize(("first", "calls"), [(sure("a", 0.95), 1), (sure("a", 0.5), 5), ("a", 5)])
async def test_a_confident_first_answer_skips_the_sampling(first, calls):
    assert (
        await solve(SelfConsistency(skip_above=0.9, stop=None), Scripted(first, "a"))
    ).usage.model_calls == calls


async def test_a_model_can_say_which_answers_are_the_same():
    matcher = Scripted("0", "It is number 2.")
    result = await solve(
        SelfConsistency(samples=4, wave=1, match_model=matcher), Scripted("LA", "NYC", "New York", "new york")
    )
    assert (tally(result), len(matcher.requests)) == ([("NYC", [1, 2, 3]), ("LA", [0])], 2)


@pytest.mark.parametrize(
    ("samples", "verdict", "answer"), [("aab", "2", "b"), ("aaa", "2", "a"), ("aab", "9", None)]
)
async def test_an_arbiter_is_asked_only_on_disagreement(samples, verdict, answer):
    result = await solve(
        SelfConsistency(samples=3, stop=None, arbiter_model=Scripted(verdict)), Scripted(*samples)
    )
    assert result.answer == answer
    assert answer or (result.partial, "'arbitrate' reply does not fit" in result.reason) == ("a", True)


@pytest.mark.parametrize(("reply", "status"), [([OSError("down")], "failed"), ("...", "exhausted")])
async def test_without_a_single_vote_there_is_no_answer(reply, status):
    assert (await solve(SelfConsistency(), Scripted(reply))).status == status


async def test_a_bug_in_a_sample_is_no_abstention():
    async def buggy(run, question):
        raise KeyError

    with pytest.raises(KeyError):
        await solve(SelfConsistency(buggy))


@pytest.mark.parametrize("budget", [Budget(model_calls=2), Budget(seconds=5)])
async def test_a_spent_budget_keeps_the_leader(budget):
    result = await solve(SelfConsistency(), Scripted([1, "a"], [1, "a"], [99, "b"]), budget=budget)
    assert (result.status, result.partial) == ("exhausted", "a")


async def test_samples_are_not_offered_writes_even_through_another_planner(shop):
    async def names(run, _):
        return [tool.name for tool in run.tools]

    tools = [shop.echo, shop.tools[-1], as_tool(Compiler(), name="agent", description="", tools=shop.tools)]
    assert (await solve(SelfConsistency(names), tools=tools)).answer == ["echo"]


@real_time
@pytest.mark.parametrize("name", ["gpt-5", "picky", "plain"])
async def test_a_temperature_and_logprobs_go_only_to_a_model_that_takes_them(name):
    def respond(request):
        if name != "plain" and "temperature" in request.json:
            return refuses(400, "Unsupported parameter: 'temperature'")
        scored = b'data: {"choices": [{"delta": {}, "logprobs": {"content": [{"logprob": -0.5}]}}]}\n\n'
        return HttpResponse(event({"content": "a"}) + scored + event(finish="stop") + DONE)

    async with provider(respond) as (url, requests):
        model = OpenAIChat(name, base_url=url, retries=0, options={"seed": 1})
        async with Kernel(SelfConsistency(samples=2, wave=1, weight="logprob"), model=model) as kernel:
            result = await kernel.run("?")
    assert result.details["run"]["tally"][0]["weight"] == pytest.approx(2 * math.exp(-0.5))
    assert [each.json.get("temperature") for each in requests] == {
        "gpt-5": [None] * 2,
        "picky": [0.7, None, None],
        "plain": [0.7] * 2,
    }[name]
    assert ("logprobs" in requests[-1].json, "seed" in requests[-1].json) == (name != "gpt-5", False)


def last_date(text):
    return (re.findall(r"\d\d/\d\d/\d{4}", text) or [None])[-1]


@sample_or_whole
@pytest.mark.parametrize(
    ("stop", "wave", "mean_samples"),
    [(None, None, 10), ("lead", None, None), ("lead", 1, 7.14), ("beta", 1, 6.35)],
)
def test_date_understanding_replays(stop, wave, mean_samples, whole):
    rows = data.public("sc_date_understanding/samples.jsonl.gz")[:: 1 if whole else 15]
    planner = SelfConsistency(
        lambda run, question: run.ask(question), samples=10, key=last_date, stop=stop, wave=wave
    )

    async def replay():
        return [
            await solve(planner, Scripted(*([len(text) % 7, text] for text in row["samples"])))
            for row in rows
        ]

    results = in_virtual_time(replay())
    right = sum(last_date(each.answer or "") == row["gold"] for row, each in zip(rows, results, strict=True))
    assert right == (265 if whole else 17)
    if whole:
        assert mean_samples in (None, round(sum(each.usage.model_calls for each in results) / len(rows), 2))
