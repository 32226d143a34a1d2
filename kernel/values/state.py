"""What a value holds at one moment, so that work on it can be reused until it changes.

A value's id does not tell: a tool can change a list in place, and validation copies a list that has not
changed. So the value is read each time, but by pickle's C code, which is many times faster than writing it
out. The pickle is only hashed. It is never stored or loaded.
"""

import dataclasses
import hashlib
import pickle
from collections import deque
from collections.abc import Mapping, Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from fanjoin.kernel.values.attachment import Attachment
from fanjoin.kernel.values.foreign import Rows, is_foreign, native
from fanjoin.kernel.values.table_hash import pickle_hash

MAX_STORED_CHARS = 100_000_000
_MANY_ITEMS = 32
_FEW_CHARS = 200
_IMMUTABLE = frozenset({date, datetime, time, timedelta, Decimal, UUID, Attachment})


@dataclasses.dataclass(frozen=True, slots=True)
class State:
    """A key that is equal for two values only if they hold the same data and the very same objects."""

    hash: bytes
    objects: list[Any] = dataclasses.field(compare=False)
    """All that is not built-in data. Holding them keeps their ids from being used again."""


def state_of(value: object) -> State | None:
    """`None` if the value holds itself, is huge, or cannot be read."""
    return _state(value, _StatePickler)


def content_of(value: object) -> State | None:
    """Like `state_of`, but the same for a copy. `None` also if it holds an object that may change unseen."""
    return _state(value, _ContentPickler)


def _state(value: object, kind: "type[_StatePickler]") -> State | None:
    pickler = kind(file := _Hashing())
    try:
        pickler.dump(value)
    except Exception:
        return None
    return State(file.hash.digest(), pickler.objects)


def is_bulky(value: Any) -> bool:
    """Whether taking its state is likely to cost less than writing it out again."""
    if isinstance(value, list | tuple | dict | set | frozenset):
        return len(value) >= _MANY_ITEMS
    if _model_fields(value.__class__) is not None:
        return not all(map(_is_slight, vars(value).values())) or bool(value.__pydantic_extra__)
    if isinstance(rows := native(value), Rows):
        return len(rows) >= _MANY_ITEMS and not rows.is_huge  # of which only the first rows are written
    return isinstance(value, bytes)


def _is_slight(value: object) -> bool:
    return len(value) < _FEW_CHARS if type(value) is str else value is None or isinstance(value, int | float)


@lru_cache(maxsize=256)
def _model_fields(kind: type) -> tuple[str, ...] | None:
    """`None` unless it is a model. Pydantic is too slow to be asked for each row of a table."""
    return tuple(kind.model_fields) if issubclass(kind, BaseModel) else None


@lru_cache(maxsize=256)
def is_record(kind: type) -> bool:
    if issubclass(kind, Attachment):
        return False
    return issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind) or kind is SimpleNamespace


def is_root_model(kind: type) -> bool:
    # Importing `RootModel` itself would add a tenth to the time that fanjoin takes to import.
    return issubclass(kind, BaseModel) and kind.__pydantic_root_model__


def record_fields(value: Any) -> dict[str, Any] | None:
    """All the fields of a record, excluded ones too, or `None` for any other value."""
    if (declared := _model_fields(value.__class__)) is not None:
        held = vars(value)  # one that was stored before its class gained a field may lack that field
        return {name: held[name] for name in declared if name in held} | (value.model_extra or {})
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Attachment):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return dict(vars(value)) if type(value) is SimpleNamespace else None


def record_extras(record: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """What a record holds besides its fields, and which of those were left to their defaults."""
    if isinstance(record, BaseModel):
        return {
            "hidden": record.__pydantic_private__,
            "unset": sorted(fields.keys() - record.model_fields_set),
        }
    return {
        "hidden": {name: each for name, each in getattr(record, "__dict__", {}).items() if name not in fields}
    }


def plain_attributes(value: object) -> dict[str, Any]:
    """The public text and numbers of an object that is no record."""
    attributes = {} if callable(value) else getattr(value, "__dict__", {})
    return {
        name: each
        for name, each in attributes.items()
        if not name.startswith("_") and isinstance(each, str | int | float | None)
    }


class _Hashing:
    """A file that keeps only the hash of what is written to it."""

    def __init__(self) -> None:
        self.hash, self._length = hashlib.sha256(), 0

    def write(self, data: Any) -> None:
        self._length += len(data)
        if self._length > MAX_STORED_CHARS:  # a plan can double a value at every task by naming it twice
            raise OverflowError
        self.hash.update(data)


class _StatePickler(pickle.Pickler):
    """A pickler that takes an object for its id and its data, and runs none of the object's pickling code."""

    def __init__(self, file: _Hashing) -> None:
        super().__init__(file, protocol=5)
        self.fast = True  # no memo: it takes most of the time, and would tell a copy from its original
        self.objects: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:  # the callable that is named below
            return NotImplemented
        self.objects.append(value)
        return tuple, (id(value), _data(value))


class _ContentPickler(_StatePickler):
    """A pickler that takes a record for its class and its data."""

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        self.objects.append(kind := value.__class__)
        if is_record(kind) or isinstance(value, Enum):
            return tuple, (id(kind), _content(value))
        if kind in _IMMUTABLE:
            return tuple, (id(kind), str(value))
        raise TypeError(kind)


def _content(record: Any) -> object:
    if _model_fields(record.__class__) is None:
        return _data(record)
    return record.__dict__, record.__pydantic_extra__, record.__pydantic_private__


def _foreign_data(value: Any) -> object:
    if not isinstance(read := native(value), Rows):
        return dict(read) if isinstance(read, dict) else repr(read)
    pickled = read.stored_hash or (read is not value and pickle_hash(value))
    return pickled or (read.head() if read.is_huge else list(read))


def _data(value: Any) -> object:
    if (names := _model_fields(value.__class__)) is not None:
        held = value.__dict__  # it may also hold cached properties, which are no change to the model
        own = held if tuple(held) == names else {name: held[name] for name in names if name in held}
        return (
            own,
            value.__pydantic_extra__,
            value.__pydantic_private__,
            sorted(value.__pydantic_fields_set__),
        )
    if (fields := record_fields(value)) is not None:
        return fields, record_extras(value, fields)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    if is_foreign(value):
        return _foreign_data(value)
    if isinstance(value, list | tuple | deque | Set):
        return list(value)
    return str(value), plain_attributes(value)
