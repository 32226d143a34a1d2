"""Hooks: the user's code around each attempt at a live call."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, Protocol

from fanjoin.kernel.models.model import Part, Request
from fanjoin.kernel.records import Task

CallTool = Callable[[], Awaitable[Any]]
CallModel = Callable[[Request], AsyncGenerator[Part, None]]
AroundTool = Callable[[Task, Any, CallTool], Awaitable[Any]]
AroundModel = Callable[[Request, Any, CallModel], AsyncIterator[Part]]


class ToolHook(Protocol):
    """A wrapper of tool calls."""

    async def around_tool(self, task: Task, context: Any, call: CallTool, /) -> Any:
        """`await call()` gives the tool's value. What this returns or raises counts as the tool's own."""


class ModelHook(Protocol):
    """A wrapper of model calls."""

    def around_model(self, request: Request, context: Any, call: CallModel, /) -> AsyncIterator[Part]:
        """An async generator of the reply's parts. `call(request)` gives the model's."""


Hook = ToolHook | ModelHook


class Hooks:
    """A kernel's hooks, checked and sorted by what they wrap. The first of each list is outermost."""

    def __init__(self, hooks: Iterable[Hook]) -> None:
        if not isinstance(hooks, Iterable):
            raise TypeError("hooks must be a list, as in hooks=[Cache()]")
        self.around_tool: list[AroundTool] = []
        self.around_model: list[AroundModel] = []
        for hook in hooks:
            if isinstance(hook, type):
                raise TypeError(f"a hook must be an instance: write {hook.__name__}(), with the parentheses")
            name = type(hook).__name__
            around_tool, around_model = (
                getattr(hook, each, None) for each in ("around_tool", "around_model")
            )
            if around_tool is None and around_model is None:
                raise TypeError(f"a hook needs a method around_tool or around_model, and {name} has neither")
            if around_tool is not None:
                _require_shape(f"{name}.around_tool", around_tool, "task", is_generator=False)
                self.around_tool.append(around_tool)
            if around_model is not None:
                _require_shape(f"{name}.around_model", around_model, "request", is_generator=True)
                self.around_model.append(around_model)


def _require_shape(name: str, method: Any, first: str, *, is_generator: bool) -> None:
    """A plain function passes, since it may be a decorator's wrapper of the right kind of function."""
    if is_generator and (inspect.iscoroutinefunction(method) or inspect.isgeneratorfunction(method)):
        raise TypeError(f"{name} must be an `async def`, and must yield the reply's parts")
    if not is_generator and (inspect.isasyncgenfunction(method) or inspect.isgeneratorfunction(method)):
        raise TypeError(f"{name} must be an `async def`, and must return the task's value")
    try:
        inspect.signature(method).bind(None, None, None)
    except TypeError:
        raise TypeError(f"{name} must take ({first}, context, call)") from None
