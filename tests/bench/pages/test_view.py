import json
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fanjoin import Budget, Compiler, Kernel, Limits, ReAct, ToolError, tool
from fanjoin.bench import in_virtual_time, view
from support import REPOSITORY
from support.browser import HOSTILE, opened
from support.models import Scripted
from support.orders import OPENING, QUESTION, Clerk, Orders, calling, guessed
from support.traces import FORMAT_1, PIPELINE, SHAPES, STREAMED, compiled, damaged_traces, kernel_for


def saved(folder, text, name="run.html"):
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


def texts(picture):
    return [each.text for each in ElementTree.fromstring(picture).iterfind(".//{*}text")]


@pytest.mark.slow
def test_bars_stand_where_the_times_say(tmp_path):
    plan = [1, "1. wait(2)\n", 1, "2. wait(1)\n3. wait(4, $2)\n"]
    result = in_virtual_time(compiled(plan, join=(2, "Final Answer: x"), tool_limits=Limits(concurrency=1)))
    with opened(saved(tmp_path, view(result))) as window:

        def bars(label):
            row = window.locator("summary", has_text=label)
            track = row.locator("svg").bounding_box()
            boxes = {bar.get_attribute("class"): bar.bounding_box() for bar in row.locator("rect").all()}
            return {
                kind: [
                    round(10 * (x - track["x"]) / track["width"], 1)
                    for x in (box["x"], box["x"] + box["width"])
                ]
                for kind, box in boxes.items()
            }

        assert bars("model: plan") == {"first-token": [0, 1], "planning": [1, 2], "critical": [0, 2]}
        assert bars("1. wait") == {"running": [1, 3]}
        assert bars("2. wait") == {"limit": [2, 3], "running": [3, 4], "critical": [2, 4]}
        assert bars("3. wait") == {"inputs": [2, 4], "running": [4, 8], "critical": [4, 8]}
        assert window.locator(".bars").first.locator(".number").all_text_contents() == [
            "3.00 s, 30%",
            "1.00 s, 10%",
            "1.00 s, 10%",
            "5.00 s, 50%",
        ]
        assert not window.get_by_text("run/round1/3").is_visible()
        window.locator("summary", has_text="3. wait").click()
        assert window.get_by_text("run/round1/3").is_visible()


@pytest.mark.slow
def test_what_models_and_tools_wrote_stays_text(tmp_path):
    text = HOSTILE + "\x1b[2J\u202e\ud800" + "W" * 300
    plan = f"1. fail({json.dumps(text)})\n2. wait(1, {json.dumps({text: text})})\n"
    trace = in_virtual_time(compiled([1, plan], question=text, join=[f"Final Answer: {text}"])).trace
    trace |= {"run_id": text, "reason": text, "status": text}
    trace["model_calls"][0] |= {"model": text, "purpose": text, "path": f"run/{text}"}
    trace["tasks"][1] |= {"tool": text, "value": text}
    page = view(saved(tmp_path, json.dumps(trace), "run.json"))
    with opened(saved(tmp_path, page), width=360, scheme="dark") as window:
        for row in window.locator("summary").all():
            row.click()
        for fact in ("Question", "Answer", "Model", "Value", "Error"):
            shown = window.locator(f"dt:text-is('{fact}') + dd").first.text_content()
            assert rf"{HOSTILE}\x1b[2J\u202e\ud800" in shown
    with opened(saved(tmp_path, view(trace, svg=True), "run.svg")) as window:
        assert window.locator("text").first.text_content().startswith(HOSTILE[:60])


@pytest.mark.slow
def test_a_thousand_tasks_fit_on_a_page(tmp_path):
    plan = "".join(f"{number}. wait(0.5, ${number - 1})\n" for number in range(2, 1001))
    result = in_virtual_time(compiled([1, f"1. wait(1)\n{plan}"], budget=Budget(seconds=None)))
    with opened(saved(tmp_path, view(result))) as window:
        assert window.locator("summary.on-path").count() == 1002
        assert window.get_by_text("the longest 40 of 1,002 steps").is_visible()


@pytest.mark.parametrize("shape", SHAPES)
async def test_every_call_of_every_strategy_has_a_row(shape):
    trace = (await kernel_for(shape).run("?")).trace
    page = view(trace)
    for record in (
        *trace["model_calls"],
        *trace["tasks"],
        *(i for task in trace["tasks"] for i in task["items"]),
    ):
        assert f"<dt>Path</dt><dd>{record['path']}</dd>" in page
    assert sum(text.startswith("model: ") for text in texts(view(trace, svg=True))) == len(
        trace["model_calls"]
    )


async def test_a_task_that_is_not_done_shows_its_state():
    plan = [1, '1. fail("no")\n2. wait(1, $1)\n3. absent()\n4. wait(9)\n']
    result = await compiled(plan, budget=Budget(seconds=3))
    assert {"failed", "skipped", "rejected", "cancelled"} <= set(texts(view(result, svg=True)))
    assert "the budget of 3 seconds is spent" in view(result)


async def test_an_expression_shows_its_source_over_its_items_and_counts_as_no_call():
    result = await compiled(PIPELINE)
    labels, page = texts(view(result, svg=True)), view(result)
    line = labels.index("4. sum($3)")
    assert labels[line - 10].startswith("3. [wait(wait(2.3 - x) / 3) for")
    assert [each[:9] for each in labels[line - 8 : line : 2]] == [f"[{index}] wait(" for index in range(4)]
    assert "<dt>Source</dt><dd>[wait(wait(2.3 - x) / 3) for x in $2 if x &lt; 2]</dd>" in page
    assert ">expression<" not in page


async def test_a_line_that_is_not_taken_is_no_fault():
    result = await compiled([1, "1. wait(1) if 1 > 2\n2. wait($1)\n"])
    labels = texts(view(result, svg=True))
    assert (labels.count("not taken"), {"skipped", "Failed"} & set(labels)) == (2, set())
    assert "<dt>Error</dt>" not in view(result)


async def test_a_run_without_calls_has_a_page():
    async def echo(run, question):
        return question

    assert "0.00 s" in view(await Kernel(echo, model=Scripted()).run(""))


async def test_of_several_runs_the_slowest_is_shown_unless_one_is_named():
    slow, quick = [(await compiled(plan)).trace for plan in (STREAMED, ["1. wait(1)"])]
    traces = [
        quick | {"run_id": "a"},
        slow | {"run_id": "ab"},
        quick | {"run_id": "abc"},
        quick | {"run_id": "bc"},
    ]
    for wanted, shown in ((None, "ab"), ("a", "a"), ("b", "bc")):
        assert f"Run {shown}." in view(traces, run_id=wanted)
    for wanted, message in (("c", "no runs"), ("", "4 runs")):
        with pytest.raises(ValueError, match=message):
            view(traces, run_id=wanted)


@settings(max_examples=30)
@given(damaged_traces(), st.booleans())
def test_times_and_paths_that_make_no_sense_are_still_drawn(trace, svg):
    assert "Critical path" in view(trace, svg=svg)


def test_format_1_is_drawn():
    assert "7. send(0.5, null)" in texts(view(FORMAT_1, svg=True))


def test_the_readme_s_picture_says_that_it_is_simulated():
    assert "simulated" in " ".join(texts((REPOSITORY / "docs/timeline.svg").read_text(encoding="utf-8")))


def rows_under(page, heading):
    """The cells of the first table after the heading."""
    table = ElementTree.fromstring(re.search(rf"(?s)<h2>{heading}</h2>.*?(<table.*?</table>)", page)[1])
    return [[cell.text for cell in row] for row in table.iter("tr")][1:]


def calls_in(result):
    return [each for each in texts(view(result, svg=True)) if "(" in each or each.startswith("model: ")]


async def test_guesses_have_rows_and_a_table_and_a_call_counts_once():
    result = await guessed(ReAct())
    order, parcel, page = 'order("A-500")', 'parcel("P-500")', view(result)
    assert calls_in(result) == [
        *(f"guess: {order}", f"guess: {parcel}"),
        *("model: react", f"1. {order}", "model: react", f"2. {parcel}", "model: react"),
    ]
    assert [[*row[:2], *row[3:]] for row in rows_under(page, "Guesses")] == [
        [f"guess: {order}", "Taken by run/round1/1", "1.00 s", "2.00 s"],
        [f"guess: {parcel}", "Taken by run/round2/2", "1.00 s", "3.00 s"],
    ]
    assert [row[:2] for row in rows_under(page, "Where the time went")] == [
        ["guess: order", "1"],
        ["guess: parcel", "1"],
        ["model: react", "3"],
    ]
    assert (">2 of 2<" in page, "<dt>Served by</dt><dd>run/guess:2</dd>" in page) == (True, True)


async def test_reads_that_were_shown_stand_before_their_model_call():
    result = await guessed(Compiler(), show=True)
    assert calls_in(result)[2:] == ['shown: order("A-500")', 'shown: parcel("P-500")', "model: plan"]
    assert [row[1] for row in rows_under(view(result), "Guesses")] == ["Shown to the model"] * 2


@pytest.mark.parametrize(("after", "outcome"), [(1.5, "Unused (cancelled)"), (3, "Unused (failed)")])
async def test_a_guess_that_was_not_used_is_no_fault(after, outcome):
    async def parcel(code: str):
        raise ToolError(await Orders().parcel(code))

    tools = [Orders().tools()[0], tool(parcel, effect="read", prefetch=True)]
    result = await guessed(calling(after=after), tools=tools)
    labels = texts(view(result, svg=True))
    assert (labels.count("unused"), "Unused guess" in labels, "Failed" in labels) == (2, True, False)
    assert [row[1] for row in rows_under(view(result), "Guesses")] == ["Unused", outcome]


@pytest.mark.parametrize("protocol", ["text", "native"])
async def test_an_opening_is_quoted_and_its_tasks_come_first(protocol):
    planner = Compiler(opening=OPENING, protocol=protocol)
    result = await Kernel(planner, model=Clerk(), tools=Orders().tools()).run(QUESTION)
    assert calls_in(result)[:-1] == ['1. order("A-500")', '2. parcel("P-500")']
    assert f"<dt>Opening plan</dt><dd>{OPENING}</dd>" in view(result)


def test_a_run_without_guesses_or_an_opening_mentions_neither():
    assert not re.search("Guess|guess:|Opening", view(FORMAT_1))


@pytest.mark.slow
def test_a_guess_and_an_opening_stay_text(tmp_path):
    trace = in_virtual_time(guessed(Compiler(opening='1. order("A-500")'))).trace
    trace["steps"][0]["value"] = HOSTILE
    trace["guesses"][0] |= {"tool": HOSTILE, "args": {HOSTILE: HOSTILE}, "value": HOSTILE, "used_by": HOSTILE}
    with opened(saved(tmp_path, view(trace)), width=360) as window:
        for row in window.locator("summary").all():
            row.click()
        for fact in ("Opening plan", "Value", "Taken by"):
            assert window.locator(f"dt:text-is('{fact}') + dd").first.text_content() == HOSTILE
        assert window.locator("table").last.get_by_text(f"guess: {HOSTILE}").is_visible()
    with opened(saved(tmp_path, view(trace, svg=True), "run.svg")) as window:
        assert window.locator(".label").first.text_content().startswith(f"guess: {HOSTILE[:20]}")
