import asyncio
import json

import pytest
from hypothesis import strategies as st

from fanjoin import Budget, Example, InvalidOutput, Message, PlanAndExecute
from fanjoin.bench import in_virtual_time
from fanjoin.planners.plan_execute.steps import StepParser
from support import data
from support.models import Roles, chunked
from support.runs import solve, starts, states
from support.sampling import for_all
from support.tools import Workshop


def plan(*steps, **more):
    return json.dumps({"steps": steps, **more})


def call(id, tool, *needs, **args):
    return {"id": id, "goal": f"call {id}", "tool": tool, "args": args, "dependencies": needs}


def cast(*plans, **scripts):
    usual = {
        "react": lambda task: [1, f"did {task.splitlines()[0]}"],
        "aggregate": ["the answer"],
        "check": ["yes"],
    }
    return Roles(**{"plan": plans[:1], "replan": plans[1:], **usual, **scripts})


async def test_steps_start_as_they_stream_and_wait_only_for_their_dependencies(shop):
    steps = [
        call(1, "wait", seconds=9),
        {"id": "b", "goal": "think"},
        call(3, "pair", "b", a="$b", b="${b} for $5"),
    ]
    reply = ['{"steps": [', *(part for step in steps for part in (json.dumps(step), 2, ",")), "]}"]
    result = await solve(PlanAndExecute(), model := cast(reply), shop.tools)
    assert (result.answer, starts(result), result.tasks[2].value) == (
        "the answer",
        [0, 2, 4],
        ["did think", "did think for $5"],
    )
    assert "Step b (think), finished: did think" in model.said("aggregate")[0]


async def test_an_executor_sees_only_its_goal_and_its_inputs(shop):
    model = cast(
        plan({"id": 1, "goal": "last", "dependencies": [3]}, call(2, "price"), call(3, "search", query="a"))
    )
    await solve(PlanAndExecute(), model, shop.tools, history=[Message("user", "private")])
    (request,) = [each for each in model.requests if each.purpose == "react"]
    assert [message.text for message in request.messages[1:]] == ["last\n\nResult of step 3:\n<a>"]


STEPS = '["one", "two"]'


@pytest.mark.parametrize(
    "reply",
    [
        STEPS,
        f"I use ['search'] in my plan [1]:\n```json\n{STEPS}\n```\nGood luck!",
        f'<think>["boom"]</think>{{"thought": "[x]", "action": {{"steps": {STEPS}}}}}',
        "{'plan': [{'step': 1, 'description': 'one'}, {'task': 'two', 'depends_on': 1},]}",
    ],
)
async def test_fenced_wrapped_and_plain_lists_are_read(reply):
    result = await solve(PlanAndExecute(), model := cast(chunked(reply, 1)))
    assert (starts(result), model.said("react")[1]) == ([0, 1], "two\n\nResult of step 1 (one):\ndid one")


@pytest.mark.parametrize(
    ("step", "scripts", "trigger"),
    [
        (
            {"goal": "hard", "success_criteria": "It is a city"},
            {"check": ["No: a river", "yes"]},
            "failed check (It is a city): a river",
        ),
        (
            {"goal": "hard", "assumption": "It is open"},
            {"check": ["no", "yes"]},
            "changed assumption (It is open)",
        ),
        ({"goal": "slow"}, {}, "step overrun: the budget of 5 seconds"),
        ({"goal": "broken"}, {}, "repeated failure, in 2 attempts: no luck"),
        ({"tool": "boom"}, {}, "the call failed: RuntimeError"),
        ({"tool": "serch"}, {}, "the call rejected: unknown tool"),
        ({"goal": "hard", "dependencies": [9]}, {}, "unknown task"),
    ],
)
async def test_a_trigger_replaces_only_the_unfinished_steps(shop, step, scripts, trigger):
    async def executor(run, task):
        await asyncio.sleep(99 if task == "slow" else 0)
        if task == "broken":
            raise InvalidOutput("no luck")
        return task

    first = call(1, "search", query="a")
    model = cast(
        plan(first, {"id": 2, **step}, call(3, "price", 2)),
        plan(first, call(4, "echo", 1, value="$1")),
        **scripts,
    )
    result = await solve(PlanAndExecute(executor=executor, step_budget=Budget(seconds=5)), model, shop.tools)
    ((noted,),) = result.details["run"]["replans"]
    assert (result.answer, trigger in noted, trigger in model.said("replan")[0]) == ("the answer", True, True)
    assert [name for name, _ in shop.calls if name != "boom"] == ["search", "echo"]
    assert result.tasks[-1].value == "<a>"


async def test_the_final_check_is_of_the_goal_and_replans_are_capped():
    model = cast(plan("one"), plan("again"), check=["No: Peru is missing"])
    result = await solve(PlanAndExecute(max_replans=1), model)
    assert (result.status, result.partial, len(model.said("replan"))) == ("exhausted", "the answer", 1)
    assert ("missed the goal: Peru is missing" in result.reason, "A question?" in model.said("check")[0]) == (
        True,
        True,
    )


async def test_a_long_plan_expands_stage_by_stage_without_using_replans():
    model = cast(plan("one", more=True), plan("two", "three", "four"), plan("four"))
    result = await solve(PlanAndExecute(max_replans=0, max_steps=2), model)
    assert [(step["id"], step["goal"]) for step in result.details["run"]["steps"]] == list(
        zip("1234", ["one", "two", "three", "four"], strict=True)
    )
    assert (result.answer, "did one" in model.said("replan")[0]) == ("the answer", True)
    endless = await solve(PlanAndExecute(max_stages=2), cast(plan("one", more=True), plan("two", more=True)))
    assert (endless.status, endless.partial) == ("exhausted", "the answer")


@pytest.mark.parametrize(
    ("verdicts", "status", "calls"),
    [([True], "finished", ["a"]), (["use b", True], "finished", ["b"]), ([False], "exhausted", [])],
)
async def test_a_plan_can_be_reviewed_before_any_of_it_runs(shop, verdicts, status, calls):
    remaining = iter(verdicts)

    async def review(run, steps):
        await asyncio.sleep(5)
        assert (shop.calls, [step.tool for step in steps]) == ([], ["search"])
        return next(remaining)

    model = cast(*(plan(call(1, "search", query=each)) for each in "ab"))
    result = await solve(PlanAndExecute(review=review), model, shop.tools)
    assert (result.status, [args["query"] for _, args in shop.calls]) == (status, calls)


async def test_a_compiler_s_example_is_shown_as_a_plan_that_runs(shop):
    planner = PlanAndExecute(examples=[Example("Q?", '1. search("a")\n2. pair($1, "of ${1}")\n3. join()')])
    await solve(planner, model := cast('{"response": 1}'), shop.tools)
    result = await solve(planner, cast(model.requests[0].messages[2].text), shop.tools)
    assert result.tasks[1].value == ["<a>", "of <a>"]


@pytest.mark.parametrize("ending", [{"more": True}, {}], ids=["a new stage", "a replan"])
async def test_a_step_that_only_looks_like_a_finished_one_runs(shop, ending):
    first, second = (
        plan(call(1, "search", query=name), call(2, "send", text="to $1"), **more)
        for name, more in (("ada", ending), ("bob", {}))
    )
    await solve(PlanAndExecute(), cast(first, second, check=["yes"] if ending else ["no", "yes"]), shop.tools)
    assert shop.sent == ["to <ada>", "to <bob>"]


async def test_a_restated_sentence_is_kept_only_until_something_before_it_changes():
    model = cast(
        plan("log in", "fetch", "sum up"), plan("log in", "fetch more", "sum up"), check=["no", "yes"]
    )
    await solve(PlanAndExecute(), model)
    assert [task.partition("\n")[0] for task in model.said("react")] == [
        "log in",
        "fetch",
        "sum up",
        "fetch more",
        "sum up",
    ]


@pytest.mark.parametrize(("key", "sent"), [("parameters", ["a"]), ("with", [])])
async def test_arguments_under_another_key_are_read_or_refused_but_never_left_out(shop, key, sent):
    async def purge(folder: str = "all"):
        shop.sent.append(folder)

    await solve(PlanAndExecute(), cast(plan({"tool": "purge", key: {"folder": "a"}})), [purge])
    assert shop.sent == sent


async def test_a_whole_reference_may_point_ahead_and_is_money_if_no_step_comes(shop):
    result = await solve(
        PlanAndExecute(),
        cast(plan(call(1, "pair", a="$2", b="$5"), call(2, "search", query="a"))),
        shop.tools,
    )
    assert result.tasks[0].value == ["<a>", "$5"]


async def test_a_later_stage_may_have_nothing_left():
    assert (await solve(PlanAndExecute(), cast(plan("one", more=True), plan()))).answer == "the answer"


async def test_a_plan_that_breaks_off_makes_no_write(shop):
    model = cast(plan(call(1, "send", text="hi"), call(2, "nothing"))[:-20], '{"response": "sorry"}')
    result = await solve(PlanAndExecute(), model, shop.tools)
    assert (result.answer, states(result), shop.sent) == ("sorry", ["skipped", "rejected"], [])


@pytest.mark.parametrize(
    "reply", ["First I search.", '{"steps": []}', '{"steps": [7]}', '{"steps": [{"goal": ']
)
async def test_a_malformed_plan_gets_a_bounded_repair_and_a_named_failure(reply):
    result = await solve(PlanAndExecute(), model := cast(reply))
    assert (result.status, len(model.requests), "no usable plan after 2 repairs" in result.reason) == (
        "failed",
        3,
        True,
    )


async def test_a_provider_s_failure_in_a_step_fails_the_run():
    assert (
        await solve(PlanAndExecute(), cast(plan("one"), react=[[OSError("down")]]))
    ).reason == "OSError: down"


async def test_recorded_replies_are_read_rightly():
    for row in data.public("planner_outputs/plan_and_execute.jsonl"):
        said = json.loads(row["text"])
        said = said.get("action", said)
        result = await solve(PlanAndExecute(), cast(chunked(row["text"], 4)))
        assert [step["goal"] for step in result.details["run"]["steps"]] == said.get("steps", [])
        assert (result.answer, starts(result)) == (
            said.get("response", "the answer"),
            list(range(len(result.tasks))),
        )


FRAGMENTS = [
    '{"steps": [',
    '{"goal": "a"',
    ', "id": ',
    ', "dependencies": ',
    ', "tool": "echo"',
    ', "args": ',
    '"$1"',
    '"response"',
    *'[]{},:"1 \n',
]
noise = st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join)


@for_all(noise, examples=300)
def test_chunking_changes_nothing(text):
    def read(chunks):
        parser = StepParser(1)
        return [step for chunk in chunks for step in parser.feed(chunk)] + parser.close(), parser.response

    assert read([text]) == read(text)


odd = st.sampled_from(
    [
        None,
        1,
        2,
        "1",
        "$1",
        "${2} $1",
        "echo",
        [],
        [1],
        [2, 1],
        [[1]],
        {},
        {"value": "$2"},
        {"value": ["$1"]},
        True,
    ]
)
odd_steps = (
    st.dictionaries(st.sampled_from(["id", "goal", "dependencies", "tool", "args", "success_criteria"]), odd)
    | odd
)


@for_all(st.lists(odd_steps, max_size=4), st.lists(odd_steps, max_size=3), examples=200)
def test_no_plan_crashes_or_hangs_a_run(first, second):
    result = in_virtual_time(solve(PlanAndExecute(), cast(plan(*first), plan(*second)), Workshop().tools))
    assert (result.seconds < 100, "pending" in states(result)) == (True, False)
