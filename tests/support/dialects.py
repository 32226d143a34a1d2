"""One reply in each provider's format, and a model that talks to a script instead of a socket."""

import json
from typing import NamedTuple

import httpx

from fanjoin.adapters import Anthropic, OpenAIChat, OpenAIResponses, ToolCall, Usage
from fanjoin.kernel.models.model import Message, Reasoning, Request, TokenCap
from support.provider import DONE, event

ADAPTERS = (OpenAIChat, OpenAIResponses, Anthropic)
NAMED = {"id": "r", "model": "m-2026"}


class Thought(NamedTuple):
    text: str
    signature: str = "signed"


class Remark(str):
    """Text that the Responses API marks as commentary."""


def named(type, **fields):
    return f"event: {type}\ndata: {json.dumps({'type': type, **fields}, ensure_ascii=False)}\n\n".encode()


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def chat_events(*blocks, ending="stop"):
    for index, block in enumerate(blocks):
        if isinstance(block, str):
            yield from (event({"content": half}) for half in halves(block))
        elif isinstance(block, Thought):
            yield from (event({"reasoning_content": half}) for half in halves(block.text))
        else:
            first, second = halves(block.arguments)
            function = {"name": block.name, "arguments": first}
            yield event({"tool_calls": [{"index": index, "id": block.id, "function": function}]})
            yield event({"tool_calls": [{"index": index, "function": {"arguments": second}}]})
    yield event(finish={"cap": "length"}.get(ending, ending), **NAMED)
    details = {"cached_tokens": 60, "cache_write_tokens": 30}
    yield event(
        choices=[], usage={"prompt_tokens": 100, "completion_tokens": 7, "prompt_tokens_details": details}
    )
    yield DONE


def message_events(*blocks, ending="end_turn", **details):
    usage = {"input_tokens": 10, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}
    yield named("message_start", message={**NAMED, "content": [], "usage": usage | {"output_tokens": 1}})
    for index, block in enumerate(blocks):
        if isinstance(block, str):
            start = {"type": "text", "text": ""}
            deltas = [{"type": "text_delta", "text": half} for half in halves(block)]
        elif isinstance(block, Thought):
            start = {"type": "thinking", "thinking": "", "signature": ""}
            deltas = [{"type": "thinking_delta", "thinking": half} for half in halves(block.text)]
            deltas.append({"type": "signature_delta", "signature": block.signature})
        elif isinstance(block, ToolCall):
            start = {"type": "tool_use", "id": block.id, "name": block.name, "input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in halves(block.arguments)]
        else:
            start, deltas = block, []
        yield named("content_block_start", index=index, content_block=start)
        yield from (named("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield named("content_block_stop", index=index)
    stop = {"stop_reason": {"cap": "max_tokens"}.get(ending, ending), "stop_details": details or None}
    yield named("message_delta", delta=stop, usage={"input_tokens": None, "output_tokens": 7})
    yield named("message_stop")


def response_events(*blocks, ending="completed"):
    yield named("response.created", response={**NAMED, "status": "in_progress", "output": []})
    output = []
    for index, block in enumerate(blocks):
        at = {"output_index": index, "item_id": f"item{index}"}
        if isinstance(block, str):
            kind, text, at = "output_text", block, at | {"content_index": 0, "logprobs": []}
            phase = "commentary" if isinstance(block, Remark) else "final_answer"
            start = {"type": "message", "role": "assistant", "content": [], "phase": phase}
            end = {
                "content": [{"type": "output_text", "text": text, "annotations": []}],
                "status": "completed",
            }
        elif isinstance(block, Thought):
            kind, text, at = "reasoning_summary_text", block.text, at | {"summary_index": 0}
            start = {"type": "reasoning", "summary": [], "encrypted_content": "not yet whole"}
            end = {"summary": [{"type": "summary_text", "text": text}], "encrypted_content": block.signature}
        else:
            kind, text = "function_call_arguments", block.arguments
            start = {"type": "function_call", "call_id": block.id, "name": block.name, "arguments": ""}
            end = {"arguments": text}
        start["id"] = at["item_id"]
        yield named("response.output_item.added", output_index=index, item=start)
        if isinstance(block, str):
            yield named("response.content_part.added", **at, part=end["content"][0] | {"text": ""})
        yield from (named(f"response.{kind}.delta", **at, delta=half) for half in halves(text))
        output.append(start | end)
        yield named("response.output_item.done", output_index=index, item=output[-1])
    details = {"cached_tokens": 60, "cache_write_tokens": 30}
    response = {
        "output": output,
        "usage": {"input_tokens": 100, "output_tokens": 7, "input_tokens_details": details},
    }
    if ending != "completed":
        response["incomplete_details"] = {"reason": {"cap": "max_output_tokens"}.get(ending, ending)}
    status = "completed" if ending == "completed" else "incomplete"
    yield named(f"response.{status}", response=response | {"id": "r", "status": status})


def written(adapter, *blocks, **ending):
    """The events of a reply made of text, `Thought`s and `ToolCall`s."""
    write = {OpenAIChat: chat_events, OpenAIResponses: response_events, Anthropic: message_events}[adapter]
    return list(write(*blocks, **ending))


class Wire:
    """Each step is a response, a list of chunks, or an async generator function. The last one repeats."""

    def __init__(self, *script):
        self._script, self.requests = script, []

    @property
    def bodies(self):
        return [json.loads(request.content) for request in self.requests]

    def model(self, adapter, name="m", **settings):
        address = {} if "provider" in settings else {"base_url": "http://127.0.0.1/v1"}
        client = httpx.AsyncClient(transport=httpx.MockTransport(self._respond), follow_redirects=True)
        return adapter(name, client=client, **{"api_key": "key", "retries": 0, **address, **settings})

    def _respond(self, request):
        step = self._script[min(len(self.requests), len(self._script) - 1)]
        self.requests.append(request)
        if isinstance(step, httpx.Response):
            return httpx.Response(step.status_code, headers=step.headers, content=step.content)
        return httpx.Response(200, content=step() if callable(step) else _one_by_one(step))


async def _one_by_one(chunks):
    for chunk in chunks:
        yield chunk


def error(status, message, **fields):
    return httpx.Response(status, json={"error": {"message": message, **fields}})


async def parts_of(model, *messages, **request):
    asked = Request(messages=messages or (Message("user", "?"),), **request)
    return [part async for part in model.stream(asked)]


def gist(parts):
    calls = {}
    for piece in (part for part in parts if isinstance(part, ToolCall)):
        name, arguments = calls.get(piece.id, ("", ""))
        calls[piece.id] = (name or piece.name, arguments + piece.arguments)
    usages = [(p.input_tokens, p.output_tokens, p.cached_tokens) for p in parts if isinstance(p, Usage)]
    return {
        "text": "".join(part for part in parts if isinstance(part, str)),
        "reasoning": "".join(part.text for part in parts if isinstance(part, Reasoning)),
        "calls": list(calls.values()),
        "usage": usages[-1] if usages else None,
        "capped": TokenCap() in parts,
    }
