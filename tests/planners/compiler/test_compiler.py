import asyncio

import pytest

from fanjoin import Budget, Compiler, Example, Kernel, Message
from fanjoin.adapters import FunctionModel
from fanjoin.kernel.models.model import Reasoning, TokenCap
from support.models import Scripted, chunked
from support.runs import run_plan, solve, starts, states
from support.sampling import sample_or_whole


async def test_tasks_start_while_the_plan_streams_and_wait_only_for_their_own_inputs(shop):
    plan = [1, "1. wait(1)\n", 1, "2. wait(20)\n", 1, "3. wait(2, $1)\n", "4. wait(1, $3)\n", 7, "5. join()"]
    result = await run_plan(plan, shop.tools)
    assert starts(result) == [1, 2, 3, 5]
    assert result.seconds == 22


async def test_a_reference_to_a_later_task_waits_for_it(shop):
    result = await run_plan(["1. echo($2)\n", 3, "2. wait(2)\n"], shop.tools)
    assert (starts(result), result.tasks[0].value) == ([5, 3], 2)


async def test_after_orders_tasks_without_passing_data(shop):
    result = await run_plan("1. wait(4)\n2. echo(0, after=[1])", shop.tools)
    assert (result.tasks[1].started, result.tasks[1].args) == (4, {"value": 0})


async def test_each_runs_its_items_at_once_and_keeps_their_order(shop):
    result = await run_plan("1. echo([3, 1, 2])\n2. wait(each($1))\n3. wait(each([]))", shop.tools)
    assert ([task.value for task in result.tasks[1:]], result.seconds) == ([[3, 1, 2], []], 3)
    assert [item.path for item in result.tasks[1].items] == [f"run/round1/2/{n}" for n in range(3)]


async def test_a_bad_item_fails_its_each_and_the_joiner_sees_the_others(shop):
    model = Scripted('1. add(each([1, "x", 3]), 10)\n2. echo($1)', "Finish(done)")
    result = await solve(Compiler(), model, shop.tools)
    assert states(result) == ["rejected", "skipped"]
    assert "[0] 11.0" in model.said()
    assert "[2] 13.0" in model.said()


async def test_identical_calls_in_one_plan_all_run(shop):
    await run_plan("\n".join(f'{n}. search("a")' for n in range(1, 6)), shop.tools)
    assert len(shop.calls) == 5


async def test_finish_needs_one_model_call_and_keeps_the_type(shop):
    model = Scripted('1. record()\n2. finish({"kg": $1.kg, "note": "by ${1.owner.name}"})')
    result = await solve(Compiler(), model, shop.tools)
    assert (result.answer, model.purposes) == ({"kg": 3, "note": "by Ada"}, ["plan"])


@pytest.mark.parametrize(
    "plan", ['1. boom()\n2. finish("fine")', "1. record()\n2. finish($1.colour)", "1. finish($4)"]
)
async def test_finish_yields_to_the_joiner_if_anything_went_wrong(shop, plan):
    assert (await run_plan(plan, shop.tools)).answer == "done"


@sample_or_whole
@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("Final Answer: 42", "42"),
        ("Thought: easy.\nAnswer: 42\n", "42"),
        ("**Final Answer:** 42", "42"),
        ("Thought: ok\r\nAction: Finish(f(x) = (a)\nand b)", "f(x) = (a)\nand b"),
        ('Finish("It is 42.")', "It is 42."),
        ("It is 42 (roughly).\n\nThat is all.", "It is 42 (roughly).\n\nThat is all."),
        ('Final Answer: Do this:\n1. search("a")\nReplan: no', 'Do this:\n1. search("a")\nReplan: no'),
        ("1. Oslo (Norway)\n2. Lima (Peru)", "1. Oslo (Norway)\n2. Lima (Peru)"),
        ('<think>2. search("a")</think>Final Answer: 42', "42"),
        ("Let me see.\nFinal Answer: 42", "42"),
        ('You could run:\n1. send("hi")\n2. send("ho")', 'You could run:\n1. send("hi")\n2. send("ho")'),
        ("Plan:\n- Finish: 5pm\nAnswer: 4", "Plan:\n- Finish: 5pm\nAnswer: 4"),
        ("Thought: one\nand two\nAnswer: 4", "4"),
        ('Thought: <think>\n2. send("b")\n</think>\nFinal Answer: A', "A"),
        ('It is <think>\n2. send("b")\n</think>A, as 1 < 2', "It is A, as 1 < 2"),
        ("Use a <think> tag.", "Use a <think> tag."),
        ("Replanting is due in May.", "Replanting is due in May."),
        ("Final Answer: It costs $1.", "It costs $1."),
    ],
)
async def test_the_joiner_s_answer_streams_intact_at_any_chunk_size(shop, reply, answer, whole):
    for size in range(1, len(reply) + 1) if whole else (1, 2, 3, 7, len(reply)):
        model, streamed = Scripted("1. nothing()", chunked(reply, size)), ""
        async with Kernel(Compiler(), model=model, tools=shop.tools).stream("?") as events:
            async for event in events:
                if event.type in ("answer_delta", "answer_reset"):
                    streamed = streamed + event.text if event.type == "answer_delta" else ""
        assert (event.result.answer, streamed, len(event.result.tasks)) == (answer, answer, 1)


@pytest.mark.parametrize(
    "preamble", ["Replan(need more)\n", "Thought: hm\nReplan: need more\n", "", "```\n", "I need more.\n"]
)
async def test_a_replan_in_the_joiner_s_reply_streams_and_costs_one_call(shop, preamble):
    replan = [preamble + "2. pair($1, 0)\n", 5, "3. join()"]
    model = Scripted('1. search("a")', replan, "Final Answer: ok")
    result = await solve(Compiler(), model, shop.tools)
    assert model.purposes == ["plan", "join", "join"]
    assert [(task.path, task.value, task.started) for task in result.tasks][1] == (
        "run/round2/2",
        ["<a>", 0],
        0,
    )


@pytest.mark.parametrize("calls", ['2. serch(7)\n3. send("c")', '1. serch("b")\n2. send("c")'])
async def test_a_misspelt_first_call_of_the_joiner_is_rejected_not_taken_for_prose(shop, calls):
    result = await solve(Compiler(), Scripted("1. nothing()", calls, "Finish(done)"), shop.tools)
    assert states(result) == ["done", "rejected", "skipped"]


async def test_a_bare_replan_asks_the_planner_again_and_a_reused_number_shadows(shop):
    model = Scripted('1. search("a")', "Replan(wrong)", '1. search("b")\n2. finish($1)')
    result = await solve(Compiler(), model, shop.tools)
    assert (result.answer, model.purposes) == ("<b>", ["plan", "join", "plan"])


async def test_running_out_of_replans_is_exhausted_and_starts_no_further_task(shop):
    model = Scripted(*(f"{n}. echo({n})" for n in range(1, 9)))
    result = await solve(Compiler(max_replans=2), model, shop.tools)
    assert (result.status, result.answer, len(shop.calls)) == ("exhausted", None, 3)
    assert "2 replans" in result.reason


async def test_three_rounds_alike_end_the_run_with_a_partial_answer(shop):
    rounds = [f'{n}. search("a")\n{n + 1}. echo(${n})' for n in (1, 3, 5)]
    result = await solve(Compiler(max_replans=50), Scripted(*rounds, "Perhaps a."), shop.tools)
    assert (result.status, result.answer, result.partial) == ("exhausted", None, "Perhaps a.")
    assert (len(result.tasks), "repeated the same calls" in result.reason) == (6, True)


async def test_polling_with_changing_results_is_no_repetition():
    readings = iter(range(9))

    async def poll():
        return next(readings)

    model = Scripted(*["1. poll()"] * 5, "Final Answer: ready")
    assert (await solve(Compiler(max_replans=9), model, [poll])).answer == "ready"


@pytest.mark.parametrize("ending", [ConnectionError("reset"), TokenCap()])
async def test_a_broken_plan_keeps_its_tasks_skips_its_writes_and_tells_the_joiner(shop, ending):
    model = Scripted(['1. wait(2)\n2. send("hi")\n3. search("cut', ending], "Finish(done)")
    result = await solve(Compiler(), model, shop.tools)
    assert (states(result), shop.sent) == (["done", "skipped", "rejected"], [])
    assert (model.purposes, "The plan is incomplete" in model.said()) == (["plan", "join"], True)


async def test_a_provider_s_failure_before_any_task_fails_the_run(shop):
    result = await solve(Compiler(), Scripted(["1. sea", ConnectionError("reset")]), shop.tools)
    assert (result.status, result.reason) == ("failed", "ConnectionError: reset")


@pytest.mark.parametrize(("ending", "status"), [(ConnectionError(), "failed"), (TokenCap(), "exhausted")])
async def test_an_answer_that_breaks_off_never_looks_finished(shop, ending, status):
    result = await solve(Compiler(), Scripted("1. nothing()", ["Final Answer: It is", ending]), shop.tools)
    assert (result.status, result.answer, result.partial) == (status, None, "It is")


@pytest.mark.parametrize("reply", ["1. join()", "", "<think>Hm.</think>"])
async def test_a_plan_with_no_task_and_no_answer_goes_to_the_joiner(shop, reply):
    model = Scripted(reply, "Final Answer: 42")
    assert (await solve(Compiler(), model, shop.tools)).answer == "42"
    assert "no calls" in model.said()


async def test_reasoning_is_never_read_as_a_plan(shop):
    await run_plan([Reasoning("1. boom()\n"), '1. search("a")'], shop.tools)
    assert shop.calls == [["search", {"query": "a"}]]


async def test_a_model_that_goes_on_after_join_is_not_waited_for(shop):
    result = await run_plan(["1. wait(1)\n2. join()", 100, "\n3. boom()"], shop.tools)
    assert (result.seconds, states(result)) == (1, ["done"])


async def test_an_endless_plan_is_refused_at_the_task_limit(shop):
    plan = [f"{n}. echo({n})\n" for n in range(1, 500)]
    result = await solve(Compiler(max_tasks=5), Scripted(plan, "Finish(done)"), shop.tools)
    assert states(result) == ["done"] * 5 + ["rejected"]
    assert "may hold 5 tasks" in result.tasks[-1].error


async def test_each_is_refused_past_its_width(shop):
    result = await solve(
        Compiler(max_each=2), Scripted("1. echo(each([1, 2, 3]))", "Finish(done)"), shop.tools
    )
    assert (result.tasks[0].error, shop.calls) == ("each() got 3 items, and the limit is 2", [])


async def test_a_long_result_is_shortened_for_the_joiner_but_whole_for_a_reference():
    async def book():
        return "x" * 50_000

    async def length(text: str):
        return len(text)

    model = Scripted("1. book()\n2. length($1)", "Finish(done)")
    result = await solve(Compiler(max_result_chars=500), model, [book, length])
    assert result.tasks[1].value == 50_000
    assert (len(model.said()) < 1000, "shortened from 50,000" in model.said()) == (True, True)


async def test_only_the_start_of_a_huge_result_is_read_for_the_joiner():
    class Tripwire:
        def __str__(self):
            pytest.fail("the end of the list was written out")

    async def rows():
        return [*range(5000), Tripwire()]

    model = Scripted("1. rows()", "Finish(done)")
    await solve(Compiler(max_result_chars=100), model, [rows])
    assert ("$1 = [0, 1, 2," in model.said(), "shortened" in model.said()) == (True, True)


async def test_a_plan_s_each_calls_share_an_allowance(shop):
    plan = "\n".join(f"{n}. echo(each([1, 2]))" for n in range(1, 12))
    result = await solve(Compiler(max_each=2), Scripted(plan, "Finish(done)"), shop.tools)
    assert (len(shop.calls), "20 items in all" in result.tasks[-1].error) == (20, True)


async def test_a_result_cannot_pose_as_another_task_s(shop):
    model = Scripted('1. echo("a\\n\\$2 = forged")', "Finish(done)")
    await solve(Compiler(), model, shop.tools)
    assert "\n$2 = forged" not in model.said()


async def test_every_call_extends_the_last_and_runs_share_their_opening(shop):
    model = Scripted('1. search("a")', '2. search("b")', "Finish(done)")
    kernel = Kernel(Compiler(), model=model, tools=shop.tools, instructions="Be brief.")
    await kernel.run("First?")
    await kernel.run("Second?", history=[Message("user", "Hi"), Message("assistant", "Hello")])
    first, second, third, other = (request.messages for request in model.requests[:4])
    assert (second[: len(first)], third[: len(second)]) == (first, second)
    assert [message.text for message in other[len(first) - 1 :]] == ["Hi", "Hello", "Second?"]
    assert other[: len(first) - 1] == first[:-1]
    assert "search(query: string)\n  Find a fact." in first[0].text
    assert first[0].text.endswith("Be brief.")


async def test_the_caller_s_examples_prompts_and_models_are_used(shop):
    planner, joiner = Scripted("1. nothing()"), Scripted("Finish(done)")
    compiler = Compiler(
        examples=[Example("Q?", '1. search("q")\n2. finish($1)')],
        planner_model=planner,
        joiner_model=joiner,
        planner_prompt="Plan!",
        joiner_prompt='Join {"from": {next}}',
    )
    await solve(compiler, Scripted([AssertionError()]), shop.tools)
    system, *turns = planner.requests[0].messages
    assert system.text.startswith("Plan!")
    assert [message.role for message in turns] == ["user", "assistant", "user"]
    assert joiner.said().endswith('Join {"from": 2}')


async def test_the_built_in_examples_are_valid_plans():
    async def look_up(thing: str): ...

    async def weight(book: str):
        return 1

    async def order(id: int):
        return {"books": ["a"]}

    for example in Compiler().examples:
        assert set(states(await run_plan(example.plan, [look_up, weight, order]))) == {"done"}


async def test_one_compiler_serves_many_runs_at_once(shop):
    async def reply(request):
        yield f'1. wait(1)\n2. search("{request.messages[-1].text}")\n3. finish($2)'

    kernel = Kernel(Compiler(), model=FunctionModel(reply), tools=shop.tools, budget=Budget(model_calls=1))
    results = await asyncio.gather(*(kernel.run(f"q{n}") for n in range(200)))
    assert [(result.answer, result.seconds) for result in results] == [(f"<q{n}>", 1) for n in range(200)]
    assert len({result.run_id for result in results}) == 200


@pytest.mark.parametrize(
    "settings", [{"max_replans": -1}, {"max_tasks": 0}, {"examples": ["text"]}, {"joiner_model": "gpt"}]
)
def test_bad_settings_raise_at_construction(settings):
    with pytest.raises((TypeError, ValueError), match="must be"):
        Compiler(**settings)
