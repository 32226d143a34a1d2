"""Values as JSON that gives their types back.

What JSON has no form for is written as `{"$": tag, ...}`. A class is stored by name, and is looked for
only among those that the program has loaded: reading imports nothing.
"""

import base64
import dataclasses
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from enum import Enum, EnumType
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import BaseModel, TypeAdapter

from fanjoin.kernel.values.classes import Classes, name_class
from fanjoin.kernel.values.convert import MAX_DEPTH, Lost, to_json

_MAX_CHARS = 100_000_000
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, deque)}
_BASES: tuple[Any, ...] = (str, int, float, list, tuple, set)


class Encoder:
    """For a single value. With `kept`, what has no lasting form is put there instead of being lost."""

    def __init__(self, kept: list[Any] | None = None) -> None:
        self._kept = kept
        self._seen: dict[int, tuple[Any, Any, int]] = {}
        self._chars = 0
        self.met_lost = False

    def encode(self, value: Any) -> Any:
        try:
            return self._encode(value, 0)
        except Exception:  # it holds itself, is huge, or ran code that failed
            return self._keep(value) or {"$": "lost", "shown": to_json(value), "fields": {}}

    def _encode(self, value: Any, depth: int) -> Any:
        kind = type(value)
        self._chars += len(value) + 3 if kind is str else 5
        if kind is str or kind is bool or value is None:
            return value
        if kind is int:
            return value if value.bit_length() < 64 else {"$": "int", "hex": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"$": "float", "text": str(value)}
        if id(value) in self._seen:  # a plan can double a value at every task by naming it twice
            _, plain, chars = self._seen[id(value)]
            self._chars += chars
        else:
            before, plain = self._chars, self._composite(value, depth + 1)
            self._seen[id(value)] = (value, plain, self._chars - before)
        if self._chars > _MAX_CHARS or depth > MAX_DEPTH:
            raise OverflowError
        return plain

    def _composite(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is list:
            return [self._encode(each, depth) for each in value]
        if kind is dict:
            if "$" not in value and all(type(key) is str for key in value):
                return {key: self._encode(each, depth) for key, each in value.items()}
            return {
                "$": "dict",
                "items": [[self._encode(each, depth) for each in pair] for pair in value.items()],
            }
        if kind in _COLLECTIONS.values():
            return {"$": kind.__name__, "items": self._composite(list(value), depth)}
        if kind is bytes:
            return {"$": "bytes", "base64": self._encode(base64.b64encode(value).decode(), depth)}
        if (fields := _state_of(value)) is not None:
            record = {"$": "record", "class": name_class(kind), "fields": self._composite(fields, depth)}
            return record | {
                name: self._encode(each, depth) for name, each in _rest_of(value, fields).items() if each
            }
        if isinstance(value, Enum):
            return {"$": "enum", "class": name_class(kind), "value": self._encode(value.value, depth)}
        self.met_lost |= kind is Lost
        return self._keep(value) or self._foreign(value, depth)

    def _keep(self, value: Any) -> dict[str, Any] | None:
        if self._kept is None:
            return None
        self._kept.append(value)
        return {"$": "kept", "index": len(self._kept) - 1}

    def _foreign(self, value: Any, depth: int) -> Any:
        for base in _BASES:
            if isinstance(value, base):
                return self._encode(base(value), depth)
        if isinstance(value, Mapping):
            return self._encode(dict(value), depth)
        if type(value) is datetime and isinstance(zone := value.tzinfo, ZoneInfo):
            return {"$": "zoned", "time": value.isoformat(), "zone": zone.key}
        kind: Any = type(value)
        with suppress(Exception):  # dates, decimals, paths, URLs and the like; a secret fails the comparison
            adapter = _adapter(kind)
            if adapter and adapter.validate_python(plain := adapter.dump_python(value, mode="json")) == value:
                return {"$": "scalar", "class": name_class(kind), "value": plain}
        attributes = {} if callable(value) else getattr(value, "__dict__", {})
        fields = {
            name: each
            for name, each in attributes.items()
            if not name.startswith("_") and isinstance(each, str | int | float | None)
        }
        return {"$": "lost", "shown": to_json(value), "fields": self._composite(fields, depth)}


def decode(plain: Any, classes: Classes, kept: list[Any] | None = None) -> Any:
    """A record whose class is gone comes back as a dict, and any other such value as its JSON form."""

    def read(plain: Any) -> Any:
        if isinstance(plain, list):
            return [read(each) for each in plain]
        if not isinstance(plain, dict):
            return plain
        match plain.get("$"):
            case None:
                return {key: read(each) for key, each in plain.items()}
            case "int":
                return int(plain["hex"], 16)
            case "float":
                return float(plain["text"])
            case "bytes":
                return base64.b64decode(plain["base64"])
            case "dict":
                return dict(read(plain["items"]))
            case "record":
                build = partial(_record, hidden=read(plain.get("hidden", {})), unset=plain.get("unset", ()))
                return _rebuilt(build, classes.find(plain["class"]), read(plain["fields"]))
            case "zoned":
                return datetime.fromisoformat(plain["time"]).astimezone(ZoneInfo(plain["zone"]))
            case "enum" | "scalar":
                return _rebuilt(_scalar, classes.find(plain["class"]), read(plain["value"]))
            case "kept" if kept is not None:
                return kept[plain["index"]]
            case "lost":
                return Lost(plain["shown"], read(plain["fields"]))
            case tag:
                return _COLLECTIONS[tag](read(plain["items"]))

    return read(plain)


def holds_lost(value: Any) -> bool:
    (encoder := Encoder([])).encode(value)
    return encoder.met_lost


def _state_of(value: Any) -> dict[str, Any] | None:
    if isinstance(value, BaseModel):
        return {name: getattr(value, name) for name in type(value).model_fields} | (value.model_extra or {})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return dict(vars(value)) if type(value) is SimpleNamespace else None


def _rest_of(record: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """What a record holds besides its fields, and which of those were left to their defaults."""
    if isinstance(record, BaseModel):
        return {
            "hidden": record.__pydantic_private__,
            "unset": sorted(fields.keys() - record.model_fields_set),
        }
    return {
        "hidden": {name: each for name, each in getattr(record, "__dict__", {}).items() if name not in fields}
    }


def _rebuilt(build: Callable[[Any, Any], Any], kind: type | None, plain: Any) -> Any:
    with suppress(Exception):
        return plain if kind is None else build(kind, plain)
    return plain


def _record(kind: Any, fields: dict[str, Any], hidden: dict[str, Any], unset: Iterable[str]) -> Any:
    """Validators and `__post_init__` have run once, and might change the value if they ran again."""
    if issubclass(kind, BaseModel):
        model = kind.model_construct(fields.keys() - set(unset), **fields)
        for name, each in hidden.items():
            model.__pydantic_private__[name] = each
        return model
    if dataclasses.is_dataclass(kind):
        record = object.__new__(kind)  # type: ignore[arg-type]
        for name, each in (fields | hidden).items():
            object.__setattr__(record, name, each)
        return record
    return kind(**fields) if kind is SimpleNamespace or issubclass(kind, tuple) else fields


def _scalar(kind: Any, plain: Any) -> Any:
    if isinstance(kind, EnumType):
        return kind(plain)
    return adapter.validate_python(plain) if (adapter := _adapter(kind)) else plain


@lru_cache(maxsize=256)
def _adapter(kind: type) -> TypeAdapter[Any] | None:
    with suppress(Exception):
        return TypeAdapter(kind)
    return None
