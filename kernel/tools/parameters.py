"""A tool function's parameters, and the one among them that the kernel fills in."""

import inspect
import re
from collections.abc import Callable
from types import SimpleNamespace, UnionType
from typing import (
    Annotated,
    Any,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)


class ContextParameter:
    """The base of `ToolContext`, by which a parameter that the kernel fills in is recognised."""


def parameters_of(fn: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters of `fn`, with hints that were written as text looked up."""
    parameters = []
    for parameter in inspect.signature(fn).parameters.values():
        hint = parameter.annotation
        if isinstance(hint, str) and re.match(r"['\"]?(\w+\.)*ToolContext\b", hint):
            hint = ContextParameter  # what is in its brackets need not exist at run time
        try:
            parameters.append(parameter.replace(annotation=_look_up(hint, fn)))
        except NameError as error:
            raise TypeError(f"the type of {parameter.name!r} cannot be found: {error}") from None
    return parameters


def result_hint(fn: Callable[..., Any]) -> Any:
    try:
        return _look_up(inspect.signature(fn).return_annotation, fn)
    except (NameError, ValueError):  # a built-in may have no signature
        return Any


def is_context(hint: object) -> bool:
    if get_origin(hint) in (Union, UnionType, Annotated):
        return any(map(is_context, get_args(hint)))
    return isinstance(kind := get_origin(hint) or hint, type) and issubclass(kind, ContextParameter)


def _look_up(hint: Any, fn: Callable[..., Any]) -> Any:
    if hint is inspect.Parameter.empty:
        return Any
    source = inspect.unwrap(getattr(fn, "func", fn))
    namespace = getattr(source, "__globals__", None) or vars(inspect.getmodule(source) or inspect)
    return get_type_hints(SimpleNamespace(__annotations__={"hint": hint}), namespace, include_extras=True)[
        "hint"
    ]
