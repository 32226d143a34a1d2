"""Telling whether two values are the same, where their written form would not.

Two secrets are both written as asterisks, and two plain objects as their class. A write must not be
refused, nor a result shared, because of that.
"""

import hashlib
from collections import deque
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from types import ModuleType
from typing import Any

from fanjoin.kernel.values.foreign import Reading, Rows, native
from fanjoin.kernel.values.large import Reader, is_large
from fanjoin.kernel.values.state import content_of, is_bulky
from fanjoin.kernel.values.table_hash import table_hash

_MAX_DEPTH = 100
_SPELT_MANY_WAYS = (Decimal, Fraction, datetime)
_MAX_EXPONENT = 1000  # a model may write 1e999999999, which no int can hold
_MAX_REMEMBERED = 64

_remembered: dict[tuple[bytes, int], tuple[bytes, set[type]]] = {}
"""Those of large parts, by their content and depth. Holding the classes keeps their ids from other use."""


class _Fingerprinter:
    """A reader of values that reads each part once, however many of them share it."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[object, bytes]] = {}  # holding a value keeps its id from being used again
        self._is_in_large_part = False

    def of(self, value: Any, depth: int = 0) -> bytes:
        kind = type(value)
        if kind is not str and kind is not dict and kind is not list:
            if not isinstance(read := native(value), Reading):
                value, kind = read, type(read)
            if isinstance(value, float) and value.is_integer():
                value = int(value)
            elif kind in _SPELT_MANY_WAYS:
                value = _by_value(value)
            if value is None or isinstance(value, (bool, float)):
                return f"{value};".encode()
            if isinstance(value, int):
                return f"{value:#x};".encode()
        if (seen := self._seen.get(id(value))) is None:
            self._seen[id(value)] = seen = (value, b"...;")  # what a value that holds itself finds
            if depth < _MAX_DEPTH:
                is_large_part = (
                    kind is not str and not self._is_in_large_part and is_bulky(value) and is_large(value)
                )
                found = (
                    self._of_large(value, depth) if is_large_part else _hash(self._content(value, depth + 1))
                )
                self._seen[id(value)] = seen = (value, found)
        return seen[1]

    def _of_large(self, value: Any, depth: int) -> bytes:
        content = content_of(value)
        if content and (known := _remembered.get((content.hash, depth))):
            return known[0]
        self._is_in_large_part = True
        found = _hash(self._content(value, depth + 1))
        self._is_in_large_part = False
        if content:
            if len(_remembered) >= _MAX_REMEMBERED:
                _remembered.clear()
            _remembered[content.hash, depth] = found, set(content.objects)
        return found

    def _content(self, value: Any, depth: int) -> bytes:
        if isinstance(value, str):
            return b'"' + value.encode(errors="surrogatepass")
        try:
            if isinstance(read := native(value), Rows) and read.is_long:
                return table_hash(read).encode()
            if type(value := read) is dict or isinstance(value, Mapping):
                pairs = [self.of(key, depth) + self.of(each, depth) for key, each in value.items()]
                return b"{" + b"".join(sorted(pairs))
            if isinstance(value, Set):
                return b"<" + b"".join(sorted(self.of(each, depth) for each in value))
            if isinstance(value, list | tuple | deque | Rows):
                return b"[" + b"".join([self.of(each, depth) for each in value])
            return type(value).__qualname__.encode() + self.of(_state(value), depth)
        except Exception:
            return hex(id(value)).encode()


def fingerprint(value: object) -> bytes:
    return _Fingerprinter().of(value)


def fingerprints(values: Iterable[object]) -> list[bytes]:
    return list(map(_Fingerprinter().of, values))


def fingerprint_reader() -> Reader:
    reader = _Fingerprinter()
    return Reader(reader.of, reader.of)


def _hash(content: bytes) -> bytes:
    return b"#" + hashlib.sha256(content).digest()


def _by_value(value: Decimal | Fraction | datetime) -> object:
    """One spelling for all that are equal, such as 10 and 10.0, or one instant in two time zones."""
    with suppress(ArithmeticError, ValueError):  # it is not finite, or at the edge of the calendar
        if isinstance(value, datetime):
            return value.astimezone(UTC) if value.tzinfo else value
        if isinstance(value, Fraction) or abs(value.adjusted()) < _MAX_EXPONENT:
            numerator, denominator = value.as_integer_ratio()
            return numerator if denominator == 1 else ("ratio", numerator, denominator)
    return value


def _state(value: Any) -> object:
    if callable(value) or isinstance(value, ModuleType):
        return repr(value)
    attributes = getattr(value, "__dict__", {}) | (getattr(value, "model_extra", None) or {})
    if not attributes and repr(value) == object.__repr__(value):
        attributes = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    # Private attributes are often caches and sessions, so they count only where there is nothing else.
    public = {name: each for name, each in attributes.items() if not name.startswith("_")}
    return public or attributes or (value.tobytes().hex() if hasattr(value, "tobytes") else repr(value))
