import re

import pytest
from hypothesis import strategies as st

from fanjoin import Example, ReWOO, tool
from fanjoin.kernel.tools.tool import Toolbox
from fanjoin.planners.rewoo.parser import EvidenceParser
from support import data
from support.models import Roles, chunked
from support.runs import solve, starts, states
from support.sampling import for_all
from support.tools import Workshop


async def rewoo(plan, tools, **settings):
    model = Roles(plan=[plan], work=lambda request: f"({request})", solve=["Answer: solved"])
    return await solve(ReWOO(**settings), model, tools), model


async def test_evidence_is_gathered_as_the_plan_streams_and_the_solver_sees_it_all(shop):
    plan = ["Plan: slow\n#E1 = wait[5]\n", 1, "Plan: quick. #E2 = Search[a]\n#E3 = LLM[join #E1 and #E2]"]
    result, model = await rewoo(plan, shop.tools)
    assert (result.answer, starts(result)) == ("solved", [0, 1, 5])
    assert all(
        part in model.said("solve")[0] for part in ("Plan: slow", "#E3 = (join 5.0 and <a>)", "A question?")
    )


async def test_the_worker_gets_a_note_for_bytes_that_are_not_text():
    async def scan():
        return b"\x89PNG\xff"

    _, model = await rewoo("#E1 = scan[]\n#E2 = LLM[describe #E1]", [scan])
    assert model.said("work") == ["describe <5 bytes that are not text>"]


async def test_e10_is_not_e1_and_results_are_never_scanned(shop):
    result, _ = await rewoo(
        "#E1 = price[]\n#E10 = record[]\n#E2 = echo[#E10]\n#E3 = search[#E1, #E10!]", shop.tools
    )
    assert result.tasks[2].value["kg"] == 3
    assert result.tasks[3].value.startswith('<$1 off, {"kg": 3')


@pytest.mark.parametrize(
    ("step", "args"),
    [
        ("search[a [b] c]", {"query": "a [b] c"}),
        ('search["a ] \\"b\\""]', {"query": 'a ] "b"'}),
        ('search[5" of rain, for $1]', {"query": '5" of rain, for $1'}),
        ("echo[#e1]", {"value": None}),
        ("search[{'query': 'a\nb'}]", {"query": "a\nb"}),
        ("search[one\ntwo]", {"query": "one\ntwo"}),
        ('pair[{"a": [1, "]"], "b": #E1}]', {"a": [1, "]"], "b": None}),
    ],
)
async def test_inputs_arrive_as_written(shop, step, args):
    result, _ = await rewoo(
        chunked(f"<think>#E5 = boom[]</think>#E1 = nothing[]\n**#E2** = {step}", 1), shop.tools
    )
    assert (states(result), result.tasks[1].args) == (["done", "done"], args)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("serch[a]", "unknown tool"),
        ('search("a")', "write #E2 = search[input]"),
        ("search[a", "never closed"),
        ("echo[#E9]", "unknown task"),
        ('echo[{"value": ' + "[" * 70 + "]" * 70 + "}]", "nested more than 64"),
    ],
)
async def test_a_bad_step_is_rejected_and_stops_the_writes_but_not_the_rest(shop, step, cause):
    result, model = await rewoo(f"#E1 = send[hi]\n#E2 = {step}\nPlan: go on\n#E3 = nothing[]", shop.tools)
    assert (states(result), cause in model.said("solve")[0]) == (["skipped", "rejected", "done"], True)


@pytest.mark.parametrize("plan", ["I would search.", "#E1 = serch[a]"])
async def test_a_plan_of_which_nothing_can_run_gets_a_bounded_repair(shop, plan):
    result, model = await rewoo(plan, shop.tools)
    assert (result.status, len(model.said("plan")), "no step that could run" in result.reason) == (
        "failed",
        3,
        True,
    )


async def test_a_compiler_s_example_is_shown_in_this_language(shop):
    example = Example("Q?", '1. search("a")\n2. pair($1, "of ${1}")\n3. join()')
    _, model = await rewoo("#E1 = nothing[]", shop.tools, examples=[example])
    assert model.requests[0].messages[2].text.splitlines()[1::2] == [
        "#E1 = search[a]",
        '#E2 = pair[{"a": "#E1", "b": "of #E1"}]',
    ]


async def test_an_empty_answer_is_not_finished(shop):
    result = await solve(ReWOO(), Roles(plan=["#E1 = nothing[]"], solve=[""]), shop.tools)
    assert (result.status, "'solve' reply was still empty" in result.reason) == ("failed", True)


async def test_an_endless_plan_is_refused_at_its_cap(shop):
    result, _ = await rewoo("".join(f"#E{n} = nothing[]\n" for n in range(1, 99)), shop.tools, max_tasks=2)
    assert states(result) == ["done", "done", "rejected"]


async def test_recorded_plans_are_read_rightly(shop):
    for row in data.public("planner_outputs/rewoo_plans.jsonl"):
        result, _ = await rewoo(chunked(row["text"], 4), [tool(shop.search, name="Google")])
        values, expected = {task.id: task.value for task in result.tasks if task.state == "done"}, {}
        for number, name, text in re.findall(r'(?m)#E(\d+) = (\w+)\["?(.*?)"?\]\s*$', row["text"]):
            text = re.sub(r"#E(\d+)", lambda found, values=values: values[int(found[1])], text)
            expected.setdefault(int(number), f"<{text}>" if name == "Google" else f"({text})")
        assert (values, len(values) >= 2) == (expected, True)


FRAGMENTS = ["#E1", "#E2 = ", "search", "echo[", "\nPlan: ", "<think>", "</think>", '\\"', *'[]{}"\n\r #=a:']


@for_all(st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join), examples=400)
def test_chunking_changes_nothing(text):
    def read(chunks, tools=Toolbox(Workshop().tools)):  # noqa: B008
        parser = EvidenceParser(tools)
        return [found for chunk in chunks for found in parser.feed(chunk)] + parser.close()

    assert read([text]) == read(text)
