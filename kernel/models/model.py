"""The seam between the kernel and a model."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal, Protocol, TypedDict, get_args

from fanjoin.dispatch.checks import require_choice, require_count, require_instance
from fanjoin.dispatch.hedging import hedge_share
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.models.attachment_tokens import attachment_tokens
from fanjoin.kernel.models.price import Price
from fanjoin.kernel.models.tokens import Accounting
from fanjoin.kernel.records import TaskState, Usage
from fanjoin.kernel.values.attachment import Attachment, read_attachments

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
class Commentary(Reasoning):
    """A remark that the model marks as no part of its reply. It is kept in the call's record."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ResponseInfo:
    """What the provider says about its reply. A field that is empty leaves the earlier value as it is."""

    id: str = ""
    model: str = ""
    finish_reason: str = ""


@dataclass(frozen=True, slots=True)
class TokenCap:
    """A sign that the provider ended the reply because it reached a cap on its length."""


@dataclass(frozen=True, slots=True)
class Accepted:
    """A sign that the provider has taken the request, with the limits that it says it has."""

    advertised: Mapping[str, int]


@dataclass(frozen=True, slots=True)
class LogProbs:
    """The log probabilities of some of the reply's tokens."""

    values: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Opaque:
    """What a provider wants sent back unchanged with its reply, such as the signature of its thinking."""

    origin: str
    """Who can read it. Every other adapter leaves it out."""
    data: str


Part = str | ToolCall | Reasoning | Opaque | Usage | TokenCap | Accepted | LogProbs | ResponseInfo


@dataclass(frozen=True, slots=True, kw_only=True)
class PastCall:
    """A `Task` of an earlier turn, as text that a model may see. Long values are shortened."""

    tool: str
    args: str
    """Empty if the call is private, and so is its value."""
    original_args: str = ""
    """What was asked for, if an approver has changed it."""
    effect: str = ""
    state: TaskState
    outcome: str
    """Its value if it is "done", or else why it is not."""
    attachments: tuple[Attachment, ...] = field(default=(), repr=False)
    """Those whose labels are in `outcome`."""

    def __post_init__(self) -> None:
        require_choice("state", self.state, get_args(TaskState))
        if self.attachments != ():
            object.__setattr__(self, "attachments", read_attachments(self.attachments))


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a conversation."""

    role: Role
    text: str
    _: KW_ONLY
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    """The call that a "tool" message answers."""
    is_error: bool = False
    """Whether that call failed."""
    attachments: tuple[Attachment, ...] = ()
    opaque: tuple[Opaque, ...] = ()
    calls: tuple[PastCall, ...] = field(default=(), compare=False, repr=False)
    """Those that a run made for this question. Messages that differ only in them are equal."""

    def __post_init__(self) -> None:
        require_choice("role", self.role, _ROLES)
        require_instance("text", self.text, str)
        if self.attachments != ():
            object.__setattr__(self, "attachments", read_attachments(self.attachments or ()))
            if self.attachments and self.role not in ("user", "tool"):
                raise ValueError(f"only the roles 'user' and 'tool' have attachments, not {self.role!r}")
        for name, kind in (("tool_calls", ToolCall), ("opaque", Opaque), ("calls", PastCall)):
            if (given := getattr(self, name)) != ():  # JSON gives them back as lists of dicts
                object.__setattr__(self, name, tuple(_record(kind, each) for each in given or ()))


def _record(kind: type[Any], given: Any) -> Any:
    if not isinstance(given, Mapping):
        require_instance("each part of a message", given, kind)
        return given
    record = kind(**given)
    for each in fields(record):
        if each.type is str:
            require_instance(f"a {kind.__name__}'s {each.name}", getattr(record, each.name), str)
    return record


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
    """What a model is asked for."""

    messages: tuple[Message, ...]
    purpose: str = "ask"
    tools: tuple[ToolSpec, ...] = ()
    """Offered for native tool calls."""
    parallel_tool_calls: bool = True
    pieces_of: tuple[str, ...] = ()
    """The tools whose arguments the planner reads as they are written, so that none should be held back."""
    max_tokens: int | None = None
    """A cap on the reply in place of the model's own. A token or cost budget sets it."""
    temperature: float | None = None
    """Set when replies should differ. A model that takes no temperature leaves it out."""
    logprobs: bool = False
    output_schema: Mapping[str, Any] | None = None
    """Set when the whole reply must be JSON that fits it. The prompt says so too."""


class ModelOptions(TypedDict, total=False):
    """What every model takes."""

    limits: Limits | None
    retries: int
    """Further tries after a fault that may pass. Being throttled has its own allowance, unless this is 0."""
    hedge: bool | float
    """Race a second request against a late first token, for at most this share of calls (`True`: 0.1)."""
    fallbacks: "Iterable[Model]"
    """Models that take over, in this order, when this one is down."""
    accounting: Accounting
    """How the provider counts tokens against its quota."""
    price: Price | None
    """It overrides a cost that the provider reports, which may be in another currency."""


class Model(ABC):
    """A source of replies, with the settings for calling it. A subclass implements `stream`."""

    provider = "unknown"
    """As OpenTelemetry's conventions name it."""
    address = ""
    """Its server's host and port, if it has one."""
    caps_replies = True
    """Whether it can be trusted to stop at a request's `max_tokens`."""
    default_max_tokens: int | None = None
    """Its `max_tokens`, if the user chose none and its API requires one. Budgets keep no room for that."""

    def __init__(
        self,
        name: str,
        *,
        max_tokens: int | None = None,
        limits: Limits | None = None,
        retries: int = 2,
        hedge: bool | float = False,
        fallbacks: "Iterable[Model]" = (),
        accounting: Accounting = "strict",
        price: Price | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"a model needs a name, and {name!r} is none")
        if max_tokens is not None:
            require_count("max_tokens", max_tokens, least=1)
        self.name, self.max_tokens, self.retries = name, max_tokens, retries
        self.limits = Limits() if limits is None else limits  # even without caps, a pause is for everyone
        require_instance("limits", self.limits, Limits)
        require_count("retries", retries)
        require_instance("fallbacks", fallbacks, Iterable)
        self.fallbacks = tuple(fallbacks)
        for each in self.fallbacks:
            require_model("each fallback", each)
        if price is not None:
            require_instance("price", price, Price)
        self.price = price
        self.waits_if_throttled = retries > 0
        self.hedge = hedge_share(hedge)
        require_choice("accounting", accounting, get_args(Accounting))
        self.accounting = accounting

    def with_fallbacks(self) -> "list[Model]":
        return [self, *(each for fallback in self.fallbacks for each in fallback.with_fallbacks())]

    @abstractmethod
    def stream(self, request: Request) -> AsyncGenerator[Part, None]:
        """Make one request, and give its reply as it comes. Closing the generator abandons it.

        Raises:
            Throttled: The provider says to wait.
            ModelError: Its `fault` says what may help. Any other exception counts as one that may pass.
        """

    async def aclose(self) -> None:  # noqa: B027
        """Close the connections that the model owns, if any. It can be used again afterwards."""


class WrapperModel(Model):
    """A model that passes its requests on to another, whose settings it takes. Override `stream`."""

    def __init__(self, wrapped: Model) -> None:
        require_model("wrapped", wrapped)
        super().__init__(
            wrapped.name,
            max_tokens=wrapped.max_tokens,
            limits=wrapped.limits,
            retries=wrapped.retries,
            hedge=wrapped.hedge,
            fallbacks=wrapped.fallbacks,
            accounting=wrapped.accounting,
            price=wrapped.price,
        )
        self.wrapped = wrapped
        self.provider, self.caps_replies = wrapped.provider, wrapped.caps_replies
        self.address, self.default_max_tokens = wrapped.address, wrapped.default_max_tokens
        self.waits_if_throttled = wrapped.waits_if_throttled

    def stream(self, request: Request) -> AsyncGenerator[Part, None]:
        return self.wrapped.stream(request)

    async def aclose(self) -> None:
        await self.wrapped.aclose()


def require_model(name: str, value: object) -> None:
    if not isinstance(value, Model):
        raise TypeError(f"{name} must be a model such as OpenAIChat(...), not {type(value).__name__}")
    if not hasattr(value, "limits"):
        raise TypeError(f"{type(value).__name__} must call Model.__init__, with a name for the model")


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def estimate_input_tokens(request: Request) -> int:
    texts = [message.text for message in request.messages]
    texts += [call.name + call.arguments for message in request.messages for call in message.tool_calls]
    texts += [opaque.data for message in request.messages for opaque in message.opaque]
    texts += [tool.name + tool.description + json.dumps(tool.schema) for tool in request.tools]
    attached = [
        attachment_tokens(each, BYTES_PER_TOKEN)
        for message in request.messages
        for each in message.attachments
    ]
    framing = _TOKENS_PER_MESSAGE * len(request.messages)
    return sum(map(byte_length, texts)) // BYTES_PER_TOKEN + sum(attached) + framing
