"""The simulation is fair, and its model answers from what it is sent."""

import asyncio
import json
import math
import statistics

import pytest

from fanjoin import ChainOfThought, Compiler, Kernel, Message, ReAct, ReWOO, ToolError, tool
from fanjoin.adapters import OpenAIChat
from fanjoin.bench import FollowUp, Latency, compare
from fanjoin.bench.questions.question import conversations
from fanjoin.bench.simulation import world
from fanjoin.bench.simulation.shapes import SHAPES
from fanjoin.bench.simulation.solver import Habits
from fanjoin.bench.simulation.workload import WORKLOADS, Workload
from fanjoin.bench.simulation.world import ToolTime
from support import real_time

PLANNERS = (ReAct(), ReAct(parallel=True), Compiler(), Compiler(protocol="native"))


async def run(work, planner, index=0, **options):
    kernel = Kernel(planner, model=work.provider.model(), tools=work.tools)
    return await kernel.run(work.questions[index].text, **options)


def tool_times(result):
    calls = [call for task in result.tasks for call in task.items or [task]]
    return {(call.tool, str(call.args)): call.ended - call.started for call in calls}


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
async def test_every_planner_makes_the_same_calls_in_the_same_times_and_is_right(name):
    work = Workload(name, size=3)
    for index, question in enumerate(work.questions):
        serial, *others = [await run(work, planner, index) for planner in PLANNERS]
        assert serial.answer.startswith(f"{question.answer} is")
        assert len(serial.answer) == 20 * 4
        for other in others:
            assert other.answer == serial.answer
            assert tool_times(other) == pytest.approx(tool_times(serial), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "model_calls"),
    [
        ("two-lookups", [3, 2, 2, 2]),
        ("eight-lookups", [9, 2, 2, 2]),
        ("arithmetic", [8, 4, 2, 2]),
        ("chain", [5, 5, 2, 2]),
    ],
)
async def test_no_planner_makes_a_needless_model_call(name, model_calls):
    work = Workload(name, size=1)
    assert [(await run(work, planner)).usage.model_calls for planner in PLANNERS] == model_calls


@pytest.mark.parametrize(
    ("name", "habits", "purposes"),
    [
        ("chain", Habits(finish=True), ["plan"]),
        ("arithmetic", Habits(finish=True), ["plan"]),
        ("two-lookups", Habits(finish=True), ["plan", "join"]),
        ("fan-out", Habits(), ["plan", "join"]),
        ("fan-out", Habits(each=False), ["plan", "join", "join"]),
        ("fan-out", Habits(each=False, one_call_replans=False), ["plan", "join", "plan", "join"]),
        ("pipeline", Habits(), ["plan", "join"]),
        ("pipeline", Habits(each=False), ["plan", "join", "join", "join"]),
    ],
)
async def test_habits_change_the_model_calls_and_not_the_answer(name, habits, purposes):
    result = await run(Workload(name, size=1, habits=habits), Compiler())
    assert [call["purpose"] for call in result.trace["model_calls"]] == purposes
    assert result.answer == (await run(Workload(name, size=1), Compiler())).answer


@pytest.mark.parametrize("planner", PLANNERS)
async def test_the_answer_comes_from_the_results_that_were_sent(planner):
    async def nobody(person: str) -> str:
        return f"Not {person}"

    async def broken(person: str) -> str:
        raise ToolError("down")

    work = Workload("chain", size=1)
    misled = await run(work, planner, tools=[tool(nobody, name="teacher")])
    assert misled.answer.startswith("Not Not Not Not ")
    stumped = await run(work, planner, tools=[tool(broken, name="teacher")])
    assert stumped.answer.startswith("I could not find out")


@pytest.mark.parametrize("name", WORKLOADS)
async def test_no_question_takes_the_compiler_longer_than_parallel_react(name):
    # Each request draws its own time to the first token. Without that spread, no luck can hide a loss.
    work = Workload(name, size=4, latency=Latency(sigma=0))
    planners = {"react": ReAct(parallel=True), "compiler": Compiler()}
    found = await compare(work.questions, model=work.provider.model(), tools=work.tools, planners=planners)
    react, compiler = (
        [each.result.seconds for each in found.trials if each.planner == planner] for planner in planners
    )
    assert found.planners["compiler"].accuracy == 1
    assert max(ours - theirs for ours, theirs in zip(compiler, react, strict=True)) < 1e-6


async def test_the_same_text_costs_every_planner_the_same_tokens_and_time():
    work = Workload("conversation", size=1, latency=Latency(sigma=0), thought_tokens=10)
    small_talk = [each.answer for each in work.questions].index(None)
    for planner in PLANNERS:
        for index in (0, small_talk):
            answer = (await run(work, planner, index)).trace["model_calls"][-1]
            assert answer["usage"]["output_tokens"] == 10 + 20
            assert answer["ended"] - answer["started"] == pytest.approx(0.46 + 29 / 50)


async def test_the_native_compiler_is_parallel_react_until_calls_depend_on_each_other():
    work = Workload("eight-lookups", size=1, latency=Latency(sigma=0))
    react, native = await run(work, PLANNERS[1]), await run(work, PLANNERS[3])
    assert native.usage.output_tokens == react.usage.output_tokens
    assert native.seconds == pytest.approx(react.seconds)


async def test_a_native_plan_streams_and_pays_for_its_json():
    work = Workload("pipeline", size=1)
    text, native = await run(work, PLANNERS[2]), await run(work, PLANNERS[3])
    written, call = text.trace["model_calls"][0], native.trace["model_calls"][0]
    whole = 'run_plan{"plan":' + json.dumps(written["reply"]) + "}"
    assert call["usage"]["output_tokens"] == math.ceil(len(whole) / 4)
    assert native.tasks[0].started < call["ended"] - 0.3


@pytest.mark.parametrize("planner", PLANNERS)
async def test_a_pipeline_keeps_the_hits_that_its_search_scored_well(planner):
    async def find(topic: str) -> list[world.Hit]:
        return [world.Hit(url="Poor", score=0.5), world.Hit(url="Good", score=0.6)]

    work = Workload("pipeline", size=1)
    result = await run(work, planner, tools=[find, *work.tools[1:]])
    assert [name for name, _ in tool_times(result)] == ["find", "fetch", "summarise"]
    assert result.answer.startswith("Good is the answer")


async def test_tool_times_are_log_normal_as_assumed():
    work = Workload("eight-lookups", size=60, latency=Latency(tokens_per_chunk=100))
    times = [tool_times(await run(work, Compiler(), index)) for index in range(60)]
    logs = [math.log(seconds) for each in times for seconds in each.values()]
    assert math.exp(statistics.mean(logs)) == pytest.approx(0.6, rel=0.1)
    assert statistics.stdev(logs) == pytest.approx(0.8, rel=0.1)


@pytest.mark.parametrize("name", SHAPES)
async def test_rewoo_is_right_unless_the_width_comes_from_data(name):
    work = Workload(name, size=1)
    expected = "I could not find out" if name in ("fan-out", "pipeline") else work.questions[0].answer
    assert (await run(work, ReWOO())).answer.startswith(expected)


@pytest.mark.parametrize("hedge", [False, True])
async def test_only_a_hedge_draws_a_time_of_its_own(hedge):
    (teacher,) = Workload("chain", size=1, hedge=hedge).tools

    async def timed():
        await teacher(person="Ada")
        return asyncio.get_running_loop().time()

    first, second = await asyncio.gather(timed(), timed())
    assert (first != second) == hedge


async def test_every_planner_is_right_in_every_turn_of_a_conversation():
    work = Workload("conversation", size=4, latency=Latency(tokens_per_chunk=100))
    planners = {str(number): planner for number, planner in enumerate(PLANNERS)}
    found = await compare(work.questions, model=work.provider.model(), tools=work.tools, planners=planners)
    assert [(each.failed, each.accuracy, each.call_faults) for each in found.planners.values()] == [
        (0, 1, {})
    ] * len(PLANNERS)
    assert len({each.tool_calls for each in found.planners.values()}) == 1
    assert not any(each.result.tasks for each in found.trials if each.question.answer is None)


async def test_rewoo_gets_through_a_conversation():
    work = Workload("conversation", size=2, latency=Latency(tokens_per_chunk=100))
    found = await compare(
        work.questions, model=work.provider.model(), tools=work.tools, planners={"it": ReWOO()}
    )
    assert found.planners["it"].failures == {}


def test_about_half_of_a_conversation_needs_no_tool():
    questions = Workload("conversation", size=300).questions
    without = [each.answer is None or each.text == "What is the first one called?" for each in questions]
    assert statistics.fmean(without) == pytest.approx(0.52, abs=0.01)
    assert {len(turns) for turns in conversations(questions)} == set(range(4, 10))


@pytest.mark.parametrize("planner", PLANNERS)
async def test_a_follow_up_uses_an_earlier_result_only_if_the_request_shows_it(planner):
    work = Workload("conversation", size=5)
    index = [each.text for each in work.questions].index("Who taught the teacher of the second one?")
    opening = next(each.text for each in work.questions[index::-1] if not isinstance(each, FollowUp))
    members = world.members(opening.removeprefix("How many members does the band ").removesuffix(" have?"))
    for said, lookups in (("Several.", ["members"]), (", ".join(members), [])):
        result = await run(
            work, planner, index, history=[Message("user", opening), Message("assistant", said)]
        )
        assert [task.tool for task in result.tasks] == [*lookups, "teacher", "teacher"]
        assert result.answer.startswith(work.questions[index].answer)
    assert (await run(work, planner, index)).answer.startswith("I could not find out")


async def test_another_planner_fails_with_the_cause():
    result = await run(Workload("chain", size=1), ChainOfThought())
    assert (result.status, "knows only the prompts" in result.reason) == ("failed", True)


@real_time
async def test_the_model_answers_over_http_too():
    instant = Latency(first_token=0, tokens_per_second=1e9, tokens_per_chunk=10)
    work = Workload("fan-out", size=1, latency=instant, tool_time=ToolTime(median=0))
    async with work.provider.serve() as url:
        for planner in PLANNERS:
            async with Kernel(planner, model=OpenAIChat("m", base_url=url), tools=work.tools) as kernel:
                assert work.questions[0].answer in (await kernel.run(work.questions[0].text)).answer
