"""`OpenAIChat`: the request, as each server wants it."""

import json
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from fanjoin.adapters.http.conversation import NOTHING, cache_points, wire_name
from fanjoin.adapters.http.model import HttpModel
from fanjoin.adapters.http.schemas import openai_format
from fanjoin.adapters.openai_chat.reader import ChatReader
from fanjoin.kernel.models.model import Message, Request

ALWAYS_REASONS = re.compile(r"(?:ft:)?(?:o\d|gpt-[5-9])")
"""OpenAI's models that refuse a temperature and log-probabilities."""

_UNSUPPORTED = {"groq": {"logprobs"}, "mistral": {"logprobs", "stream_options"}}
_JSON_WITHOUT_SCHEMA = ("deepseek", "qwen")
_MISTRAL_IDS = re.compile(r"[A-Za-z0-9]{9}")
_OPENAI_IDS = re.compile(r".{1,40}")

# What Gemini takes in place of a signature, for calls that another model made.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class OpenAIChat(HttpModel):
    """A model behind `POST {base_url}/chat/completions`, at OpenAI or any compatible server."""

    _default_provider = "openai"
    _route = "/chat/completions"
    _reader = ChatReader
    _cap_fields = ("max_tokens", "max_completion_tokens")
    _optional_fields: ClassVar = {
        "temperature": "temperature",
        "logprobs": "logprobs",
        "stream_options": "stream_options|include_usage",
        "parallel_tool_calls": "parallel.tool.calls",
    }

    def _configure_for_server(self) -> None:
        endpoint, name = self._endpoint, self.name.lower()
        self._unsupported |= _UNSUPPORTED.get(endpoint.provider, set())
        if reasons := ALWAYS_REASONS.match(name):
            self._unsupported |= {"temperature", "logprobs"}
        # OpenAI's newer models refuse the old field, and other servers refuse or ignore the new one.
        if reasons or endpoint.at_openai:
            self._cap_field = self._cap_field or "max_completion_tokens"
        # Mistral's rules are in its models' templates, so they hold on other servers too.
        self._is_mistral = endpoint.provider == "mistral" or bool(re.search(r"[sx]tral", name))
        self._call_ids = _MISTRAL_IDS if self._is_mistral else _OPENAI_IDS if endpoint.at_openai else None
        self._signs_history = "claude" in name
        self._marks_cache = (
            endpoint.provider == "openrouter" and "claude" in name and "cache_control" not in self._options
        )
        self._effort_with_tools: str | None = None

    def _fields(self, request: Request) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "messages": self._messages(request),
            "stream_options": {"include_usage": True},
            "temperature": request.temperature,
            "logprobs": request.logprobs or None,
        }
        if request.tools:
            functions = [
                {"name": wire_name(tool.name), "description": tool.description, "parameters": tool.schema}
                for tool in request.tools
            ]
            fields["tools"] = [{"type": "function", "function": function} for function in functions]
            fields["parallel_tool_calls"] = None if request.parallel_tool_calls else False
            fields["reasoning_effort"] = self._effort_with_tools
        if request.output_schema:
            fields["response_format"] = (
                {"type": "json_object"}
                if self._endpoint.provider in _JSON_WITHOUT_SCHEMA
                else {"type": "json_schema", "json_schema": openai_format(request.output_schema)}
            )
        return fields

    def _adapt(self, request: Request, body: Mapping[str, Any], reason: str) -> bool:
        if "max_completion_tokens" in reason and re.search(
            r"(?i)unsupported|unknown|unrecog|extra input", reason
        ):
            for sent, other in (self._cap_fields, self._cap_fields[::-1]):
                if sent in body and other not in self._unsupported:
                    self._unsupported.add(sent)
                    self._cap_field = other
                    return True
        if (
            request.tools
            and "reasoning_effort" in reason
            and "reasoning_effort" not in {*body, *self._options}
        ):
            self._effort_with_tools = "none"  # some GPT models take tools here only without reasoning
            return True
        return super()._adapt(request, body, reason)

    def _messages(self, request: Request) -> list[dict[str, Any]]:
        marked = cache_points(request) if self._marks_cache else ()
        sent: list[dict[str, Any]] = []
        for index, message in enumerate(request.messages):
            if self._is_mistral and message.role == "user" and sent and sent[-1]["role"] == "tool":
                sent.append({"role": "assistant", "content": NOTHING})
            wire: dict[str, Any] = {"role": message.role, "content": message.text or None}
            if index in marked and message.text.strip():
                wire["content"] = [
                    {"type": "text", "text": message.text, "cache_control": {"type": "ephemeral"}}
                ]
            if message.tool_call_id is not None:
                wire["tool_call_id"] = message.tool_call_id
            if message.role == "assistant" and request.tools and self._endpoint.provider == "deepseek":
                wire["reasoning_content"] = ""  # it must be there, even if another model wrote the turn
            sent.append(wire | self._calls(message) if message.tool_calls else wire)
        return sent

    def _calls(self, message: Message) -> dict[str, Any]:
        kept = [json.loads(each.data) for each in message.opaque]
        extras = {each["call"]: each["extra_content"] for each in kept if "call" in each}
        if not extras and self._endpoint.provider == "gemini":
            extras[message.tool_calls[0].id] = _UNSIGNED
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": wire_name(call.name), "arguments": call.arguments},
                **({"extra_content": extras[call.id]} if call.id in extras else {}),
            }
            for call in message.tool_calls
        ]
        thinking: dict[str, Any] = next((each for each in reversed(kept) if "call" not in each), {})
        return {**thinking, "tool_calls": calls}
