"""Records as the attributes of spans and metrics. No I/O.

The names are written out, because the constants in OpenTelemetry's own package lag behind its conventions.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from fanjoin.kernel.models.model import Message, Request, ToolCall
from fanjoin.kernel.records import EXPRESSION, GuessedRead, ModelCall, Task, Usage, is_expression
from fanjoin.kernel.values.previews import preview

Attributes = dict[str, str | int | float | bool | tuple[str, ...]]
Record = Task | ModelCall

_MAX_CHARS = 32_000  # of one text; a collector refuses a whole batch of spans that is too large
_ERROR_STATES = ("failed", "unknown", "cut", "rejected", "exhausted")


def span_name(record: Record) -> str:
    if is_expression(record):
        return EXPRESSION
    if isinstance(record, GuessedRead):
        return f"guess {record.tool}"
    return f"execute_tool {record.tool}" if isinstance(record, Task) else f"chat {record.model}"


def labels(record: Record) -> Attributes:
    """What metrics are split by. Nothing here is a model's text, so the values are few."""
    if is_expression(record):
        return {}
    if isinstance(record, Task):
        is_a_tool_s_name = record.effect is not None
        return _given(
            {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": record.tool if is_a_tool_s_name else None,
                "fanjoin.guess": isinstance(record, GuessedRead) or None,
            }
        )
    return _given(
        {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": record.model,
            "gen_ai.provider.name": record.provider or None,
        }
    )


def group_facts(priority: int, tenant: str | None) -> Attributes:
    return _given({"fanjoin.priority": priority or None, "fanjoin.tenant": tenant and text_of(tenant)})


def error_type(state: str) -> Attributes:
    return {"error.type": state} if state in _ERROR_STATES else {}


def is_delegated(record: Record) -> bool:
    """Whether other calls did the work: a line's items, or an identical read that was shared."""
    return record.started is not None and not record.attempts


def queue_wait(record: Record) -> float:
    until = record.ended if record.started is None else record.started
    return 0.0 if until is None or record.ready is None else until - record.ready + record.queued


def facts(record: Record, request: Request | None) -> Attributes:
    """All that is known of a call, except its content."""
    found: dict[str, Any] = {
        **labels(record),
        **error_type(record.state),
        "fanjoin.path": record.path,
        "fanjoin.state": record.state,
        "fanjoin.attempts": record.attempts,
        "fanjoin.queue_wait": queue_wait(record),
    }
    if isinstance(record, Task):
        found |= {"fanjoin.effect": record.effect, "fanjoin.cause": record.cause}
        if isinstance(record, GuessedRead):
            found["fanjoin.chance"] = record.chance
        if not is_expression(record):
            found |= {"gen_ai.tool.type": "function", "gen_ai.tool.call.id": record.path}
        return _given(found)
    if record.first_token is not None and record.started is not None:
        found["gen_ai.response.time_to_first_chunk"] = record.first_token - record.started
    host, port = record.address, ""
    if ":" in host:
        host, _, port = host.rpartition(":")
    found |= {
        "server.address": host or None,
        "server.port": int(port) if port.isdecimal() else None,
        "gen_ai.response.id": text_of(record.response_id) or None,
        "gen_ai.response.model": text_of(record.response_model) or None,
        "gen_ai.response.finish_reasons": (text_of(record.finish_reason),) if record.finish_reason else None,
        "gen_ai.request.stream": True,
        "gen_ai.request.max_tokens": record.max_tokens,
        "gen_ai.request.temperature": request and request.temperature,
        "fanjoin.purpose": record.purpose,
    }
    return _given(found) | tokens(record.usage)


def tokens(usage: Usage) -> Attributes:
    return _given(
        {
            "gen_ai.usage.input_tokens": usage.input_tokens,
            "gen_ai.usage.output_tokens": usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens or None,
            "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens or None,
            "fanjoin.usage.estimated": usage.estimated or None,
            "fanjoin.usage.cost": usage.cost,
        }
    )


def content(record: Record, request: Request | None) -> Attributes:
    if isinstance(record, ModelCall):
        return conversation(request.messages if request else (), record.reply, record.state)
    result = text_of(record.value) if record.state == "done" else None
    if is_expression(record):
        source = text_of(record.args.get("source", record.args))
        return _given({"fanjoin.source": source, "fanjoin.value": result})
    return _given({"gen_ai.tool.call.arguments": text_of(record.args), "gen_ai.tool.call.result": result})


def conversation(messages: Iterable[Message], reply: Any, state: str) -> Attributes:
    reason = {"done": "stop", "finished": "stop", "cut": "length", "failed": "error"}.get(state, state)
    answer = {"role": "assistant", "parts": _texts("" if reply is None else reply), "finish_reason": reason}
    return {
        "gen_ai.input.messages": json.dumps([_message(each) for each in messages]),
        "gen_ai.output.messages": json.dumps([answer]),
    }


def text_of(value: Any) -> str:
    """Exporters send UTF-8, which has no form for half of a surrogate pair."""
    return preview(value, _MAX_CHARS).encode(errors="replace").decode()


def _message(message: Message) -> dict[str, Any]:
    parts = [*_texts(message.text), *map(_tool_call, message.tool_calls)]
    if message.tool_call_id is not None:
        parts = [
            {"type": "tool_call_response", "id": message.tool_call_id, "response": text_of(message.text)}
        ]
    parts += (part for each in message.attachments for part in _texts(str(each)))  # labels, never data
    return {"role": message.role, "parts": parts}


def _texts(value: Any) -> list[dict[str, Any]]:
    return [{"type": "text", "content": text}] if (text := text_of(value)) else []


def _tool_call(call: ToolCall) -> dict[str, Any]:
    arguments = text_of(call.arguments)
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments)
    return {"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments}


def _given(attributes: dict[str, Any]) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}
