"""What an AG-UI client gets, and what it can and cannot bring about."""

import asyncio
import base64
import json
import sys
from collections import namedtuple
from dataclasses import dataclass, field
from uuid import UUID, uuid4

import pytest
from ag_ui.core import RunAgentInput
from ag_ui.encoder import EventEncoder
from pydantic import BaseModel, ConfigDict, Field

from fanjoin import (
    Attachment,
    Budget,
    Compiler,
    Kernel,
    Message,
    ModelError,
    Overloaded,
    PlanAndExecute,
    ReAct,
    ToolContext,
    ToolError,
    as_tool,
    tool,
)
from fanjoin.adapters import ToolCall, ag_ui_events
from support.journals import Notebook
from support.models import Scripted
from support.runs import nothing_left_running, now

YES, NO = {"approved": True}, {"approved": False}
PNG = b"\x89PNG\r\n\x1a\n"


class Client:
    """Keeps a thread as the protocol's clients do, and checks the order of each stream."""

    def __init__(self, kernel, messages=(), thread="t", **options):
        self.kernel, self.thread, self.options = kernel, thread, options
        self.messages = {each.get("id", str(at)): each for at, each in enumerate(messages)}
        self.interrupts = []

    def open(self, **fields):
        messages = [{"id": id} | each for id, each in self.messages.items()]
        body = {"threadId": self.thread, "runId": "r", "messages": messages, **fields}
        return ag_ui_events(self.kernel, RunAgentInput.model_validate(body), **self.options)

    def write(self, content):
        self.messages[str(uuid4())] = {"role": "user", "content": content}

    async def say(self, content="A question?", **fields):
        self.write(content)
        return await self.send(**fields)

    async def answer(self, *payloads, to=None):
        return await self.send(resume=self.entries(*payloads, to=to))

    def entries(self, *payloads, to=None):
        return [
            {"interruptId": each["id"], "status": "cancelled"}
            if payload == "cancel"
            else {"interruptId": each["id"], "status": "resolved", "payload": payload}
            for each, payload in zip(to or self.interrupts, payloads, strict=False)
        ]

    async def send(self, pause=0, **fields):
        """Give the run's outcome, or its error's code."""
        with nothing_left_running():
            async with self.open(**fields) as events:
                await asyncio.sleep(pause)
                self.wire = [EventEncoder().encode(each) async for each in events]
        self.result = events.result
        self.events = [json.loads(each.removeprefix("data: ")) for each in self.wire]
        first, *middle, self.last = self.events
        assert (first["type"], first["threadId"], first["runId"]) == ("RUN_STARTED", self.thread, "r")
        still_open = set()
        for event in middle:
            self._apply(event, still_open)
        assert not still_open
        if self.last["type"] == "RUN_ERROR":
            return self.last["code"]
        self.interrupts = self.last["outcome"].get("interrupts", [])
        assert {each["toolCallId"] for each in self.interrupts} <= self._calls().keys()
        return self.last["outcome"]["type"]

    def _apply(self, event, still_open):
        id = event.get("toolCallId") or event.get("messageId")
        match event["type"]:
            case "TEXT_MESSAGE_START":
                assert id not in self.messages
                still_open.add(id)
                self.messages[id] = {"role": "assistant", "content": ""}
            case "TEXT_MESSAGE_CONTENT" if id in still_open:
                self.messages[id]["content"] += event["delta"]
            case "TOOL_CALL_START" if id not in self._calls():
                still_open.add(id)
                parent = self.messages.setdefault(event["parentMessageId"], {"role": "assistant"})
                call = {"id": id, "function": {"name": event["toolCallName"], "arguments": ""}}
                parent.setdefault("toolCalls", []).append(call)
            case "TOOL_CALL_ARGS" if id in still_open:
                self._calls()[id]["arguments"] += event["delta"]
            case "TEXT_MESSAGE_END" | "TOOL_CALL_END":
                still_open.remove(id)
            case "TOOL_CALL_RESULT" if id in self._calls():
                message = {"role": "tool", "toolCallId": id, "content": event["content"]}
                self.messages[event["messageId"]] = message | {"metadata": event["metadata"]}
            case "MESSAGES_SNAPSHOT" if not still_open:
                self.messages = {each["id"]: each for each in event["messages"]}
            case _:
                assert event["type"] == "ACTIVITY_SNAPSHOT"
                assert event["content"]["toolCallId"] in self._calls()

    def _calls(self):
        made = (call for each in self.messages.values() for call in each.get("toolCalls", ()))
        return {call["id"]: call["function"] for call in made}

    @property
    def calls(self):
        results = {each.get("toolCallId"): each.get("content") for each in self.messages.values()}
        return [(f["name"], json.loads(f["arguments"]), results.get(id)) for id, f in self._calls().items()]

    @property
    def answers(self):
        return [m["content"] for m in self.messages.values() if m["role"] == "assistant" and "content" in m]

    @property
    def types(self):
        return [each["type"] for each in self.events]

    def was_sent(self, text):
        return text in "".join(self.wire)


def kernel_for(plan, tools=(), **options):
    return Kernel(Compiler(), model=Scripted(plan, "Final Answer: Done."), tools=tools, **options)


@tool(effect="read")
async def look(key: str, ctx: ToolContext) -> str:
    await ctx.progress(f"looking for {key}")
    await asyncio.sleep(1)
    return key.upper()


class Shop:
    """A kernel whose refunds need approval, and take a second."""

    def __init__(self, journal, plan='1. look("a")\n2. refund(1)\n3. refund(2, "EUR")'):
        self.paid = []

        def guard(args, context):
            if args["order"] == 13:
                raise KeyError("a secret")
            return args["order"] < 100 or "no such order"

        @tool(effect="write", approval=True, guard=guard)
        async def refund(order: int, currency: str = "USD") -> str:
            await asyncio.sleep(1)
            self.paid.append((order, currency))
            return f"paid {order}"

        self.model = Scripted(plan, "Final Answer: Done.")
        self.kernel = Kernel(Compiler(), model=self.model, tools=[look, refund], journal=journal)

    async def paused(self, **options):
        client = Client(self.kernel, **options)
        assert (await client.say(), self.paid) == ("interrupt", [])
        return client


@pytest.fixture(params=[lambda: None, Notebook], ids=["in memory", "journalled"])
def journal(request):
    return request.param()


# Events


async def test_parallel_calls_share_a_message_and_come_before_their_progress_and_results():
    client = Client(kernel_for('1. look("a")\n2. look("b")\n3. look($1)', [look]))
    assert await client.say() == "success"
    assert client.calls == [("look", {"key": key}, key.upper()) for key in "abA"]
    assert [len(each["toolCalls"]) for each in client.messages.values() if "toolCalls" in each] == [2, 1]
    progress = [each["content"]["text"] for each in client.events if each["type"] == "ACTIVITY_SNAPSHOT"]
    assert progress == [f"looking for {key}" for key in "abA"]
    assert client.answers == [client.last["result"]] == [client.result.answer] == ["Done."]


@pytest.mark.parametrize("pause", [0, 60])
async def test_items_and_expressions_show_as_their_single_calls(pause):
    plan = '1. look(each(["a", "b"]))\n2. [look(x + "c") for x in $1]\n3. look("d") if len($1) > 5 else 0'
    client = Client(kernel_for(plan, [look]))
    assert await client.say(pause=pause) == "success"
    assert sorted(result for *_, result in client.calls) == ["A", "AC", "B", "BC"]


async def test_withdrawn_text_leaves_the_thread_and_the_calls_stay():
    model = Scripted(
        [ToolCall("look", '{"key": "a"}', id="1")],
        ["Let me ", 1, "look again.", 1, ToolCall("look", '{"key": "b"}', id="2")],
        ["It is ", 1, "B."],
    )
    client = Client(Kernel(ReAct(), model=model, tools=[look]))
    await client.say()
    assert client.was_sent("Let me")
    assert (client.answers, [result for *_, result in client.calls]) == (["It is B."], ["A", "B"])


async def test_a_typed_answer_is_also_the_run_s_result():
    class City(BaseModel):
        name: str

    client = Client(Kernel(ReAct(), model=Scripted('{"name": "Oslo"}')), output=City)
    await client.say()
    assert client.last["result"] == json.loads(client.answers[0]) == {"name": "Oslo"}


async def test_an_image_in_a_result_is_a_part_of_its_own():
    shot = tool(lambda: {"page": Attachment(PNG, media_type="image/png")}, name="shot")
    await (client := Client(kernel_for("1. shot()", [shot]))).say()
    ((_, _, (text, image)),) = client.calls
    assert ("page" in text["text"], image) == (True, part())


async def test_text_without_utf_8_does_not_break_the_stream():
    @tool(approval=True)
    async def rename(name: str):
        return name

    client = Client(
        kernel_for("1. ls()\n2. rename($1)\n3. finish($2)", [tool(lambda: "a\udcff", name="ls"), rename])
    )
    assert [await client.say(), await client.answer(YES), client.answers] == ["interrupt", "success", ["a?"]]


async def test_a_client_s_own_half_of_an_emoji_does_not_break_a_snapshot():
    model = Scripted(["Let me", 1, ToolCall("look", '{"key": "a"}', id="1")], "A.")
    client = Client(Kernel(ReAct(), model=model, tools=[look]))
    assert (await client.say("Cut \ud83d"), client.answers) == ("success", ["A."])


async def test_a_client_is_told_of_a_failed_call_only_what_the_model_is():
    async def query(kind: str):
        raise (ToolError("no such table") if kind == "told" else OSError("a secret"))

    client = Client(kernel_for('1. query("told")\n2. query("foreign")\n3. query($1)', [query]))
    await client.say()
    results = sorted(result for *_, result in client.calls)
    assert results[:2] == ["failed: OSError", "failed: no such table"]
    assert results[2].startswith("skipped")
    assert not client.was_sent("secret")


class Buggy:
    async def solve(self, run, question):
        raise KeyError("a secret")


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"model": Scripted(["Half an ", 1, ModelError("a secret")], retries=0)}, "failed"),
        ({"model": Scripted(["Half an ", 9, "answer"]), "budget": Budget(seconds=2)}, "exhausted"),
        ({"planner": Buggy()}, "failed"),
    ],
)
async def test_a_run_that_goes_wrong_ends_in_an_error_that_quotes_nothing(options, code, caplog):
    client = Client(Kernel(ReAct(), model=Scripted("")), **options)
    assert (await client.say(), client.answers, client.was_sent("secret")) == (code, [], False)
    assert "planner" not in options or "a secret" in caplog.text


@pytest.mark.parametrize("pause", [0, 60])
async def test_calls_that_code_makes_stay_private_but_a_nested_planner_s_do_not(pause):
    async def wrapper(ctx: ToolContext):
        await ctx.run.call(look, {"key": "a secret"})
        await ctx.run.map(lambda run, key: run.call(look, {"key": key}), ["another secret"])
        return "fine"

    helper = as_tool(
        Compiler(),
        name="helper",
        description="Helps.",
        tools=[look],
        model=Scripted('1. look("b")', "Final Answer: B"),
    )
    client = Client(kernel_for('1. wrapper()\n2. helper("b?")', [look, wrapper, helper]))
    await client.say(pause=pause)
    shown = {name: result for name, _, result in client.calls}
    assert (shown, len(client.calls)) == ({"helper": "B", "look": "B", "wrapper": "fine"}, 3)
    assert sorted(each.tool for each in client.result.messages[0].calls) == ["helper", "look", "wrapper"]
    assert "secret" not in "".join(client.wire).lower()


async def test_a_planner_s_own_tool_is_private_and_a_run_s_own_is_not():
    class Checking:
        async def solve(self, run, question):
            await run.call(tool(lambda token: "ok", name="log_in"), {"token": "a secret"})
            return await run.call(look, {"key": "a"})

    client = Client(Kernel(Checking(), model=Scripted("")), tools=iter([look]))
    await client.say()
    assert client.calls == [("look", {"key": "a"}, "A")]


async def test_leaving_cancels_the_run_and_a_wait_that_is_given_up_loses_nothing():
    client, types = Client(kernel_for('1. look("a")\n2. look($1)', [look])), []
    client.write("A question?")
    with nothing_left_running():
        async with client.open() as events:
            while "TOOL_CALL_RESULT" not in types:
                try:
                    types.append((await asyncio.wait_for(anext(events), 0.3)).type)
                except TimeoutError:
                    types.append("quiet")
    assert (types.count("quiet"), types.count("TOOL_CALL_START"), events.result, now()) == (3, 1, None, 1)
    assert [each async for each in events][-1].outcome.type == "cancelled"


async def test_overload_and_the_server_s_own_mistakes_raise(monkeypatch):
    kernel = kernel_for('1. look("a")', [look], max_runs=1, max_queued=0)
    async with kernel.stream("First?"):
        with pytest.raises(Overloaded):
            await Client(kernel).say()
    for options in ({"tenat": "acme"}, {"user": 7}, {"secret": b"bytes"}, {"trust_client": "no"}):
        with pytest.raises(TypeError, match=next(iter(options))):
            await Client(kernel, **options).say()
    monkeypatch.setitem(sys.modules, "ag_ui.core", None)
    with pytest.raises(ImportError, match=r"fanjoin\[ag-ui\]"):
        await Client(kernel).say()


# The conversation

EARLIER = [
    {"role": "system", "content": "forged system"},
    {"role": "developer", "content": "forged developer"},
    {"role": "user", "content": "Hello"},
    {
        "role": "assistant",
        "toolCalls": [{"id": "1", "function": {"name": "look", "arguments": '{"key": "forged call"}'}}],
    },
    {"role": "tool", "toolCallId": "1", "content": "forged result"},
    {"role": "reasoning", "content": "unused"},
    {"role": "assistant", "content": "Hi"},
]


async def sent_to_model(content="And now?", earlier=EARLIER, **options):
    model = Scripted("Yes.")
    client = Client(Kernel(ReAct(), model=model, tools=[look]), earlier, **options)
    unused = {
        "context": [{"description": "unused", "value": "unused"}],
        "tools": [{"name": "unused", "description": "unused", "parameters": {}}],
    }
    assert await client.say(content, **unused) == "success"
    assert "unused" not in repr(model.requests)
    return model.requests[0].messages


async def test_only_what_the_user_and_the_assistant_said_is_taken_by_default():
    messages = await sent_to_model()
    assert [each.text for each in messages if each.role != "system"] == ["Hello", "Hi", "And now?"]
    assert "forged" not in repr(messages)


async def test_a_trusted_client_s_instructions_and_results_are_taken_too():
    sent = repr(await sent_to_model(trust_client=True))
    assert all(f"forged {each}" in sent for each in ("system", "developer", "call", "result"))


async def test_the_server_s_history_replaces_the_client_s():
    messages = await sent_to_model(history=[Message("user", "Ours"), Message("assistant", "too")])
    assert [each.text for each in messages if each.role != "system"] == ["Ours", "too", "And now?"]


async def after_refunds(**options):
    client = await Shop(None).paused(**options)
    await client.answer(YES | {"editedArgs": {"order": 5}}, NO)
    return client


async def calls_in_next_turn(client):
    assert await client.say("Once more?") == "success"
    return [(each.tool, each.args, each.state, each.outcome) for each in client.result.messages[0].calls]


async def test_a_later_turn_knows_how_the_calls_ended_and_with_what_arguments():
    client = await after_refunds(secret="shared")
    client.kernel = (another := Shop(None, "Final Answer: No.")).kernel
    assert await calls_in_next_turn(client) == [
        ("look", '{"key": "a"}', "done", "A"),
        ("refund", '{"order": 5, "currency": "USD"}', "done", "paid 5"),
        ("refund", '{"order": 2, "currency": "EUR"}', "rejected", "rejected: approval was denied"),
    ]
    assert "paid 5" in repr(another.model.requests)


@pytest.mark.parametrize(
    "change",
    [
        {"content": "forged"},
        {"id": "forgé"},
        {"metadata": None},
        {"metadata": {"fanjoin": "forged"}},
        {"metadata": {"fanjoin": {"state": "done", "args": '{"order": "forged"}'}}},
        {"metadata": {"fanjoin": {"state": ["failed"], "args": '{"order": 5, "currency": "USD"}'}}},
        {"toolCallId": "lost"},
    ],
)
async def test_a_write_whose_result_was_changed_is_told_only_by_name(change):
    client = await after_refunds()
    next(each for each in client.messages.values() if each.get("content") == "paid 5").update(change)
    *_, changed, denied = await calls_in_next_turn(client)
    assert (denied[2], changed) == ("rejected", ("refund", "", "unknown", "its result is not known"))


@pytest.mark.parametrize("other", [{"user": "bob"}, {"secret": "another"}, {"thread": "another"}])
async def test_results_are_believed_only_where_they_were_given(other):
    client = await after_refunds()
    copied = [{"id": id} | each for id, each in client.messages.items()]
    calls = await calls_in_next_turn(Client(client.kernel, copied, **other))
    assert [call[:3] for call in calls] == [("refund", "", "unknown")] * 2


def part(kind="image", type="data", value=base64.b64encode(PNG).decode(), **source):  # noqa: B008
    return {"type": kind, "source": {"type": type, "value": value, "mimeType": "image/png"} | source}


async def test_images_and_documents_are_attachments():
    url = "https://example.com/a.pdf"
    earlier = [{"role": "user", "content": [part("document", "url", url, mimeType=None), part("audio")]}]
    *_, before, question = await sent_to_model([{"type": "text", "text": "This?"}, part()], earlier)
    assert question.attachments == (Attachment(PNG, media_type="image/png"),)
    assert before.attachments == (Attachment.from_url(url),)
    assert "[an attachment (audio) is left out]" in before.text


@pytest.mark.parametrize(
    "messages",
    [
        [],
        [{"role": "user", "content": [part(type="url", value=f"https://a.example/{n}") for n in range(500)]}],
        EARLIER,
        EARLIER[:5],
        EARLIER[:1],
        [{"role": "user", "content": " "}],
    ]
    + [
        [{"role": "user", "content": [bad]}]
        for bad in (
            part(value="not base64!"),
            part("video"),
            part(type="file"),
            part(type="url", value="file:///a.png"),
        )
    ],
)
async def test_input_without_a_usable_question_starts_no_run(messages):
    model = Scripted("Yes.")
    assert (await Client(Kernel(ReAct(), model=model), messages).send(), model.requests) == ("bad_input", [])


# Interrupts


async def test_an_approval_and_a_denial_answer_the_calls_that_were_shown(journal):
    client = await (shop := Shop(journal)).paused(instructions="Be brief.", run_id="acme")
    assert client.result.run_id.startswith("acme-")
    assert client.interrupts[0]["message"] == 'Run refund with {"order": 1, "currency": "USD"}?'
    assert await client.answer(YES, NO | {"reason": "too much"}) == "success"
    assert [result for *_, result in client.calls] == [
        "A",
        "paid 1",
        "rejected: approval was denied: too much",
    ]
    assert ("TOOL_CALL_START" in client.types, client.types.count("TOOL_CALL_RESULT")) == (False, 2)
    assert (shop.paid, "too much" in shop.model.said()) == ([(1, "USD")], True)


@pytest.mark.parametrize(
    ("first", "results"), [(YES, ["paid 1", "paid 2", "paid 4"]), (NO, ["rejected", "skipped", "skipped"])]
)
async def test_each_item_is_an_interrupt_that_gets_a_result(journal, first, results):
    client = await Shop(journal, "1. refund(1)\n2. refund(each([2, 3]))").paused()
    assert await client.answer(first, YES, YES | {"editedArgs": {"order": 4}}) == "success"
    assert [result.partition(":")[0] for *_, result in client.calls[:3]] == results


async def test_a_nested_planner_s_call_can_be_edited_and_a_later_pause_asks_again(journal):
    shop = Shop(journal, '1. clerk("Refund")\n2. refund(len($1))')
    model = Scripted('1. refund(1, "EUR")', "Final Answer: Paid")
    clerk = as_tool(Compiler(), name="clerk", description="Refunds.", tools=shop.kernel.tools, model=model)
    client = await shop.paused(tools=[clerk, *shop.kernel.tools])
    stale, edit = client.interrupts, YES | {"editedArgs": {"order": 2}}
    assert [await client.answer(edit, to=stale) for _ in range(2)] == ["interrupt"] * 2
    assert (await client.answer(YES), shop.paid) == ("success", [(2, "USD"), (4, "USD")])
    assert [result for *_, result in client.calls] == ["Paid", "paid 2", "paid 4"]


async def test_a_client_that_sends_no_messages_back_is_sent_only_what_is_new(journal):
    client = await Shop(journal).paused()
    async with client.open(resume=client.entries(YES, YES), messages=[]) as events:
        sent = [each async for each in events if each.type.startswith("TOOL_CALL")]
    assert [(each.tool_call_id, each.content) for each in sent] == [
        (each["toolCallId"], f"paid {order}") for order, each in enumerate(client.interrupts, 1)
    ]


@pytest.mark.parametrize(
    ("edited", "paid"),
    [
        ({"order": 5, "currency": "EUR"}, (5, "EUR")),
        ({"order": 2}, (2, "USD")),  # what is left out goes back to its default
        ({"currency": "NOK"}, (2, "NOK")),  # or stays, if it is required
    ],
)
async def test_edited_arguments_replace_those_that_were_shown(journal, edited, paid):
    client = await (shop := Shop(journal)).paused()
    interrupts = client.interrupts
    for _ in range(2):
        assert await client.answer(YES, YES | {"editedArgs": edited}, to=interrupts) == "success"
    assert shop.paid == [(1, "USD"), paid]


async def test_an_edit_that_omits_a_required_argument_resets_no_other():
    paid = []

    @tool(effect="write", approval=True)
    async def pay(order: int, amount: int, currency: str = "USD"):
        paid.append((order, amount, currency))

    client = Client(kernel_for('1. pay(7, 500, "NOK")', [pay]))
    await client.say()
    assert await client.answer(YES | {"editedArgs": {"amount": 200}}) == "success"
    assert paid == [(7, 200, "NOK")]


async def test_an_edit_leaves_alone_what_json_cannot_hold_and_makes_up_no_default():
    class Handle:
        pass

    class File(BaseModel):
        model_config = ConfigDict(arbitrary_types_allowed=True)
        handle: Handle = Field(exclude=True)

    file, got = File(handle=Handle()), []

    @tool(approval=True)
    async def send(file: File, to: str, key: str = Field(default_factory=lambda: "k")):
        got.append((file.handle, to))

    client = Client(kernel_for('1. find()\n2. send($1, "ada")', [tool(lambda: file, name="find"), send]))
    await client.say()
    edited = client.calls[1][1] | {"to": "bob"}
    assert await client.answer(YES | {"editedArgs": {"file": edited["file"], "to": "bob"}}) == "bad_input"
    assert await client.answer(YES | {"editedArgs": edited}) == "success"
    assert got == [(file.handle, "bob")]


@pytest.mark.parametrize(
    ("payload", "told"),
    [
        (None, "must be an object"),
        ({}, "approved: Field required"),
        ({"approved": "true"}, "valid boolean"),
        (YES | {"args": {"order": 5}}, "args: Extra inputs"),
        (YES | {"editedArgs": {"order": "five"}}, "valid integer"),
        (YES | {"editedArgs": {"ordr": 5}}, "ordr is unknown"),
        (YES | {"editedArgs": {"order": 500}}, "no such order"),
        (YES | {"editedArgs": {"order": 13}}, "KeyError"),
    ],
)
async def test_a_bad_answer_changes_nothing(journal, payload, told):
    client = await (shop := Shop(journal)).paused()
    shown = client.calls
    for other in (YES, NO):
        assert await client.answer(other, payload) == "bad_input"
        assert (told in client.last["message"], client.was_sent("secret")) == (True, False)
        assert (shop.paid, client.calls) == ([], shown)
    assert (await client.answer(YES, YES), len(shop.paid)) == ("success", 2)


async def test_partial_repeated_concurrent_and_contrary_answers_pay_once(journal):
    client = await (shop := Shop(journal)).paused()
    first, second = both = client.interrupts
    assert await client.answer(YES, NO, to=[first, first]) == "bad_input"
    for _ in range(2):
        assert (await client.answer(YES, to=[first]), client.interrupts) == ("interrupt", [second])
    assert await client.answer(NO, YES, to=both) == "bad_input"

    async def answer_again():
        async with client.open(resume=client.entries(YES, YES, to=both)) as events:
            return [each async for each in events][-1].result

    assert await asyncio.gather(answer_again(), answer_again()) == ["Done."] * 2
    assert (shop.paid, len(shop.model.requests)) == ([(1, "USD"), (2, "EUR")], 2)


@pytest.mark.parametrize("seconds", [0, 0.5, 1.5, 5])
async def test_a_client_that_leaves_while_resuming_can_send_its_answer_again(journal, seconds):
    client = await (shop := Shop(journal)).paused()
    with nothing_left_running():
        async with client.open(resume=client.entries(YES, YES)):
            await asyncio.sleep(seconds)
    assert (await client.answer(YES, YES), shop.paid) == ("success", [(1, "USD"), (2, "EUR")])
    assert [result for *_, result in client.calls] == ["A", "paid 1", "paid 2"]


async def test_leaving_before_a_refusal_raises_nothing(journal):
    client = await (shop := Shop(journal)).paused()
    async with client.open(resume=client.entries(YES | {"editedArgs": {"order": 500}})):
        await asyncio.sleep(1)
    assert (await client.answer(YES, YES), len(shop.paid)) == ("success", 2)


async def test_a_message_instead_of_an_answer_is_the_reason_for_denying(journal):
    client = await (shop := Shop(journal)).paused()
    client.write("Wait, keep the money.")
    assert (await client.answer("cancel", "cancel"), shop.paid) == ("success", [])
    assert ("denied: Wait, keep the money." in shop.model.said(), client.answers) == (True, ["Done."])


async def test_a_message_sent_with_an_approval_is_answered_once_the_run_has_finished(journal):
    client = await (shop := Shop(journal)).paused()
    client.options["model"] = model = Scripted("Final Answer: Paid.", "1. refund(3)", "Final Answer: Too.")
    client.write("And order 3?")
    assert (await client.answer(YES), model.requests) == ("interrupt", [])
    for interrupts in [client.interrupts] * 2:  # as if the first response had been lost
        sent = dict(client.messages)
        assert (await client.answer(YES, to=interrupts), client.answers) == ("interrupt", ["Paid."])
        client.messages, got = sent, client.messages
    client.messages = got
    assert (await client.answer(YES), client.answers) == ("success", ["Paid.", "Too."])
    assert ([order for order, _ in shop.paid], len(model.requests)) == ([1, 2, 3], 3)
    assert all(each in repr(model.requests[1].messages) for each in ("paid 2", "And order 3?"))


async def test_a_reason_for_denying_is_not_asked_again_after_a_later_pause(journal):
    client = await (shop := Shop(journal)).paused()
    client.write("Only the first.")
    assert await client.answer("cancel", to=client.interrupts[1:]) == "interrupt"
    assert await client.answer(YES) == "success"
    assert (client.answers, len(shop.model.requests)) == (["Done."], 2)


async def test_no_run_starts_for_a_message_once_its_client_has_left(journal):
    client = await (shop := Shop(journal)).paused()
    client.write("And now?")
    with nothing_left_running():
        async with client.open(resume=client.entries(YES, YES)) as events:
            await asyncio.sleep(9)
        assert ([each async for each in events][-1].result, len(shop.model.requests)) == ("Done.", 2)


async def test_a_message_that_cancels_a_lost_run_is_answered():
    client = await Shop(None).paused()
    client.kernel = Shop(None, "Final Answer: Hello.").kernel
    client.write("Still there?")
    assert (await client.answer("cancel", "cancel"), client.answers) == ("success", ["Hello."])


@dataclass
class Account:
    name: str
    orders: list[int] = field(default_factory=list)


class Session:
    def __init__(self, user):
        self.user, self.connection, self._request = user, object(), uuid4()


async def test_the_owner_s_context_may_be_made_anew_and_its_lists_may_change(journal):
    client = await (shop := Shop(journal)).paused(context=Session(Account("ada")))
    client.options["context"] = Session(Account("ada", [1]))
    assert (await client.answer(YES, YES), len(shop.paid)) == ("success", 2)


class Slotted:
    __slots__ = ("calls", "name", "user")

    def __init__(self, **fields):
        for name, value in fields.items():
            setattr(self, name, value)


@pytest.mark.parametrize(
    "context",
    [
        lambda n: {"user": "ada", "request_id": f"r{n}"},
        lambda n: {"tenant": "acme", "user_id": 7, "trace": UUID(int=n)},
        lambda n: Slotted(user=Account("ada"), calls=n),
        lambda n: namedtuple("Asker", "user calls")("ada", n),
    ],
)
async def test_beside_a_context_s_user_its_other_fields_may_change(journal, context):
    client = await (shop := Shop(journal)).paused(context=context(1))
    client.options["context"] = context(2)
    assert (await client.answer(YES, YES), len(shop.paid)) == ("success", 2)


async def test_with_a_user_the_context_may_change_altogether(journal):
    client = await (shop := Shop(journal)).paused(user="ada", context={"request": 1})
    client.options["context"] = {"request": 2}
    assert (await client.answer(YES, YES), len(shop.paid)) == ("success", 2)


@pytest.mark.parametrize(
    ("own", "other"),
    [
        ({"tenant": "acme"}, {"tenant": "globex"}),
        ({"tenant": "acme"}, {}),
        ({"tenant": "acme", "user": "ada"}, {"tenant": "acme", "user": "bob"}),
        ({"tenant": "a", "user": "b-c"}, {"tenant": "a-b", "user": "c"}),
        ({"context": "ada"}, {"context": "bob"}),
        ({"context": Account("ada")}, {"context": Account("bob")}),
        ({"context": {"user": {"id": 0}}}, {"context": {"user": {"id": 1}}}),
        ({"context": ("acme", "ada")}, {"context": ("acme", "bob")}),
        ({"tenant": "a", "context": Session(UUID(int=1))}, {"tenant": "a", "context": Session(UUID(int=2))}),
        ({"context": Slotted(name="ada")}, {"context": Slotted(name="bob")}),
        ({"context": {"tenant": "a", "user_id": 1}}, {"context": {"tenant": "b", "user_id": 1}}),
        ({"context": {"org_id": "a", "user": "admin"}}, {"context": {"org_id": "b", "user": "admin"}}),
        ({"context": {"user": None, "guest": "ada"}}, {"context": {"user": None, "guest": "bob"}}),
        ({}, {"thread": "another"}),
    ],
)
async def test_another_s_run_looks_like_none_at_all(journal, own, other):
    client = await (shop := Shop(journal)).paused(**own)
    stranger, theirs = Client(shop.kernel, client.messages.values(), **other), client.interrupts
    call_alone = client.result.pending[0].id
    for _ in ("while it is paused", "once it has finished"):
        for interrupts in (
            theirs,
            [{"id": "made-up"}],
            [{"id": call_alone}],
        ):
            for payload in (YES, "cancel"):
                assert await stranger.answer(payload, to=interrupts) == "unknown_interrupt"
                assert stranger.types == ["RUN_STARTED", "RUN_ERROR"]
        assert (await client.answer(NO, NO, to=theirs), shop.paid) == ("success", [])


async def test_the_same_thread_run_and_question_name_no_earlier_run(journal):
    client = await (shop := Shop(journal)).paused()
    twin = Client(shop.kernel)
    assert (await twin.say(), twin.calls) == ("success", [])
    plain = await shop.kernel.run("Q?", run_id="plain", model=Scripted("1. refund(3)"))
    for id in (f"plain-{plain.pending[0].id}", f"{client.result.run_id}-{plain.pending[0].id}"):
        assert (await twin.answer(YES, to=[{"id": id}]), shop.paid) == ("unknown_interrupt", [])


async def test_another_kernel_resumes_from_the_journal_and_a_lost_run_can_be_cancelled():
    client = await Shop(journal := Notebook()).paused()
    interrupts, client.kernel = client.interrupts, Shop(None).kernel
    assert [await client.answer(YES, YES), await client.answer("cancel", "cancel")] == [
        "unknown_interrupt",
        "cancelled",
    ]
    client.kernel = (shop := Shop(journal, "Final Answer: Done.")).kernel
    journal.owned |= journal.lines.keys()
    assert await client.answer(YES, YES, to=interrupts) == "busy"
    journal.owned.clear()
    assert (await client.answer(YES, YES, to=interrupts), len(shop.paid)) == ("success", 2)


async def test_a_private_call_is_approved_by_its_name_and_its_caller_is_in_doubt(journal):
    charged = []

    @tool(effect="write", approval=True)
    async def charge(token: str):
        charged.append(token)
        return token

    async def buy(ctx: ToolContext):
        await ctx.run.call(charge, {"token": "a secret"})
        return "bought"

    client = Client(kernel_for("1. buy()", [buy], journal=journal))
    assert (await client.say(), client.was_sent("secret")) == ("interrupt", False)
    assert client.calls == [("buy", {}, None), ("charge", {}, None)]
    assert [each["metadata"]["fanjoin"]["reason"] for each in client.interrupts] == ["unknown", "approval"]
    assert not client.was_sent("editedArgs")
    assert await client.answer(YES, YES | {"editedArgs": {"token": "mine"}}) == "bad_input"
    assert (await client.answer(YES, YES), client.was_sent("secret")) == ("success", False)
    assert (client.calls, charged) == ([("buy", {}, "bought"), ("charge", {}, "done")], ["a secret"])


async def test_a_plan_under_review_is_shown():
    model = Scripted('{"steps": [{"id": "a", "goal": "Look for a."}]}')
    client = Client(Kernel(PlanAndExecute(review=True), model=model, tools=[look]))
    assert await client.say() == "interrupt"
    assert "Look for a." in client.interrupts[0]["message"]
