"""A LangChain tool as a function and a schema. LangChain itself validates and runs it."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from inspect import signature
from typing import Any, TypeAlias, TypeGuard
from uuid import uuid4

from pydantic import BaseModel, ValidationError

from fanjoin.kernel.errors import RemoteError, list_faults, validation_faults
from fanjoin.kernel.tools.names import callable_name
from fanjoin.kernel.tools.parameters import parameters_of, result_hint
from fanjoin.kernel.values.attachment import Attachment, decode_base64
from fanjoin.kernel.values.convert import to_text

_MEDIA = ("image", "audio", "video", "file")
# With any other key, it is a record of the tool's own and no content block.
_BESIDE_TEXT = {"id", "index", "annotations", "extras"}
_BESIDE_URL = {"id", "mime_type", "extras"}

LangChainTool: TypeAlias = BaseModel
"""The nearest base of LangChain's `BaseTool` that can be named without importing it."""


def is_langchain_tool(value: object) -> TypeGuard[LangChainTool]:
    """Whoever has made one has imported its class, so we need not."""
    return isinstance(value, getattr(sys.modules.get("langchain_core.tools.base"), "BaseTool", ()))


def original_of(fn: Callable[..., Any]) -> Any:
    """The LangChain tool that a function runs, or else the function itself."""
    return fn.langchain_tool if isinstance(fn, _Runner) else fn


def read_langchain_tool(it: Any) -> tuple[Callable[..., Any], str, str, dict[str, Any]]:
    """Give a function that runs it, a name that a plan can call, its description and its schema."""
    from langchain_core.tools import BaseTool, Tool
    from langchain_core.utils.pydantic import model_json_schema

    if isinstance(it, Tool) and it.args_schema is None:
        schema = {"properties": it.args, "required": list(it.args)}
    else:
        shown = it.tool_call_schema  # it lacks the injected arguments
        schema = shown if isinstance(shown, dict) else model_json_schema(shown)
    schema = {key: each for key, each in schema.items() if key not in ("title", "description")}
    # A sync tool gets threads of its own here. Under `ainvoke`, all would share the loop's few.
    is_async = it.coroutine if hasattr(it, "coroutine") else type(it)._arun is not BaseTool._arun
    return (_AsyncRunner if is_async else _Runner)(it), callable_name(it.name), it.description, schema


class _Runner:
    """One tool's calls.

    Without a call's id, LangChain gives the result as it is. With one it gives a message, whose content is
    text. But only then does it inject that id, or tell an error that it has handled from a result.
    """

    def __init__(self, it: Any) -> None:
        from langchain_core.utils.pydantic import get_fields

        self.langchain_tool = self._runnable = it
        self._input = it.get_input_schema()
        # The schema that LangChain shows has lost its aliases, though only they pass its validation.
        self._aliases = {name: each.alias for name, each in get_fields(self._input).items() if each.alias}
        source = getattr(it, "coroutine", None) or getattr(it, "func", None)
        if source and (it.handle_tool_error or it.handle_validation_error):
            # Its errors are handled here instead. A subclass may have state, so it cannot be copied.
            self._runnable = it.model_copy(
                update={"handle_tool_error": False, "handle_validation_error": False}
            )
        is_handling = self._runnable.handle_tool_error or self._runnable.handle_validation_error
        self._needs_id = _takes_call_id(it, self._input, source or it._run) or is_handling
        if source and it.response_format == "content" and not self._needs_id:
            self.__signature__ = signature(self).replace(return_annotation=result_hint(source))

    def __call__(self, /, **args: Any) -> Any:
        with self._reporting_errors():
            return _value_of(self._runnable.invoke(self._tool_call(args)))

    def _tool_call(self, args: dict[str, Any]) -> dict[str, Any]:
        args = {self._aliases.get(name, name): each for name, each in args.items()}
        id = uuid4().hex if self._needs_id else None
        return {"type": "tool_call", "name": self.langchain_tool.name, "args": args, "id": id}

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """These are meant for the model. But unlike a `ToolError`, neither says that nothing has happened."""
        from langchain_core.tools import ToolException

        try:
            yield
        except ToolException as error:
            words = _handled(self.langchain_tool.handle_tool_error, error)
            raise RemoteError(words or str(error) or "it gave no reason") from error
        except ValidationError as error:
            if error.title != self._input.__name__:
                raise
            words = _handled(self.langchain_tool.handle_validation_error, error)
            raise RemoteError(words or f"bad arguments: {list_faults(validation_faults(error))}") from error


class _AsyncRunner(_Runner):
    """The same for a tool that has an async form."""

    async def __call__(self, /, **args: Any) -> Any:
        with self._reporting_errors():
            return _value_of(await self._runnable.ainvoke(self._tool_call(args)))


def _takes_call_id(it: Any, input_schema: Any, fn: Callable[..., Any]) -> bool:
    """Raises `TypeError` if it needs any other injected argument, since each of its calls would fail."""
    from langchain_core.tools import InjectedToolCallId
    from langchain_core.tools.base import _is_injected_arg_type as is_injected

    declared = []
    for each in (input_schema, fn):
        with suppress(TypeError, ValueError):  # a hint cannot be found, or a built-in has no signature
            declared += parameters_of(each)
    ids = {each.name for each in declared if is_injected(each.annotation, InjectedToolCallId)}
    for each in declared:
        if is_injected(each.annotation) and each.default is each.empty and each.name not in ids:
            raise TypeError(
                f"tool {it.name!r}: nothing here can inject its argument {each.name!r}; give that a default, "
                "or call the tool from a function that takes the value from a ToolContext"
            )
    return bool(ids)


def _handled(handler: Any, error: Exception) -> str:
    """The words that a tool's own handler has for the model, if any."""
    return to_text(handler(error)) if callable(handler) else handler if isinstance(handler, str) else ""


def _value_of(result: Any) -> Any:
    """An artifact is left out, since it is by definition not for the model."""
    from langchain_core.messages import ToolMessage

    if isinstance(result, ToolMessage):
        if result.status == "error":
            raise RemoteError(str(result.text) or "it gave no reason")
        if isinstance(result := result.content, str) and result.startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                return json.loads(result)
    if not (
        isinstance(result, list) and any(isinstance(each, dict) and "type" in each for each in result[:100])
    ):
        return result
    with suppress(ValueError, LookupError):  # then they are records that happen to have a "type"
        parts = list(map(_part, ToolMessage(result, tool_call_id="").content_blocks))
        if all(isinstance(each, str) for each in parts):
            return "\n".join(map(str, parts))
        return parts[0] if len(parts) == 1 else parts
    return result


def _part(block: Any) -> str | Attachment:
    match block:
        case {"type": "text", "text": str(text), **rest} if rest.keys() <= _BESIDE_TEXT:
            return text
        case {"type": kind, "base64": str(data), "mime_type": str(media_type)} if kind in _MEDIA:
            return Attachment(decode_base64(data), media_type=media_type)
        case {"type": kind, "url": str(url), **rest} if kind in _MEDIA and rest.keys() <= _BESIDE_URL:
            return Attachment.from_url(url, media_type=block.get("mime_type"))
    raise LookupError
