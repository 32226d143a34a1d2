"""Tools: a function, what it takes, and how it may be run."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from typing import Any, Generic, Literal, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, get_args, overload

import docstring_parser

from fanjoin.dispatch.checks import require_choice, require_count, require_instance, require_seconds
from fanjoin.dispatch.hedging import Hedging
from fanjoin.dispatch.limits.limits import Limits
from fanjoin.kernel.errors import Rejected
from fanjoin.kernel.tools.langchain import LangChainTool, is_langchain_tool, original_of, read_langchain_tool
from fanjoin.kernel.tools.names import RESERVED_NAMES, folded, is_tool_name, tool_named
from fanjoin.kernel.tools.nearest import NearestNames
from fanjoin.kernel.tools.parameters import is_context, parameters_of, result_hint
from fanjoin.kernel.tools.schemas import with_nulls
from fanjoin.kernel.tools.signature import (
    HintedSignature,
    SchemaSignature,
    Signature,
    checked_validator,
    result_schema,
)

P = ParamSpec("P")
R = TypeVar("R")

Effect = Literal["read", "once", "write"]
Guard = Callable[[dict[str, Any], Any], bool | str | Awaitable[bool | str]]

Approval = bool | Callable[..., bool | Awaitable[bool]]

WRITE_TIMEOUT = 60.0


class Tool(Generic[P, R]):
    """A function with the rules for calling it, made by `tool`. Calling it directly applies none of them."""

    # Each task reads these some thirty times, which is slow from the `__dict__` that cached properties use.
    __slots__ = (
        "__dict__",
        "__weakref__",
        "_bound",
        "_hints",
        "_positional",
        "_renamed",
        "approval",
        "context_parameters",
        "delegates_to",
        "description",
        "effect",
        "fn",
        "guard",
        "hedge",
        "hedging",
        "is_async",
        "limits",
        "may_write",
        "name",
        "needs_approval",
        "only_delegates",
        "parameters",
        "prefetch",
        "retries",
        "signature",
        "timeout",
    )

    def __init__(
        self,
        fn: Callable[P, R] | LangChainTool,
        *,
        name: str | None = None,
        description: str | None = None,
        schema: Mapping[str, Any] | None = None,
        returns: Mapping[str, Any] | None = None,
        effect: Effect = "once",
        timeout: float | None = None,
        limits: Limits | None = None,
        guard: Guard | None = None,
        approval: Approval = False,
        retries: int = 0,
        hedge: bool | float = False,
        prefetch: bool = False,
        delegates_to: "Iterable[ToolLike] | None" = None,
    ) -> None:
        if is_langchain_tool(fn):
            fn, own_name, own_description, own_schema = read_langchain_tool(fn)
            name, schema = own_name if name is None else name, own_schema if schema is None else schema
            description = own_description if description is None else description
        if not callable(fn) or isinstance(fn, type):
            raise TypeError(f"a tool must be a function, not {fn!r}")
        source = fn.func if isinstance(fn, partial) else fn
        self.fn: Callable[P, R] = fn
        self.name = name if name is not None else str(getattr(source, "__name__", type(source).__name__))
        self.effect = effect
        self.timeout = WRITE_TIMEOUT if timeout is None and effect == "write" else timeout
        self.limits = limits
        self.guard, self.approval = guard, approval
        self.retries, self.hedge, self.prefetch = retries, hedge, prefetch
        self._bound = fn.keywords if isinstance(fn, partial) else {}
        self.is_async = any(map(inspect.iscoroutinefunction, (source, type(source).__call__)))

        docstring = docstring_parser.parse(inspect.getdoc(source) or "")
        self.description = (docstring.description or "").strip() if description is None else description
        try:
            parameters = [each for each in parameters_of(fn) if each.name not in self._bound]
            self._check(parameters)
            self.needs_approval = _approval_rule(approval)
            self._hints = [each.annotation for each in parameters]
            self.hedging = Hedging(hedge)
            self.context_parameters = [each.name for each in parameters if is_context(each.annotation)]
            self.delegates_to = None if delegates_to is None else Toolbox(delegates_to)
            if delegates_to is not None and not self.context_parameters:
                raise TypeError("delegates_to is for a tool that works through a ToolContext parameter")
            self.only_delegates = delegates_to is not None and effect != "write"
            self._positional = [each.name for each in parameters if each.kind is each.POSITIONAL_ONLY]
            self.signature: Signature
            if schema is None:
                visible = [each for each in parameters if each.name not in self.context_parameters]
                notes = {each.arg_name: each.description for each in docstring.params if each.description}
                self.signature = HintedSignature(visible, notes)
            else:
                self.signature = SchemaSignature(schema)
            if returns is not None:
                require_instance("returns", returns, Mapping)
                self.returns = with_nulls(returns)
                checked_validator("the schema of its result", self.returns)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"tool {self.name!r}: {error}") from None
        self.parameters: list[str] = list(self.schema.get("properties", ()))
        """The names that a model may use, in positional order."""
        self.may_write: bool = effect == "write" or any(each.may_write for each in self.delegates_to or ())
        """Whether it is a write, or delegates to one."""
        # Python has folded the names in the function's source, and a schema's may be spelt otherwise.
        own = {each.name for each in parameters}
        self._renamed = {
            name: folded(name) for name in self.parameters if name not in own and folded(name) in own
        }

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.fn(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tool {self.name}({', '.join(self.parameters)}), {self.effect}>"

    @property
    def schema(self) -> dict[str, Any]:
        return self.signature.schema

    @cached_property
    def returns(self) -> dict[str, Any]:
        """A JSON schema of the result, so that a model can refer to its fields. Empty if it is not known."""
        return result_schema(result_hint(self.fn))

    @cached_property
    def hints(self) -> list[Any]:
        return [result_hint(self.fn), *self._hints]

    def apply(self, args: dict[str, Any]) -> Any:
        fn: Callable[..., Any] = self.fn
        if not (self._positional or self._bound or self._renamed):
            return fn(**args)
        named = {self._renamed.get(name, name): each for name, each in args.items()} | self._bound
        return fn(*[named.pop(name) for name in self._positional], **named)

    def _check(self, parameters: list[inspect.Parameter]) -> None:
        if not is_tool_name(self.name):
            raise ValueError(
                "give it a name= that starts with a letter and holds only letters, digits, _ . -"
            )
        if self.name in RESERVED_NAMES:
            raise ValueError("that word ends a plan; give the tool another name=")
        require_choice("effect", self.effect, get_args(Effect))
        if self.timeout is not None:
            require_seconds("timeout", self.timeout)
        if self.limits is not None:
            require_instance("limits", self.limits, Limits)
        require_count("retries", self.retries)
        if self.hedge and self.effect != "read":
            raise ValueError('a hedge repeats the call, so it needs effect="read"')
        require_instance("prefetch", self.prefetch, bool)
        if self.prefetch and (self.effect != "read" or self.approval):
            raise ValueError('prefetch calls it on a guess, so it needs effect="read" and no approval')
        if self.guard is not None and not callable(self.guard):
            raise TypeError("guard must be a function of (args, context)")
        if inspect.isgeneratorfunction(self.fn) or inspect.isasyncgenfunction(self.fn):
            raise TypeError("it must return its result, not yield it")
        if parameters and parameters[0].name == "self":
            raise TypeError("pass the method of an instance, as in tool(shop.search)")
        kinds = {parameter.kind for parameter in parameters}
        if inspect.Parameter.VAR_POSITIONAL in kinds and inspect.Parameter.VAR_KEYWORD not in kinds:
            raise TypeError("arguments are passed by name, so take a list instead of *args")


def _approval_rule(approval: Approval) -> Callable[[dict[str, Any], Any], Any] | None:
    """As a function of the arguments and the context, which the caller's own need not take."""
    if isinstance(approval, bool):
        return (lambda *_: True) if approval else None
    if callable(approval):
        for rule, given in ((lambda args, _: approval(args), [{}]), (approval, [{}, None])):
            with suppress(TypeError):
                inspect.signature(approval).bind(*given)
                return rule
    raise TypeError("approval must be True, False, or a function of (args) or of (args, context)")


AnyTool = Tool[..., Any]
ToolLike = AnyTool | Callable[..., Any] | LangChainTool


class ToolOptions(TypedDict, total=False):
    """The options of `tool`."""

    name: str | None
    description: str | None
    schema: Mapping[str, Any] | None
    returns: Mapping[str, Any] | None
    effect: Effect
    timeout: float | None
    limits: Limits | None
    guard: Guard | None
    approval: Approval
    retries: int
    hedge: bool | float
    prefetch: bool
    delegates_to: Iterable[ToolLike] | None


class _Decorator(Protocol):
    """What `tool` gives when it is called with options alone."""

    def __call__(self, fn: Callable[P, R], /) -> Tool[P, R]: ...


@overload
def tool(fn: Callable[P, R], **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(fn: LangChainTool, **options: Unpack[ToolOptions]) -> AnyTool: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> _Decorator: ...
def tool(fn: ToolLike | None = None, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool of an async or sync function, or of LangChain's. Works as a decorator, with options too.

    Args:
        name: What the model calls it. By default, the function's name.
        description: By default, the function's docstring.
        schema: A JSON schema of the arguments, in place of one made from the type hints.
        returns: A JSON schema of the result, likewise. The planner is shown it; results are not checked.
        effect: "write" for anything with a side effect, "read" for what is safe to repeat, else "once".
        timeout: Seconds that one call may work. A write has 60 by default; others have no limit.
        limits: A quota for its calls.
        guard: `guard(args, context)` returns true to allow a call, and false or a reason to refuse it.
        approval: Whether a call must be approved first; or `approval(args)`, which tells for each call.
        retries: Further tries after an exception or a timeout. A `ToolError` is final.
        hedge: Race a second try against a slow read, for at most this share of calls (`True`: 0.1).
        prefetch: A `Prefetcher` may start this read on a guess, which tells its service the arguments.
        delegates_to: The tools that it calls through `ctx.run`, if it does nothing but use `ctx.run`.
            A resumed run then executes it again, and replays those calls, as it does for a planner.
    """
    if fn is None:
        return partial(tool, **options)
    if isinstance(fn, Tool):
        inherited: Any = {name: getattr(fn, name) for name in ToolOptions.__annotations__}
        inherited["schema"] = fn.signature.given if isinstance(fn.signature, SchemaSignature) else None
        inherited["returns"] = None  # it need not be checked again
        remade = Tool(fn.fn, **inherited | options)
        if "returns" not in options:
            remade.returns = fn.returns
        return remade
    return Tool(fn, **options)


class Toolbox:
    """The tools of a run. Iterating gives the tools; `in`, `[]` and `get` take names."""

    def __init__(self, tools: Iterable[ToolLike] = ()) -> None:
        if callable(tools) or isinstance(tools, str):
            raise TypeError("tools must be a list of functions")
        self._by_name: dict[str, AnyTool] = {}
        for each in map(_wrap, tools):
            if self._by_name.setdefault(each.name, each) is not each:
                raise ValueError(f"two tools are named {each.name!r}; give one another name=")
        self.names = list(self._by_name)
        self.may_pause = any(each.approval or each.context_parameters for each in self)

    def __iter__(self) -> Iterator[AnyTool]:
        return iter(self._by_name.values())

    def __len__(self) -> int:
        return len(self._by_name)

    def __contains__(self, name: object) -> bool:
        return name in self._by_name or name in self._by_name.values()

    def __getitem__(self, name: str) -> AnyTool:
        return self._by_name[name]

    @cached_property
    def _orders(self) -> dict[str, list[str]]:
        """The parameters of these tools and their delegates. A name that stands for two tools is left out."""
        pairs = [(each.name, each.parameters) for each in self if len(each.parameters) > 1]
        pairs += [pair for each in self if each.delegates_to for pair in each.delegates_to._orders.items()]
        orders = dict(pairs)
        ambiguous = {name for name, order in pairs if order != orders[name]}
        return {name: order for name, order in orders.items() if name not in ambiguous}

    @cached_property
    def _nearest(self) -> NearestNames:
        return NearestNames(self.names)

    @cached_property
    def _limits(self) -> tuple[Limits, ...]:
        """The quotas of these tools and their delegates."""
        delegated = [limits for each in self if each.delegates_to for limits in each.delegates_to._limits]
        return tuple(dict.fromkeys([each.limits for each in self if each.limits] + delegated))

    def without_writes(self) -> list[AnyTool]:
        """What samples and branches are offered, since most of those are thrown away."""
        return [each for each in self if not each.may_write]

    def get(self, name: str) -> AnyTool | None:
        return self._by_name.get(name)

    def find(self, wanted: str | ToolLike) -> AnyTool:
        """A name may come from a model, so it must be one of these. A function comes from a program."""
        if isinstance(wanted, Tool):
            return wanted
        if not isinstance(wanted, str):
            # A bare function keeps the guard and effect that it was registered with.
            return next((each for each in self if wanted == original_of(each.fn)), None) or _wrap(wanted)
        if name := wanted if wanted in self._by_name else tool_named(wanted, self._by_name):
            return self._by_name[name]
        nearest = self._nearest.to(wanted[:128])
        hint = f"the nearest names are {', '.join(nearest)}" if nearest else "there are no tools"
        raise Rejected(f"unknown tool {wanted[:128]!r}; {hint}")


def _wrap(fn: ToolLike) -> AnyTool:
    return fn if isinstance(fn, Tool) else Tool(fn)


def parameter_orders(tools: Toolbox) -> dict[str, list[str]]:
    return tools._orders


def limits_of(tools: Toolbox) -> tuple[Limits, ...]:
    return tools._limits


def with_order(tool: AnyTool, earlier: Sequence[str]) -> AnyTool:
    """The tool with its parameters in an `earlier` order. A new one takes a removed one's place."""
    new = iter([name for name in tool.parameters if name not in earlier])
    order = [
        *filter(None, (name if name in tool.parameters else next(new, "") for name in earlier)),
        *new,
    ]
    if order == tool.parameters:
        return tool
    moved, properties = copy(tool), tool.schema["properties"]
    moved.signature, moved.parameters = copy(tool.signature), order
    moved.signature.schema = tool.schema | {"properties": {name: properties[name] for name in order}}
    return moved
