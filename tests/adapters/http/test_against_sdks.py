"""The makers' SDKs read the same bytes to the same result, and our requests fit their types.

The SDKs are imported where they are used, or every process that collects tests would spend seconds on them.
"""

import json
from functools import cache

import httpx
import httpx2
import jsonschema
import pytest
from pydantic import BaseModel, ConfigDict, TypeAdapter

from fanjoin import Compiler, Message, ModelError, ReAct, SelfConsistency
from fanjoin.adapters import Anthropic, OpenAIChat, OpenAIResponses, ToolCall
from support import data
from support.attached import WITH_EVERY_KIND
from support.dialects import ADAPTERS, Remark, Thought, Wire, gist, named, parts_of, written
from support.provider import event
from support.runs import solve

every_adapter = pytest.mark.parametrize("adapter", ADAPTERS)

CALLS = [ToolCall("search", '{"query": "é"}', id="c1"), ToolCall("nothing", "{}", id="c2")]


def client(make, response, requests=None):
    def respond(request):
        if requests is not None:
            requests.append(request)
        return httpx2.Response(response.status_code, headers=dict(response.headers), content=response.content)

    http = httpx2.Client(transport=httpx2.MockTransport(respond))
    return make(api_key="key", base_url="http://127.0.0.1/base", max_retries=0, http_client=http)


def chat_by_sdk(response, requests=None):
    import openai
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state, usage = ChatCompletionStreamState(), None
    with client(openai.OpenAI, response, requests) as sdk:
        for chunk in sdk.chat.completions.create(model="m", messages=[], stream=True):
            state.handle_chunk(chunk)
            usage = chunk.usage or usage  # the snapshot forgets it if another chunk follows
    choice = state.current_completion_snapshot.choices[0]
    cached = usage and usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
    return {
        "text": choice.message.content or "",
        "calls": [
            (each.function.name, json.loads(each.function.arguments))
            for each in choice.message.tool_calls or ()
        ],
        "usage": usage and (usage.prompt_tokens, usage.completion_tokens, cached or 0),
        "capped": choice.finish_reason == "length",
    }


def response_by_sdk(response, requests=None):
    import openai

    with (
        client(openai.OpenAI, response, requests) as sdk,
        sdk.responses.stream(model="m", input="?") as stream,
    ):
        *events, last = stream
    reply, usage = last.response, last.response.usage
    assert reply.output_text == "".join(
        each.delta for each in events if each.type == "response.output_text.delta"
    )
    return {
        "text": reply.output_text,
        "reasoning": "".join(
            each.text for item in reply.output if item.type == "reasoning" for each in item.summary
        ),
        "calls": [
            (item.name, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"
        ],
        "usage": (usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens),
        "capped": reply.status == "incomplete",
    }


def message_by_sdk(response, requests=None):
    import anthropic

    with (
        client(anthropic.Anthropic, response, requests) as sdk,
        sdk.beta.messages.stream(model="m", max_tokens=1, messages=[]) as stream,
    ):
        message = stream.get_final_message()
    usage, cached = message.usage, message.usage.cache_read_input_tokens or 0
    return {
        "text": "".join(block.text for block in message.content if block.type == "text"),
        "reasoning": "".join(block.thinking for block in message.content if block.type == "thinking"),
        "calls": [(block.name, block.input) for block in message.content if block.type == "tool_use"],
        "usage": (
            usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0),
            usage.output_tokens,
            cached,
        ),
        "capped": message.stop_reason == "max_tokens",
    }


BY_SDK = {OpenAIChat: chat_by_sdk, OpenAIResponses: response_by_sdk, Anthropic: message_by_sdk}


def streamed(*events):
    return httpx.Response(200, headers={"content-type": "text/event-stream"}, content=b"".join(events))


async def assert_read_alike(adapter, response):
    theirs, ours = BY_SDK[adapter](response), gist(await parts_of(Wire(response).model(adapter)))
    ours["calls"] = [(name, json.loads(arguments)) for name, arguments in ours["calls"]]
    assert {name: ours[name] for name in theirs} == theirs


@pytest.mark.slow
@every_adapter
@pytest.mark.parametrize(
    ("blocks", "ending"),
    [(["Så\u2028🙂"], {}), (["It is"], {"ending": "cap"}), ([*CALLS, Thought("Hm."), "One."], {})],
)
async def test_written_replies(adapter, blocks, ending):
    await assert_read_alike(adapter, streamed(*written(adapter, *blocks, **ending)))


@pytest.mark.parametrize(("adapter", "maker"), [(OpenAIChat, "openai"), (Anthropic, "anthropic")])
async def test_recorded_replies(adapter, maker):
    rows = [row for row in data.public("provider_wire/streams.jsonl.gz") if row["provider"] == maker]
    whole = [row for row in rows if "refusal" not in row["tags"] and '"pause_turn"' not in row["body"]]
    for row in whole:
        await assert_read_alike(adapter, streamed(row["body"].encode()))
    assert len(whole) >= 30


@pytest.mark.parametrize(("adapter", "maker"), [(OpenAIChat, "openai"), (Anthropic, "anthropic")])
async def test_errors_have_the_same_words(adapter, maker):
    import anthropic
    import openai

    said = {"type": "overloaded_error", "message": "Too busy"}
    responses = [
        httpx.Response(row["status"], headers=row["headers"], text=row["body"])
        for row in data.public("provider_wire/errors.jsonl")
        if row["provider"] == maker
    ]
    for response in [
        *responses,
        streamed(named("error", error=said) if adapter is Anthropic else event(error=said)),
    ]:
        with pytest.raises((openai.APIError, anthropic.APIError)) as theirs:
            BY_SDK[adapter](response)
        with pytest.raises(ModelError) as ours:
            await parts_of(Wire(response).model(adapter))
        assert ours.value.reason.endswith(theirs.value.body.get("error", theirs.value.body)["message"])


@every_adapter
async def test_a_base_url_and_a_key_mean_the_same(adapter):
    response, requests = streamed(*written(adapter, "ok")), []
    BY_SDK[adapter](response, requests)
    await parts_of((wire := Wire(response)).model(adapter, base_url="http://127.0.0.1/base"))
    theirs, ours = (
        [request.url.path, *map(request.headers.get, ("authorization", "anthropic-version"))]
        for request in (*requests, *wire.requests)
    )
    assert ours == theirs


@cache
def request_validator(adapter):
    """By way of JSON schema, since pydantic would check an `Iterable` only as someone iterates it."""
    from anthropic.types.message_create_params import MessageCreateParamsStreaming
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

    kind = {
        OpenAIChat: CompletionCreateParamsStreaming,
        OpenAIResponses: ResponseCreateParamsStreaming,
        Anthropic: MessageCreateParamsStreaming,
    }[adapter]
    return jsonschema.Draft202012Validator(
        TypeAdapter(list[kind], config=ConfigDict(extra="forbid")).json_schema()
    )


class Verdict(BaseModel):
    sure: bool


@pytest.mark.slow
@every_adapter
async def test_every_kind_of_request_fits_the_sdk_s_type(adapter, shop):
    history = [Message("assistant", "Hello."), Message("user", ""), Message("system", "Be brief.")]
    bodies, thinking = [], [] if adapter is OpenAIChat else [Thought("Hm.")]  # OpenAI's own chat shows none
    for planner, reply in (
        (Compiler(), [Remark("Look.\n"), '1. search("a")']),
        (ReAct(), [*thinking, Remark("Look."), *CALLS]),
        (SelfConsistency(samples=2), ["Final Answer: 4"]),
        (lambda run, q: run.solve(lambda run, q: run.ask(q, output=Verdict), q, logprobs=True), [""]),
    ):
        wire = Wire(written(adapter, *reply), written(adapter, 'Final Answer: {"sure": true}'))
        result = await solve(planner, wire.model(adapter, max_tokens=99), shop.tools, history=history)
        assert (result.status, len(wire.bodies) >= 2) == ("finished", True)
        bodies += wire.bodies
    wire = Wire(written(adapter, Remark("Look."), "ok"))
    await parts_of(wire.model(adapter, "gpt-6-luna"), *WITH_EVERY_KIND)
    bodies += wire.bodies
    validator = request_validator(adapter)
    validator.validate(bodies)
    conversation = "input" if adapter is OpenAIResponses else "messages"
    assert not validator.is_valid(
        [bodies[0] | {conversation: [{"role": "user", "content": "?", "unknown": 1}]}]
    )
