"""Any Python value as JSON, as text and as a digest, for prompts, traces and paths."""

import dataclasses
import hashlib
import json
import math
import re
from collections import deque
from collections.abc import Mapping, Set
from contextlib import suppress
from copy import deepcopy
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, NamedTuple

from pydantic import BaseModel

from fanjoin.kernel.values.attachment import Attachment, dumps_labels
from fanjoin.kernel.values.fingerprint import fingerprint
from fanjoin.kernel.values.foreign import Rows, is_foreign, native
from fanjoin.kernel.values.memo import View, current
from fanjoin.kernel.values.state import State, is_bulky, is_root_model, record_fields, state_of
from fanjoin.kernel.values.table_hash import table_hash

MAX_CHARS = 5_000_000
MAX_DEPTH = 100

_WORTH_REUSING = 10_000
_FEW_BYTES = 1000
_COUNT_MARK = re.compile(r"\.\.\. shortened: [\d,]+ of [\d,]+ items")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_CONTROL = re.compile(rb"[\x00-\x06\x0e-\x1a]")  # which no text has, not even a terminal's


def _spelt_out(value: object) -> str:
    """Stored digests are of this text, so it must not change."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


encode_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=_spelt_out).encode
encode_sorted = json.JSONEncoder(sort_keys=True, check_circular=False, default=_spelt_out).encode

_Converted = dict[State, tuple[Any, int]]
Seen = dict[int, tuple[Any, Any, int]]


class Style(NamedTuple):
    """How to convert what JSON has no form for."""

    keeps: tuple[type, ...] = ()
    """The types that are left as they are, instead of becoming text."""
    is_whole: bool = False
    """For a tool's argument: a huge table is refused, not shortened, and a few bytes are spelt out."""
    hashes_tables: bool = False
    """A long table is its first rows and a hash of them all."""
    reads_foreign: bool = True


PLAIN = Style()
EXACT = Style(keeps=(bytes, Decimal, Fraction), hashes_tables=True)
"""For digests and journals, where a note in the place of bytes would lose them."""
_AS_FIRST_RELEASED = EXACT._replace(reads_foreign=False)


class TooLarge(OverflowError):
    """The error of writing out a value whose text would be too long or too deep."""

    def __init__(self) -> None:
        super().__init__(f"too large to write out (over {MAX_CHARS:,} characters or {MAX_DEPTH} levels)")


class Lost:
    """A stand-in for a value that a journal could not store. It is written out as that value was."""

    def __init__(self, shown: Any, fields: Mapping[str, Any]) -> None:
        vars(self).update(fields, _shown=shown)

    def __repr__(self) -> str:
        return to_text(self)


def data_fields(value: object) -> Mapping[Any, Any] | None:
    """The keys or public data fields of a record, or `None` for any other value."""
    if isinstance(value := native(value), Mapping):
        return value
    if view := _view_of(value):
        return view.fields
    names = readable_names(value)
    return None if names is None else {name: getattr(value, name) for name in names}


def readable_names(value: Any) -> list[str] | None:
    """The fields of a record that its class lets a model see, or `None` for any other value."""
    if isinstance(value, BaseModel):
        kind = type(value)
        names = [name for name, field in kind.model_fields.items() if not _excludes(field, value, name)]
        names += [*kind.model_computed_fields, *(value.model_extra or ())]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type | Attachment):
        names = [field.name for field in dataclasses.fields(value)]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        names = list(value._fields)
    elif isinstance(value, SimpleNamespace):
        names = list(vars(value))
    else:
        return None
    return [name for name in names if not name.startswith("_")]


def to_json(value: object, *, whole: bool = False, style: Style = PLAIN) -> Any:
    """`value` in JSON's types. What has no JSON form becomes text; what cannot be, a note that says so.

    With `whole`, raises `TooLarge` instead of giving a note.
    """
    if value is None or type(value) is str or is_small_number(value):
        return value
    if whole:
        return _convert(value, 0, {}, None, style._replace(is_whole=True))[0]
    try:
        return _convert(value, 0, {}, None, style)[0]
    except Exception as error:  # reading a tool's value can run its code
        return f"<{type(value).__name__}: {error if isinstance(error, TooLarge) else 'it cannot be read'}>"


def measured_json(
    value: object,
    depth: int = 0,
    converted: _Converted | None = None,
    seen: Seen | None = None,
    style: Style = PLAIN,
) -> tuple[Any, int]:
    """`to_json(value)`, with the rough length that counts towards `MAX_CHARS`. Raises `TooLarge`.

    Args:
        converted: Takes the large parts, so that another call which is given it need not convert them.
        seen: Takes all the parts, by their ids, for another call that knows them to be unchanged.
    """
    return _convert(value, depth, {} if seen is None else seen, converted, style)


def to_text(value: object, *, whole: bool = False) -> str:
    """Text as it is, and anything else as JSON. With `whole`, raises `TooLarge` instead of giving a note."""
    plain = to_json(value, whole=whole)
    return plain if isinstance(plain, str) else encode_json(plain)


def digest(value: object, style: Style = EXACT) -> str:
    """A name for `value` that is the same in every process."""
    try:
        written = encode_sorted(measured_json(value, style=style)[0]).encode()
    except Exception:  # a note in its place would be the same for every large value
        return digest_unwritten(value)
    return hashlib.blake2b(written, digest_size=16).hexdigest()


def earlier_digest(value: object) -> str:
    """What a journal has for `digest(value)` if it is from when other libraries' values counted as text."""
    return digest(value, _AS_FIRST_RELEASED)


def digest_unwritten(value: object) -> str:
    """The `digest` of a value that cannot be written out."""
    return hashlib.blake2b(fingerprint(value), digest_size=16).hexdigest()


def count_mark(shown: int, length: int, unit: str = "items") -> str:
    """What stands for the rest of a list."""
    return f"... shortened: {shown:,} of {length:,} {unit}"


def has_count_mark(text: str) -> bool:
    return bool(_COUNT_MARK.search(text))


def as_text(data: bytes | bytearray) -> str | None:
    """`None` unless it is text, in UTF-8."""
    with suppress(UnicodeDecodeError):
        return None if _CONTROL.search(data) else data.decode()
    return None


def copy_arguments(args: dict[str, Any]) -> dict[str, Any]:
    """A deep copy. A value that cannot be copied, such as a connection, is shared."""
    copied = dict(args)
    for name, value in args.items():
        with suppress(Exception):
            copies: dict[int, Any] = {}
            copied[name] = deepcopy(value, copies)
            if memo := current.get():
                memo.fix_copies(copies)
    return copied


def _view_of(value: object) -> View | None:
    return memo.view(value) if (memo := current.get()) else None


def _excludes(field: Any, model: BaseModel, name: str) -> bool:
    rule = getattr(field, "exclude_if", None)  # from pydantic 2.12
    return bool(field.exclude or (rule and rule(getattr(model, name))))


def is_small_number(value: Any) -> bool:
    return type(value) in (int, float) and -1e100 < value < 1e100


def _convert(
    value: Any, depth: int, seen: Seen, converted: _Converted | None, style: Style
) -> tuple[Any, int]:
    """Give the JSON form and its rough length.

    A plan can double a value at every task by naming it twice. Each shared part is converted once,
    so the size of such a value is known long before anyone tries to write it out.
    """
    kind = type(value)  # most values are of JSON's own types, which need none of the slower tests
    if kind is str:
        return value, len(value) + 3
    if value is None or kind is bool or (kind is int and -1e100 < value < 1e100):
        return value, 5
    if kind is datetime:  # a table may have one in every row
        return (text := value.isoformat()), len(text)
    if kind is Lost:
        return _convert(vars(value)["_shown"], depth, seen, converted, style)
    is_container = kind is dict or kind is list or kind is tuple
    if not is_container:
        if isinstance(value, Enum):
            return _convert(value.value, depth, seen, converted, style)
        if isinstance(value, int):
            return (int(value), 5) if value.bit_length() < 14_000 else (hex(value), value.bit_length())
        if isinstance(value, float):
            return (float(value) if math.isfinite(value) else str(value)), 5
    if id(value) in seen:
        return seen[id(value)][1:]
    if depth > MAX_DEPTH:
        raise TooLarge

    state = state_of(value) if converted is not None and is_bulky(value) else None
    if converted and state in converted:
        return converted[state]

    plain: Any
    if not style.reads_foreign and is_foreign(value):
        plain = (
            sorted(to_json(list(value)), key=encode_sorted) if isinstance(value, Set) else _opaque_text(value)
        )
        size = len(plain)
    elif not is_container and (read := native(value)) is not value:
        plain, size = _convert(read, depth, seen, converted, style)
    elif not is_container and isinstance(value, Rows):
        plain, size = (
            (value, 2)
            if Rows in style.keeps
            else _convert(_listed(value, style), depth, seen, converted, style)
        )
    elif not is_container and (view := _view_of(value)):
        plain, size = _convert(view.written, depth, seen, converted, style)
    elif (fields := value if kind is dict else None if is_container else data_fields(value)) is not None:
        plain, lengths = {}, {}
        for key, each in fields.items():
            name = key if type(key) is str else key_text(key)
            plain[name], lengths[name] = _convert(each, depth + 1, seen, converted, style)
        size = 2 + sum(map(len, lengths)) + sum(lengths.values())
        if (
            not is_container and isinstance(value, BaseModel) and size <= MAX_CHARS
        ):  # its own serialisers may mask a field
            plain, size = _convert(_dump(value), depth, seen, converted, style)
    elif is_container or isinstance(value, list | tuple | deque | Set):
        plain, size = [], 2
        for each in value:
            item, length = (
                (each, len(each) + 3)
                if type(each) is str
                else _convert(each, depth + 1, seen, converted, style)
            )
            plain.append(item)
            size += length
        if not is_container and isinstance(value, Set):
            plain.sort(key=encode_sorted)
    elif isinstance(value, style.keeps) or (kind is bytearray and bytes in style.keeps):
        plain = bytes(value) if kind is bytearray else value
        size = len(_spelt_out(plain))
    elif style.is_whole and isinstance(value, bytes | bytearray) and len(value) <= _FEW_BYTES:
        size = len(plain := _spelt_out(bytes(value)))
    else:
        plain = _opaque_text(value)
        size = len(plain)
    if size > MAX_CHARS:
        raise TooLarge
    seen[id(value)] = (value, plain, size)  # holding the value keeps its id from being used again
    if converted is not None and state and size >= _WORTH_REUSING:
        converted[state] = (plain, size)
    return plain, size


def _listed(rows: Rows, style: Style) -> list[Any]:
    if style.is_whole and rows.is_huge:
        raise TooLarge
    if style.is_whole or not (rows.is_long if style.hashes_tables else rows.is_huge):
        return list(rows)
    mark = count_mark(len(head := rows.head()), len(rows))
    return [*head, f"{mark} {table_hash(rows)}" if style.hashes_tables else mark]


def key_text(key: object) -> str:
    """Bytes are spelt out, since their notes could be alike."""
    plain = to_json(key, style=EXACT)
    return _spelt_out(plain) if isinstance(plain, (str, *EXACT.keeps)) else encode_json(plain)


def _dump(model: BaseModel) -> Any:
    token = dumps_labels.set(True)
    try:
        dumped = model.model_dump(by_alias=False, warnings=False)
        if (memo := current.get()) and memo.has_view_within(model):
            return _with_views(model, dumped, _dump_uncomputed(model))
        return dumped
    finally:
        dumps_labels.reset(token)


def _dump_uncomputed(model: BaseModel) -> Any:
    return model.model_dump(by_alias=False, warnings=False, round_trip=True)


def _with_views(value: Any, dumped: Any, uncomputed: Any) -> Any:
    """Pydantic knows nothing of views. Put back each model that has one, unless its holder has masked it."""
    if isinstance(value, BaseModel) and _view_of(value):
        return value if uncomputed == _dump_uncomputed(value) else dumped
    value = value.root if is_root_model(type(value)) else value
    if isinstance(dumped, dict) and isinstance(uncomputed, dict):
        held = value if isinstance(value, dict) else record_fields(value) or {}
        return {key: _with_views(held.get(key), each, uncomputed.get(key)) for key, each in dumped.items()}
    lists = (value, dumped, uncomputed)
    if all(isinstance(each, list | tuple) and len(each) == len(value) for each in lists):
        return list(map(_with_views, *lists))
    return dumped


def _opaque_text(value: object) -> str:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes | bytearray):
        return text if (text := as_text(value)) is not None else f"<{len(value):,} bytes that are not text>"
    try:
        return _ADDRESS.sub("", str(value))
    except Exception:
        return f"<{type(value).__name__}>"
