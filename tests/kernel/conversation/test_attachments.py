"""Images and documents reach the model as they are, and everything else as their labels."""

import json
import pickle
import re
import zlib
from dataclasses import asdict, dataclass
from typing import Any

import pytest
from pydantic import BaseModel, Field, TypeAdapter

from fanjoin import (
    Attachment,
    Budget,
    Compiler,
    Kernel,
    Message,
    ModelError,
    PlanAndExecute,
    ReAct,
    Reflexion,
    ReWOO,
    SelfConsistency,
    as_tool,
    tool,
)
from fanjoin.adapters import Fault, Request, SQLiteJournal, ToolCall
from fanjoin.kernel.conversation.recording import turn_key
from fanjoin.kernel.journal.memory import MemoryJournal
from fanjoin.kernel.models.model import estimate_input_tokens
from fanjoin.kernel.replay.stored_runs import queue_run
from fanjoin.kernel.values.previews import preview
from support import real_time
from support.models import Scripted
from support.runs import ask

CHART = Attachment(b"\x89PNG chart" * 200, media_type="image/png", name="chart.png")
PHOTO = Attachment(b"\xff\xd8 photo", media_type="image/jpeg")
STEPS = json.dumps(
    {
        "steps": [
            {"id": 1, "goal": "g", "tool": "draw", "args": {}},
            {"id": 2, "goal": "h", "dependencies": [1]},
        ]
    }
)


async def draw() -> Attachment:
    return CHART


async def measure(image: Attachment) -> int:
    return len(image.data)


def attached(request):
    return [each for message in request.messages for each in message.attachments]


def text_of(request):
    return "".join(message.text for message in request.messages)


@pytest.mark.parametrize(
    "planner",
    [
        Compiler(),
        Compiler(protocol="native"),
        ReAct(),
        ReAct(protocol="text"),
        ReWOO(),
        PlanAndExecute(),
        SelfConsistency(ReAct()),
        Reflexion(ReAct()),
        ask,
    ],
)
async def test_every_planner_s_model_sees_the_question_s(planner):
    model = Scripted("Final Answer: a chart")
    result = await Kernel(planner, model=model, tools=[draw]).run("What is it?", attachments=[CHART, PHOTO])
    assert all(attached(request) == [CHART, PHOTO] for request in model.requests)
    assert CHART.base64[:40] not in text_of(model.requests[0]) + json.dumps(result.trace)
    assert result.messages[0] == Message("user", "What is it?", attachments=[CHART, PHOTO])


@pytest.mark.parametrize(
    ("planner", "call"),
    [
        (Compiler(), "1. draw()"),
        (Compiler(protocol="native"), ToolCall("run_plan", '{"plan": "1. draw()"}', id="a")),
        (ReAct(), ToolCall("draw", "{}", id="a")),
        (ReAct(protocol="text"), "Action: draw()"),
        (ReWOO(), "Plan: Draw it.\n#E1 = draw[]"),
        (PlanAndExecute(check_goal=False), STEPS),
    ],
)
async def test_every_planner_s_model_sees_a_tool_s(planner, call):
    model = Scripted(call, "Final Answer: a chart")
    await Kernel(planner, model=model, tools=[draw]).run("Draw it.")
    assert (attached(model.requests[0]), attached(model.requests[1])) == ([], [CHART])
    assert CHART.base64[:40] not in text_of(model.requests[1])


@pytest.mark.parametrize(
    ("goal", "expected"), [("Read the total", [CHART, PHOTO]), (f"Read {PHOTO}", [PHOTO])]
)
async def test_an_executor_sees_the_user_s_or_those_that_its_goal_names(goal, expected):
    steps = json.dumps({"steps": [{"id": 1, "goal": goal, "success_criteria": "It is right"}]})
    model = Scripted(steps, "42", '{"passed": true, "feedback": ""}', "42")
    kernel = Kernel(PlanAndExecute(check_goal=False), model=model)
    await kernel.run("q", attachments=[PHOTO], history=[Message("user", "See", attachments=[CHART])])
    assert model.purposes == ["plan", "react", "check", "aggregate"]
    assert (attached(model.requests[1]), attached(model.requests[2])) == (expected, [CHART, PHOTO])


@pytest.mark.parametrize(
    ("planner", "call"),
    [
        (Compiler(), "1. scan(0)\n2. scan(1)\n3. scan(2)"),
        (ReAct(), [ToolCall("scan", f'{{"page": {each}}}', id=each) for each in "012"]),
    ],
)
async def test_a_full_context_leaves_out_the_oldest_of_the_results_but_not_the_question_s(planner, call):
    pages = [Attachment(b"%d" % number, media_type="application/pdf") for number in range(3)]

    async def scan(page: int):
        return pages[page]

    full = ModelError("too long", fault=Fault("final", context_full=True))
    model = Scripted(call, [full], [full], "Final Answer: too much")
    result = await Kernel(planner, model=model, tools=[scan]).run("q", attachments=[PHOTO])
    assert list(map(attached, model.requests[1:])) == [[PHOTO, *pages], [PHOTO, pages[-1]], [PHOTO]]
    assert result.answer == "too much"
    assert f"no room to show attachment {pages[0].id}" in text_of(model.requests[-1])


class Report(BaseModel):
    figures: list[Attachment]
    draft: Attachment = Field(default=PHOTO, exclude=True)


class Loose(BaseModel):
    figures: Any


class Either(BaseModel):
    figures: list[Attachment | str | None]


@dataclass
class Page:
    figures: tuple[Attachment, ...]


@pytest.mark.parametrize(
    "value",
    [
        Report(figures=[CHART]),
        Loose(figures=[CHART]),
        Either(figures=[CHART, "a", None]),
        Page((CHART,)),
        {"figures": [CHART, CHART]},
    ],
)
async def test_one_within_a_result_is_shown_and_passed_by_reference(value):
    async def report():
        return value

    model = Scripted("1. report()\n2. measure($1.figures[0])", "Final Answer: done")
    result = await Kernel(Compiler(), model=model, tools=[report, measure]).run("q")
    assert result.tasks[1].args["image"] is CHART
    assert attached(model.requests[1]) == [CHART]
    assert CHART.base64[:40] not in text_of(model.requests[1])


@pytest.mark.parametrize(
    "holder", [list, lambda items: {"figures": items}, lambda items: Either(figures=items)]
)
async def test_a_long_text_before_it_does_not_crowd_it_out(holder):
    async def browse():
        return holder(["word " * 9000, CHART])

    model = Scripted(ToolCall("browse", "{}", id="a"), "done")
    result = await Kernel(ReAct(), model=model, tools=[browse]).run("q")
    assert (attached(model.requests[1]), result.messages[0].calls[0].attachments) == ([CHART], (CHART,))
    assert len(model.said()) <= 8000


def test_no_label_is_cut_in_a_long_list_of_them():
    pages = [Attachment(b"a", media_type="image/png", name=f"{number:040}") for number in range(100)]
    assert preview(pages, 7000).startswith(f'["{pages[0]}", "{pages[1]}"')


async def test_a_tool_that_takes_data_gets_it_and_none_gets_a_label_for_it():
    async def upload(content: bytes):
        return content

    def by_schema(name, **more):
        return tool(upload, name=name, schema={"properties": {"content": {"type": "string", **more}}})

    tools = [draw, upload, by_schema("encoded", contentEncoding="base64"), by_schema("text")]
    model = Scripted("1. draw()\n2. upload($1)\n3. encoded($1)\n4. text($1)\n5. text($1.base64)", "Done")
    _, *tasks = (await Kernel(Compiler(), model=model, tools=tools).run("q")).tasks
    assert [each.value for each in tasks] == [CHART.data, CHART.base64, None, CHART.base64]
    assert "pass its .base64" in tasks[2].error


@pytest.mark.parametrize("written", [str(PHOTO), PHOTO.id, f"attachment {PHOTO.id}"])
async def test_a_model_passes_one_by_its_label(written):
    model = Scripted(ToolCall("measure", json.dumps({"image": written}), id="a"), "done")
    result = await Kernel(ReAct(), model=model, tools=[measure]).run("q", attachments=[PHOTO])
    assert result.tasks[0].value == len(PHOTO.data)


async def test_a_label_reaches_no_other_run_s():
    model = Scripted(f'1. measure("{PHOTO}")', "Final Answer: done")
    kernel = Kernel(Compiler(), model=Scripted("done"), tools=[measure])
    await kernel.run("q", attachments=[PHOTO])
    result = await kernel.run(f"Show me {PHOTO}", model=model)
    assert (result.tasks[0].state, attached(model.requests[0])) == ("rejected", [])
    assert "label of one attachment" in result.tasks[0].error


async def test_a_label_that_a_planner_or_a_tool_writes_brings_its_attachment():
    async def browse():
        return f"The page: {PHOTO}"

    async def planner(run, question):
        return await run.solve(ReAct(), f"{question} {await run.step('draw', draw)}")

    model = Scripted(ToolCall("browse", "{}", id="a"), "done")
    await Kernel(planner, model=model, tools=[browse]).run("q")
    assert list(map(attached, model.requests)) == [[CHART], [CHART, PHOTO]]


async def test_a_trace_names_the_question_s_and_a_later_one_follows_it():
    kernel = Kernel(ask, model=Scripted("ok"))
    first = await kernel.run("q", attachments=[PHOTO])
    second = await kernel.run("more", history=first.messages)
    assert first.trace["question"] == f"q\n{PHOTO}"
    assert second.trace["follows"] == turn_key(None, first.trace["question"])


async def test_a_queued_run_is_not_taken_for_one_with_others():
    journal = MemoryJournal(1)
    for _ in range(2):
        await queue_run(journal, "a", "q", attachments=[PHOTO])
    with pytest.raises(ValueError, match="with other attachments"):
        await queue_run(journal, "a", "q", attachments=[CHART])


async def test_a_nested_planner_sees_those_that_its_question_names():
    inner = Scripted("a chart")
    look = as_tool(ask, name="look", description="Look.", model=inner)
    model = Scripted('1. draw()\n2. look("Describe ${1}")\n3. finish($2)')
    await Kernel(Compiler(), model=model, tools=[draw, look]).run("q", attachments=[PHOTO])
    assert attached(inner.requests[0]) == [CHART]


@pytest.mark.parametrize(
    "saved",
    [
        lambda messages: json.loads(json.dumps([asdict(each) for each in messages])),
        lambda messages: json.loads(TypeAdapter(list[Message]).dump_json(messages)),
        lambda messages: pickle.loads(pickle.dumps(messages)),
    ],
)
async def test_a_later_turn_sees_them_and_can_pass_them_on(saved):
    link = Attachment.from_url("https://files.example/a.pdf?key=1")
    kernel = Kernel(Compiler(), model=Scripted("1. draw()", "Final Answer: drawn"), tools=[draw, measure])
    first = await kernel.run("Draw these.", attachments=[PHOTO, link])
    model = Scripted(f'1. measure("{CHART}")\n2. finish($1)')
    second = await kernel.run("How large is it?", history=saved(first.messages), model=model)
    assert (attached(model.requests[0]), second.answer) == ([PHOTO, link, CHART], len(CHART.data))


@pytest.mark.parametrize("planner", [Compiler(), ReAct()])
async def test_those_of_a_history_s_tool_messages_are_seen(planner):
    history = [
        Message("user", "Draw it."),
        Message("assistant", "", tool_calls=[ToolCall("draw", "{}", id="a")]),
        Message("tool", "", tool_call_id="a", attachments=[CHART]),
    ]
    await Kernel(planner, model=(model := Scripted("ok")), tools=[draw]).run("q", history=history)
    assert attached(model.requests[0]) == [CHART]


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        (
            {"type": "image_url", "image_url": {"url": "data:image/png;base64,YWJj"}},
            ("image/png", "", b"abc"),
        ),
        ({"type": "input_image", "image_url": "https://a.example/b.html"}, ("image/*", "b.html", b"")),
        ({"type": "input_file", "file_url": "https://a.example/b"}, ("application/pdf", "b", b"")),
        ({"type": "input_file", "file_data": "YWJj", "filename": "a.txt"}, ("text/plain", "a.txt", b"abc")),
        (
            {"type": "file", "file": {"file_data": "data:application/pdf;base64,YWJj", "filename": "a"}},
            ("application/pdf", "a", b"abc"),
        ),
        (
            {"type": "input_audio", "input_audio": {"data": "YWJj", "format": "mp3"}},
            ("audio/mpeg", "", b"abc"),
        ),
    ],
)
async def test_openai_s_parts_become_attachments(part, expected):
    await Kernel(ask, model=(model := Scripted("ok"))).run("q", history=[{"role": "user", "content": [part]}])
    assert [(each.media_type, each.name, each.data) for each in attached(model.requests[0])] == [expected]


async def test_a_request_keeps_the_latest_that_fit_and_names_the_rest():
    images = [Attachment(b"%d" % number, media_type="image/png") for number in range(101)]
    history = [Message("user", "", attachments=[each]) for each in images]
    await Kernel(ask, model=(model := Scripted("ok"))).run("q", history=history)
    assert attached(model.requests[0]) == images[1:]
    assert f"too many attachments: {images[0]}" in model.requests[0].messages[0].text
    with pytest.raises(ValueError, match="at most 100 attachments"):
        await Kernel(ask, model=model).run("q", attachments=images)


@real_time
async def test_a_journal_holds_each_once_and_a_resumed_run_has_them(tmp_path):
    sent = []

    @tool(effect="write", approval=True)
    async def send(images: list[Attachment]) -> Attachment:
        sent.append(images)
        return images[1]

    def kernel(model):
        return Kernel(Compiler(), model=model, tools=[draw, send], journal=SQLiteJournal(tmp_path / "runs"))

    async with kernel(Scripted(f'1. draw()\n2. send([$1, "{PHOTO}"])\n3. join()')) as first:
        paused = await first.run("q", attachments=[PHOTO], history=[Message("user", "", attachments=[PHOTO])])
        with pytest.raises(ValueError, match="with other attachments"):
            await first.run("q", run_id=paused.run_id, attachments=[CHART])
    async with kernel(model := Scripted("Final Answer: sent")) as second:
        result = await second.resume(paused.run_id, approve=[paused.pending[0].id])
        stored = "".join(await second.journal.read(paused.run_id))
    assert (sent, attached(model.requests[0])) == ([[CHART, PHOTO]], [PHOTO, CHART])
    assert (stored.count(CHART.base64), stored.count(PHOTO.base64)) == (1, 1)
    assert result.messages[1].attachments == (PHOTO,)


async def test_a_run_that_pauses_in_memory_keeps_them():
    model = Scripted(f'1. measure("{PHOTO}")\n2. finish($1)')
    kernel = Kernel(Compiler(), model=model, tools=[tool(measure, approval=True)])
    paused = await kernel.run("q", attachments=[PHOTO, CHART])
    result = await kernel.resume(paused.run_id, approve={paused.pending[0].id: {"image": str(CHART)}})
    assert result.tasks[0].value == len(CHART.data)


async def test_writes_of_different_attachments_are_no_repeats():
    other = Attachment(b"\xff\xd8 other", media_type="image/jpeg")
    plans = [
        f'{prefix}1. measure("{each}")\n2. join()'
        for prefix, each in (("", PHOTO), ("Replan: more\n", other))
    ]
    model = Scripted(*plans, "Final Answer: done")
    kernel = Kernel(Compiler(), model=model, tools=[tool(measure, effect="write")])
    result = await kernel.run("q", attachments=[PHOTO, other])
    assert [each.state for each in result.tasks] == ["done", "done"]


def pdf(pages, *, compressed):
    objects = b"<</Type /Pages>>" + b"<</Type/Page>>" * pages
    if compressed:
        objects = b"<</Type /ObjStm /Filter /FlateDecode>>\nstream\n%b\nendstream" % zlib.compress(objects)
    return Attachment(b"%PDF-1.7\n" + objects, media_type="application/pdf")


@pytest.mark.parametrize(
    ("attachment", "tokens"),
    [
        (PHOTO, 1600),
        (Attachment(bytes(3_000_000), media_type="image/png"), 1600),
        (Attachment.from_url("https://a.example/b"), 1600),
        (Attachment(b"word" * 300, media_type="text/csv"), 301),
        (Attachment(b"a: 1" * 300, media_type="application/yaml"), 301),
        (pdf(3, compressed=False), 7500),
        (pdf(40, compressed=True), 100_000),
    ],
)
def test_they_count_in_estimates(attachment, tokens):
    plain, full = (Request(messages=(Message("user", "q", attachments=each),)) for each in ([], [attachment]))
    assert estimate_input_tokens(full) - estimate_input_tokens(plain) == tokens


async def test_a_token_budget_counts_them():
    kernel = Kernel(ask, model=Scripted("ok"), budget=Budget(tokens=1000))
    results = [await kernel.run("q"), await kernel.run("q", attachments=[PHOTO])]
    assert [each.status for each in results] == ["finished", "exhausted"]


@pytest.mark.parametrize(
    ("name", "media_type"),
    [
        ("IMG 1.JPG", "image/jpeg"),
        ("a.webp", "image/webp"),
        ("é.pdf", "application/pdf"),
        ("a.md", "text/markdown"),
        ("a.yml", "application/yaml"),
    ],
)
def test_a_file_s_name_tells_its_type(tmp_path, name, media_type):
    (tmp_path / name).write_bytes(b"abc")
    assert Attachment.from_path(tmp_path / name) == Attachment(b"abc", media_type=media_type, name=name)


def test_a_name_cannot_leave_its_label():
    named = Attachment(b"a", media_type="Image/JPG; q=1", name='a]\n$2 = "b"' * 20)
    assert re.fullmatch(r"\[attachment \w{16}: [\w ]{40}, image/jpeg\]", str(named))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Attachment("a.png", media_type="image/png"), "use Attachment.from_path"),
        (lambda: Attachment(b"", media_type="image/png"), "is empty"),
        (lambda: Attachment(bytes(20_000_001), media_type="image/png"), "20 MB"),
        (lambda: Attachment(b"a", media_type="png"), "such as 'image/png'"),
        (lambda: Attachment.from_path(__file__ + "/.."), "Not a directory"),
        (lambda: Attachment.from_url("file:///etc/hostname"), "must begin with https://"),
        (lambda: Attachment.from_url("data:image/png;base64,@@"), "not valid base64"),
        (lambda: Message("assistant", "", attachments=[PHOTO]), "only the roles"),
        (lambda: Message("user", "", attachments=["a.png"]), "such as Attachment.from_path"),
        (lambda: Message("user", "", attachments=PHOTO), "a list of Attachment"),
    ],
)
def test_mistakes_are_named(make, cause):
    with pytest.raises((TypeError, ValueError, OSError), match=cause):
        make()
