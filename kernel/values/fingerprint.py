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

_MAX_DEPTH = 100
_SPELT_MANY_WAYS = (Decimal, Fraction, datetime)
_MAX_EXPONENT = 1000  # a model may write 1e999999999, which no int can hold


class _Fingerprinter:
    """A reader of values that reads each part once, however many of them share it."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[object, bytes]] = {}  # holding a value keeps its id from being used again

    def of(self, value: Any, depth: int = 0) -> bytes:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        elif type(value) in _SPELT_MANY_WAYS:
            value = _by_value(value)
        if value is None or isinstance(value, bool | float):
            return f"{value};".encode()
        if isinstance(value, int):
            return f"{value:#x};".encode()
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, b"...;")  # what a value that holds itself finds
            if depth < _MAX_DEPTH:
                self._seen[id(value)] = (
                    value,
                    b"#" + hashlib.sha256(self._content(value, depth + 1)).digest(),
                )
        return self._seen[id(value)][1]

    def _content(self, value: Any, depth: int) -> bytes:
        if isinstance(value, str):
            return b'"' + value.encode(errors="surrogatepass")
        try:
            if isinstance(value, Mapping):
                return b"{" + b"".join(
                    sorted(self.of(key, depth) + self.of(each, depth) for key, each in value.items())
                )
            if isinstance(value, Set):
                return b"<" + b"".join(sorted(self.of(each, depth) for each in value))
            if isinstance(value, list | tuple | deque):
                return b"[" + b"".join([self.of(each, depth) for each in value])
            return type(value).__qualname__.encode() + self.of(_state(value), depth)
        except Exception:
            return hex(id(value)).encode()


def fingerprint(value: object) -> bytes:
    return _Fingerprinter().of(value)


def fingerprints(values: Iterable[object]) -> list[bytes]:
    return list(map(_Fingerprinter().of, values))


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
