"""Looking at the parts of a syntax tree, as they were written."""

import ast
from collections.abc import Iterator
from typing import Any

from fanjoin.kernel.errors import Rejected

MAX_DEPTH = 100


def answer_in(tree: ast.expr) -> ast.expr:
    """The answer of `finish(a)`, which may stand under a condition."""
    match tree:
        case ast.IfExp(condition, then, otherwise):
            return ast.IfExp(condition, answer_in(then), otherwise and answer_in(otherwise))
        case ast.Call(ast.Name(name), args, keywords) if name.lower() == "finish":
            if len(values := [*args, *(each.value for each in keywords if each.arg != "after")]) == 1:
                return values[0]
    raise Rejected("bad arguments: finish takes one value, the answer, and is a line of its own")


def chain(holder: Any) -> Iterator[Any]:
    """The nodes whose `value` is a link of `a.b[0].c()`, from the whole chain in to `a`."""
    for _ in range(MAX_DEPTH):
        yield holder
        match holder.value:
            case ast.Call(ast.Attribute() as link) | (ast.Attribute() | ast.Subscript() as link):
                holder = link
            case _:
                return


def label_of(node: ast.expr, depth: int = 0) -> str:
    """How an error names a value."""
    match node:
        case ast.Name(name):
            return "the item" if name.startswith("item ") else name
        case ast.Attribute(owner, name) if depth < 8:
            return f"{label_of(owner, depth + 1)}.{name}"
        case ast.Subscript(owner, ast.Constant(int() | str() as key)) if depth < 8:
            return f"{label_of(owner, depth + 1)}[{key!r:.40}]"
        case ast.Call(ast.Name(name)):
            return f"{name}(...)"
    return "the value"


def shown(argument: ast.expr) -> Any:
    """An argument as its task shows it, until its value exists."""
    match argument:
        case ast.Constant(str() | int() | float() as value):
            return value
    return label_of(argument)


def has_each(argument: ast.expr) -> bool:
    return any(isinstance(each, ast.Name) and each.id.startswith("each(") for each in ast.walk(argument))


def written_after(node: ast.expr) -> Any:
    match node:
        case ast.List(parts) | ast.Tuple(parts):
            return [each if isinstance(each, ast.List | ast.Tuple) else written_after(each) for each in parts]
        case ast.Name(name):
            return name.removeprefix("$")
    return node.value if isinstance(node, ast.Constant) else node


def is_none(node: ast.expr) -> bool:
    return (isinstance(node, ast.Constant) and node.value is None) or label_of(node) == "null"
