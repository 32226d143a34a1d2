"""Arithmetic on a model's text. The text is parsed and walked, never run."""

import ast
import math
import operator
import re
from collections.abc import Callable
from typing import Any

from fanjoin import ToolError, tool

_MAX_CHARS = 2000
_MAX_BITS = 4096

_SPELLINGS = str.maketrans({"^": "**", "×": "*", "÷": "/", "−": "-"})
_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3}(?:,\d{3})+(?!\d)")


def _power(base: float, exponent: float) -> Any:
    if abs(base) > 1 and exponent * math.log2(abs(base)) > _MAX_BITS:
        raise OverflowError
    return base**exponent


def _round(number: float, digits: int = 0) -> float:
    if abs(digits) > _MAX_BITS:
        raise OverflowError
    return round(number, digits)


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_FUNCTIONS: dict[str, Any] = {
    "abs": abs,
    "min": lambda *numbers: min(numbers),
    "max": lambda *numbers: max(numbers),
    "sum": lambda *numbers: sum(numbers),
    "round": _round,
    "sqrt": math.sqrt,
}


@tool(effect="read", prefetch=True)
async def calculate(expression: str) -> float:
    """Work out arithmetic: + - * / % **, abs, min, max, sum, round, sqrt."""
    if len(expression) > _MAX_CHARS:
        raise ToolError(f"the expression is longer than {_MAX_CHARS} characters")
    text = " ".join(expression.translate(_SPELLINGS).split())
    if not re.search(r"[a-z]\s*\(", text):  # in a call, a comma separates arguments
        text = _THOUSANDS.sub(lambda number: number.group().replace(",", ""), text)
    try:
        value = _evaluate(ast.parse(text, mode="eval").body)
    except ZeroDivisionError:
        raise ToolError("division by zero") from None
    except OverflowError:
        raise ToolError("the result is too large") from None
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        raise ToolError(f"{expression!r} is not arithmetic on real numbers") from None
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _evaluate(node: ast.expr) -> float:
    match node:
        case ast.Constant(int() | float() as constant) if not isinstance(constant, bool):
            value = constant
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate(left), _evaluate(right))
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate(operand))
        case ast.Call(ast.Name(name), [ast.List(args)], []) | ast.Call(ast.Name(name), args, []) if (
            name in _FUNCTIONS
        ):
            value = _FUNCTIONS[name](*map(_evaluate, args))
        case _:
            raise ValueError
    if value.bit_length() > _MAX_BITS if isinstance(value, int) else not math.isfinite(value):
        raise OverflowError
    return value
