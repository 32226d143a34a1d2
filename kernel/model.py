"""The seam between the kernel and a model."""

import json
from collections.abc import AsyncGenerator, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Protocol, get_args, runtime_checkable

from fanjoin.dispatch.checks import require_choice, require_instance
from fanjoin.dispatch.limits import Limits
from fanjoin.kernel.records import Usage

Role = Literal["system", "user", "assistant", "tool"]
_ROLES = get_args(Role)

BYTES_PER_TOKEN = 4
_TOKENS_PER_MESSAGE = 4


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A native tool call. A model may stream it in pieces that share an `id`; planners get it whole."""

    name: str
    arguments: str
    """JSON text, exactly as the model wrote it."""
    _: KW_ONLY
    id: str = ""


@dataclass(frozen=True, slots=True)
class Reasoning:
    """Thinking that the provider sends apart from the reply. It is counted, and never read as a plan."""

    text: str


@dataclass(frozen=True, slots=True)
class TokenCap:
    """The provider ended the reply because it reached a cap on its length."""


Part = str | ToolCall | Reasoning | Usage | TokenCap


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    text: str
    _: KW_ONLY
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    """The call that a "tool" message answers."""

    def __post_init__(self) -> None:
        require_choice("role", self.role, _ROLES)
        require_instance("text", self.text, str)


class ToolSpec(Protocol):
    """What a model is told of a tool."""

    @property
    def name(self) -> str: ...
    @property
    def description(self) -> str: ...
    @property
    def schema(self) -> Mapping[str, Any]: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    messages: tuple[Message, ...]
    purpose: str = "ask"
    tools: tuple[ToolSpec, ...] = ()
    """Offered for native tool calls."""
    parallel_tool_calls: bool = True
    max_tokens: int | None = None
    """Set when a token budget caps the reply."""


@runtime_checkable
class Model(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def limits(self) -> Limits | None: ...
    @property
    def max_tokens(self) -> int | None:
        """The cap that this model puts on every reply, if it has one."""

    def stream(self, request: Request) -> AsyncGenerator[Part, None]:
        """Give one reply as it comes. Closing the generator abandons it; raising is a failure."""

    async def aclose(self) -> None:
        """Close the connections that the model owns. It can be used again afterwards."""


def read_messages(messages: Iterable[Message]) -> tuple[Message, ...]:
    read = tuple(messages)
    for message in read:
        require_instance("each message", message, Message)
    return read


def require_model(name: str, value: object) -> None:
    if not isinstance(value, Model):
        raise TypeError(f"{name} must be a model such as OpenAIChat(...), not {type(value).__name__}")


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def estimate_input_tokens(request: Request) -> int:
    texts = [message.text for message in request.messages]
    texts += [call.name + call.arguments for message in request.messages for call in message.tool_calls]
    texts += [tool.name + tool.description + json.dumps(tool.schema) for tool in request.tools]
    return sum(map(byte_length, texts)) // BYTES_PER_TOKEN + _TOKENS_PER_MESSAGE * len(request.messages)
