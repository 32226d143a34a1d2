"""What operators, functions and methods do. They are Python's own, on data alone and within bounds.

Each takes the line's bounds first. A tuple that the plan writes or makes is a list, as in JSON.
"""

import ast
import inspect
import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence, Set, Sized
from datetime import date, time
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from numbers import Number, Rational
from typing import Any
from uuid import UUID

from fanjoin.kernel.errors import Rejected
from fanjoin.kernel.tasks.references import LISTS, field_of, kind_of, part_of, readable_fields, unwrapped
from fanjoin.kernel.values.convert import data_fields, to_json, to_text
from fanjoin.kernel.values.foreign import MAX_CELLS, is_row, is_table
from fanjoin.planners.interpreter.bounds import Bounds

Operation = Callable[..., Any]

_MAX_DIGITS = 1000  # of a number, and for the width and precision of a format
_TOO_LARGE = 10**_MAX_DIGITS
_TOO_MANY_DIGITS = f"too large: a number may have {_MAX_DIGITS:,} digits"
_STEPS_TO_OPEN_A_TABLE = 50
_PLAIN = (str, int, float, bool, type(None))


def plain(value: Any) -> Any:
    """A value without the wrapping that a model is never shown."""
    if type(value) in _PLAIN:
        return value
    return value.value if isinstance(value, Enum) else unwrapped(value)


def is_list(value: Any) -> bool:
    return isinstance(plain(value), LISTS)


def _in_memory(bounds: Bounds, value: Any) -> Any:
    """`plain`, with all the rows of a table read."""
    return _table_part(bounds, value, slice(None)) if is_table(value := plain(value)) else value


def _table_part(bounds: Bounds, rows: Any, part: slice) -> Any:
    if (cells := len(range(len(rows))[part]) * rows.width) > MAX_CELLS:
        raise Rejected(
            f"too large: {MAX_CELLS:,} cells of a table can be read at once; slice it, or pass it to a tool"
        )
    bounds.step(_STEPS_TO_OPEN_A_TABLE + cells // 4)
    return part_of(rows, part)


def items_of(bounds: Bounds, value: Any) -> Sequence[Any]:
    """What a loop over `value` goes through."""
    if isinstance(value := _in_memory(bounds, value), list | tuple | str):
        return value
    if is_row(value):
        return list(value.values())
    if not isinstance(value, Collection):
        raise Rejected(f"a list is needed, and this value is {kind_of(value)}")
    bounds.create(len(value))
    if not isinstance(value, Set):
        return list(value)
    bounds.step(2 * len(value))
    return sorted(value, key=to_text)  # its own order differs between processes, which a resume would notice


def checked(name: str, operation: Operation, args: Sequence[object], keywords: Collection[str]) -> Operation:
    """The operation, if it takes such arguments. The last of `args` are given by the `keywords`."""
    unnamed = [None] * (1 + len(args) - len(keywords))
    try:
        inspect.signature(operation).bind(*unnamed, **dict.fromkeys(keywords))
    except TypeError as error:
        raise Rejected(f"bad arguments: {name}(): {str(error)[:200]}") from None
    return operation


def truth(value: Any) -> bool:
    return bool(plain(value))


def within_size(bounds: Bounds, value: Any) -> Any:
    bounds.size(value)
    return value


def make_dict(bounds: Bounds, *parts: Any) -> dict[Any, Any]:
    bounds.create(len(parts))
    return dict(zip(map(_key, parts[::2]), parts[1::2], strict=True))


def index(bounds: Bounds, value: Any, key: Any, owner: str) -> Any:
    if is_table(value := plain(value)):
        bounds.step(_STEPS_TO_OPEN_A_TABLE)
    return field_of(value, _key(key), owner)


def slice_of(bounds: Bounds, value: Any, *limits: Any) -> Any:
    if is_table(value := plain(value)):
        return _table_part(bounds, value, slice(*limits))
    if not isinstance(value, list | tuple | str):
        raise Rejected(f"only a list or a text can be sliced, and this value is {kind_of(value)}")
    bounds.create(len(range(len(value))[slice(*limits)]))
    return value[slice(*limits)]


def _key(key: Any) -> Any:
    if not isinstance(key := plain(key), (*_PLAIN, Number, date, time, UUID)):  # an error shows its `repr`
        raise Rejected("a key must be text or a number")
    return key


# Operators


def _add(bounds: Bounds, left: Any, right: Any) -> Any:
    left, right = _operands(bounds, left, right)
    if isinstance(left, Sized) and isinstance(right, Sized):
        bounds.create(len(left) + len(right))
    return left + right


def _multiply(bounds: Bounds, left: Any, right: Any) -> Any:
    left, right = _operands(bounds, left, right)
    for repeated, times in ((left, right), (right, left)):
        if isinstance(repeated, Sized) and hasattr(times, "__index__"):
            bounds.create(len(repeated) * int(times))
    return left * right


def _remainder(bounds: Bounds, left: Any, right: Any) -> Any:
    if isinstance(plain(left), str | bytes | bytearray):
        raise Rejected("% cannot format text; write an f-string")
    return operator.mod(*_operands(bounds, left, right))


def _arithmetic(apply: Operation) -> Operation:
    return lambda bounds, *values: apply(*_operands(bounds, *values))


def _operands(bounds: Bounds, *values: Any) -> Sequence[Any]:
    return _alike([_operand(bounds, each) for each in values])


def _alike(numbers: Sequence[Any]) -> Sequence[Any]:
    """Python will not mix a decimal with a float, or finds 0.1 unequal. A model sees only numbers."""
    if Decimal not in (kinds := set(map(type, numbers))) or not kinds & {float, Fraction}:
        return numbers
    return [Decimal(str(float(each))) if type(each) in (float, Fraction) else each for each in numbers]


def _operand(bounds: Bounds, value: Any) -> Any:
    """Numbers can double their digits at each line, and some operations take the square of that in time."""
    value = _in_memory(bounds, value)
    if isinstance(value, int | Rational):
        is_large = max(abs(int(value.numerator)), int(value.denominator)) >= _TOO_LARGE
    else:
        is_large = isinstance(value, Decimal) and abs(value.adjusted()) >= _MAX_DIGITS
    if is_large:
        raise Rejected(_TOO_MANY_DIGITS)
    if isinstance(value, tuple | Set):
        bounds.read(value, 2)
    return list(value) if type(value) is tuple else value


def _comparison(compare: Operation) -> Operation:
    def operation(bounds: Bounds, left: Any, right: Any) -> Any:
        left, right = plain(left), plain(right)
        if type(left) is not type(right):
            left, right = _alike([_as_shown(left, right), _as_shown(right, left)])
        if not (type(left) in _PLAIN or type(right) in _PLAIN):
            left, right = _data(bounds, left), _data(bounds, right)
        if isinstance(left, Sized) and isinstance(right, Sized):
            bounds.read_deeply(left)
        return compare(left, right)

    return operation


def _data(bounds: Bounds, value: Any) -> Any:
    """With tuples as lists, and records as dicts, since their own comparisons read their private fields."""
    if type(value := _in_memory(bounds, value)) in _PLAIN:
        return value
    if isinstance(value, list | tuple):
        if _are_plain(bounds, value):
            return list(value)
        bounds.step(2 * len(value))
        return [_data(bounds, each) for each in value]
    if (fields := data_fields(value)) is None:
        return value
    bounds.step(1 + len(fields))
    return {name: _data(bounds, each) for name, each in fields.items()}


def _are_plain(bounds: Bounds, items: Collection[Any]) -> bool:
    bounds.read(items)
    return set(map(type, items)).issubset(_PLAIN)


def _contains(bounds: Bounds, item: Any, container: Any) -> bool:
    item, container = plain(item), plain(container)
    if (fields := data_fields(container)) is not None:
        return _key(item) in fields
    if isinstance(container, str):
        bounds.read(container)
        return item in container
    items = container if isinstance(container, Set) else items_of(bounds, container)
    if type(item) in _PLAIN and _are_plain(bounds, items):
        bounds.read_deeply(item if isinstance(item, str) else "", len(items))
        return item in items
    bounds.step(2 * len(items))
    return any(_equal(bounds, item, each) for each in items)


def _as_shown(value: Any, other: Any) -> Any:
    """A model sees a date or an id as text, so that is what it compares one with."""
    is_scalar = not isinstance(value, (*_PLAIN, Number, Sized)) and data_fields(value) is None
    return to_json(value) if isinstance(other, str) and is_scalar else value


_equal = _comparison(operator.eq)

OPERATORS: dict[type[ast.AST], Operation] = {
    ast.Add: _add,
    ast.Sub: _arithmetic(operator.sub),
    ast.Mult: _multiply,
    ast.Div: _arithmetic(operator.truediv),
    ast.FloorDiv: _arithmetic(operator.floordiv),
    ast.Mod: _remainder,
    ast.UAdd: _arithmetic(operator.pos),
    ast.USub: _arithmetic(operator.neg),
    ast.Not: lambda bounds, value: not truth(value),
    ast.Eq: _equal,
    ast.NotEq: _comparison(operator.ne),
    ast.Lt: _comparison(operator.lt),
    ast.LtE: _comparison(operator.le),
    ast.Gt: _comparison(operator.gt),
    ast.GtE: _comparison(operator.ge),
    ast.Is: lambda bounds, value, none: plain(value) is None,
    ast.IsNot: lambda bounds, value, none: plain(value) is not None,
    ast.In: _contains,
    ast.NotIn: lambda bounds, item, container: not _contains(bounds, item, container),
}


# Text


def text_of(bounds: Bounds, value: Any) -> str:
    """Python's `str` of plain data. A record is JSON, as its `repr` could show what is private."""
    if isinstance(value := plain(value), str):
        return value
    bounds.create(size := bounds.size(value))
    bounds.step(size // 10)
    return str(value) if _is_plain_data(value) else _charged(bounds, to_text(value, whole=True))


def formatted(bounds: Bounds, value: Any, conversion: str, spec: str) -> str:
    if any(int(digits) > _MAX_DIGITS for digits in re.findall(r"\d+", spec)):
        raise Rejected(f"too large: a format's width and precision may be {_MAX_DIGITS:,}")
    if isinstance(value := plain(value), Fraction) and spec.endswith(tuple("eEfFgG%")):
        value = float(value)  # a fraction has these formats only from Python 3.12
    if conversion == "r" and isinstance(value, str):
        value = repr(_charged(bounds, value))
    if conversion or not (spec and isinstance(value, Number | date | time)):
        value = text_of(bounds, value)
    text = _charged(bounds, format(_operand(bounds, value), spec)) if spec else value
    return text.encode().decode() if spec.endswith("c") else text  # half a surrogate pair fails here


def concatenate(bounds: Bounds, *texts: Any) -> str:
    return _join(bounds, "", [text_of(bounds, each) for each in texts])


def _is_plain_data(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain_data, [*value, *value.values()]))
    return all(map(_is_plain_data, value)) if type(value) in (list, tuple) else type(value) in _PLAIN


def _charged(bounds: Bounds, text: str) -> str:
    bounds.create(len(text))
    return text


def _join(bounds: Bounds, separator: Any, texts: Any) -> str:
    separator, texts = _text(separator, "join"), _read(bounds, texts)
    bounds.create(len(separator) * len(texts) + sum(len(each) for each in texts if isinstance(each, str)))
    return str.join(separator, texts)


def _text(value: Any, method: str) -> str:
    if not isinstance(value := plain(value), str):
        raise Rejected(f"{method}() is for text, and this value is {kind_of(value)}")
    return value


def _text_method(name: str, *, copies: bool) -> Operation:
    def operation(bounds: Bounds, value: Any, *args: Any) -> Any:
        text, args = _text(value, name), tuple(tuple(each) if type(each) is list else each for each in args)
        bounds.read_deeply(args, 1 + len(text) // 1000)
        if copies:
            bounds.create(len(text))
        return getattr(str, name)(text, *args)

    return operation


def _split(bounds: Bounds, value: Any, sep: Any = None, maxsplit: int = -1) -> list[str]:
    text = _charged(bounds, _text(value, "split"))
    bounds.step((text.count(sep) if sep else len(text) // 2) // 4)  # each piece takes some fifty bytes
    return text.split(sep, maxsplit)


# Dicts and records


def _fields(value: Any, method: str) -> Mapping[Any, Any]:
    if not (fields := readable_fields(value := plain(value))) and data_fields(value) is None:
        raise Rejected(f"{method}() is for a dict or a record, and this value is {kind_of(value)}")
    return fields


def _get(bounds: Bounds, value: Any, key: Any, default: Any = None) -> Any:
    return _fields(value, "get").get(_key(key), default)


def _entries(name: str) -> Operation:
    def operation(bounds: Bounds, value: Any) -> list[Any]:
        bounds.step(len(fields := _fields(value, name)))
        entries = getattr(fields, name)()
        return list(map(list, entries) if name == "items" else entries)

    return operation


METHODS: dict[str, Operation] = {
    "join": _join,
    "split": _split,
    **{name: _text_method(name, copies=True) for name in ("strip", "lower", "upper")},
    **{name: _text_method(name, copies=False) for name in ("startswith", "endswith")},
    "get": _get,
    **{name: _entries(name) for name in ("keys", "values", "items")},
}


# Functions


def _read(bounds: Bounds, value: Any) -> Sequence[Any]:
    items = items_of(bounds, value)
    bounds.read(items)
    if _are_plain(bounds, items):
        return items
    bounds.step(len(items))
    return list(map(plain, items))


def _length(bounds: Bounds, value: Any) -> int:
    return len(value if isinstance(value := plain(value), Collection) else _fields(value, "len"))


def _sum(bounds: Bounds, *values: Any) -> Any:
    has_list = len(values) == 1 or (len(values) == 2 and isinstance(plain(values[0]), Collection))
    numbers = [*map(plain, values[1:]), *_read(bounds, values[0])] if has_list else _read(bounds, values)
    if any(issubclass(kind, Sized) for kind in set(map(type, numbers))):
        raise Rejected("sum() adds numbers; join texts with join(), and lists with + or a comprehension")
    return sum(_alike(numbers))


def _ordering(choose: Operation) -> Operation:
    """`min`, `max` or `sorted`. If there is a `key`, the checker has made a pair of each item and its key."""

    def operation(bounds: Bounds, value: Any, *, has_keys: bool, **options: Any) -> Any:
        items = items_of(bounds, value)
        bounds.step(len(items) * (3 if choose is sorted else 1) // 2)
        keys = _data(bounds, [key for _, key in items] if has_keys else list(items))
        bounds.read_deeply(keys)
        if not items and choose is not sorted:
            raise Rejected(f"{choose.__name__}() needs at least one item, and the list is empty")
        chosen = choose(range(len(items)), key=keys.__getitem__, **options)
        item = (lambda at: items[at][0]) if has_keys else items.__getitem__
        return list(map(item, chosen)) if choose is sorted else item(chosen)

    return operation


def _round(bounds: Bounds, number: Any, ndigits: Any = None) -> Any:
    if isinstance(ndigits, int) and abs(ndigits) > _MAX_DIGITS:
        raise Rejected(f"too large: round() takes up to {_MAX_DIGITS:,} digits")
    return round(_operand(bounds, number), ndigits)


def _zip(bounds: Bounds, *values: Any) -> list[list[Any]]:
    lists = [items_of(bounds, each) for each in values]
    bounds.step(length := min(map(len, lists), default=0))
    bounds.create(length * len(lists))
    return list(map(list, zip(*lists, strict=False)))


def _number(kind: type) -> Operation:
    def operation(bounds: Bounds, value: Any) -> Any:
        if isinstance(value := _operand(bounds, value), str) and len(value) > _MAX_DIGITS:
            raise Rejected(_TOO_MANY_DIGITS)
        return kind(value)

    return operation


ORDERINGS: dict[str, Operation] = {each.__name__: _ordering(each) for each in (min, max, sorted)}


def _on_items(function: Operation) -> Operation:
    return lambda bounds, items: function(_read(bounds, items))


FUNCTIONS: dict[str, Operation] = {
    "len": _length,
    "sum": _sum,
    **ORDERINGS,
    "round": _round,
    "abs": _arithmetic(abs),
    "any": _on_items(any),
    "all": _on_items(all),
    "zip": _zip,
    "str": text_of,
    "int": _number(int),
    "float": _number(float),
}
