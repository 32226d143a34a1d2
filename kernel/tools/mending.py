"""Mending arguments that are not of the type that a tool asks for, but can mean only one thing.

It goes by the tool's JSON schema, so hints and schemas get the same treatment. A value of an allowed type is
never changed, and one that cannot be mended is left for validation to reject.
"""

import ast
import json
import math
import re
from base64 import b64encode
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

from pydantic_core import SchemaValidator, core_schema

from fanjoin.kernel.errors import Rejected
from fanjoin.kernel.tools.names import known_name
from fanjoin.kernel.tools.schemas import Schema, alternatives, choices_of
from fanjoin.kernel.values.attachment import Attachment
from fanjoin.kernel.values.convert import MAX_DEPTH, TooLarge, as_text, to_json
from fanjoin.kernel.values.foreign import Labelled, NotKept, Row, Rows, native

_MAX_CELLS = 5_000_000
_MAX_LITERAL_CHARS = 10_000
_BASE64 = re.compile(rb"[A-Za-z0-9+/_=\r\n-]*")
"""Bytes of only these characters are taken to be encoded already, as `b64encode` gives them."""
_KINDS = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    tuple: "array",
    dict: "object",
}
_SCALAR_READERS = {
    "integer": SchemaValidator(core_schema.int_schema()).validate_python,
    "number": SchemaValidator(core_schema.float_schema(allow_inf_nan=False)).validate_python,
    "boolean": SchemaValidator(core_schema.bool_schema()).validate_python,
}
"""Pydantic's own, since that is how it reads them for a type hint."""


class Expected:
    """What may stand at one place in the arguments."""

    def __init__(self, schemas: Iterable[Any], root: Schema) -> None:
        self._root = root
        self._options = [each for schema in schemas for each in alternatives(schema, root)]
        kinds = list(map(_kinds_of, self._options))
        self._takes_any = not kinds or not all(kinds)
        self._kinds: set[str] = set().union(*kinds)
        self._objects = [each for each, own in zip(self._options, kinds, strict=True) if "object" in own]
        self._arrays = [each for each, own in zip(self._options, kinds, strict=True) if "array" in own]
        self._texts = [each for each, own in zip(self._options, kinds, strict=True) if "string" in own]
        self._names = {name for each in self._objects for name in each.get("properties", ())}
        self._places = max((len(_prefix_of(each)) for each in self._arrays), default=0)
        self._inner: dict[object, Expected] = {}

    def mend(self, value: Any, written: Any, *, as_json: bool = False, depth: int = 0) -> Any:
        """Give the value, mended.

        Args:
            written: The same with `...` for each part that came from a result, or `None` if none did. A null
                in such a part is missing data, and does not ask for a default.
            as_json: Convert what is not of JSON's types, even where anything is allowed.
        """
        if depth > MAX_DEPTH:
            raise TooLarge
        if not self._takes_any:
            value = self._converted(value)
        elif not as_json:
            return value
        if type(value) is dict:
            return self._mend_fields(value, written, as_json, depth + 1)
        if type(value) in (list, tuple):
            return type(value)(
                self._item(place).mend(each, _within(written, place), as_json=as_json, depth=depth + 1)
                for place, each in enumerate(value)
            )
        if as_json and isinstance(value, bytes) and as_text(value) is None:
            raise Rejected("bad arguments: it takes JSON, and was given bytes that are not text")
        if as_json and isinstance(value, Attachment) and self._texts:  # it would get only the label
            field = "url" if value.url else "base64"
            raise Rejected(f"bad arguments: it takes text, and was given an attachment; pass its .{field}")
        return to_json(value) if as_json else value

    def _mend_fields(self, given: dict[Any, Any], written: Any, as_json: bool, depth: int) -> dict[Any, Any]:
        keys = {self._spelling(key, given): key for key in given}
        value = {name: given[key] for name, key in keys.items()}
        forms = tuple(range(len(self._objects)))
        if len(forms) > 1:
            forms = tuple(form for form in forms if self._may_be(self._objects[form], value)) or forms
        mended = {}
        for name, each in value.items():
            expected, part = self._field(name, forms), _within(written, keys[name])
            is_optional = name in self._names and any(
                name not in self._objects[form].get("required", ()) for form in forms
            )
            # Models write null for what they mean to leave out, as some providers' strict modes demand.
            if not (
                is_optional and part is not ... and native(each) is None and not expected._allows("null")
            ):
                mended[name] = expected.mend(each, part, as_json=as_json, depth=depth)
        return mended

    def _spelling(self, name: Any, given: Mapping[Any, Any]) -> Any:
        known = isinstance(name, str) and self._names and known_name(name, self._names)
        return known if known and known not in given else name

    def _may_be(self, form: Schema, value: Mapping[Any, Any]) -> bool:
        """Whether it has the form's required fields, and its tags."""
        return all(name in value for name in form.get("required", ())) and all(
            value[name] in choices
            for name, each in form.get("properties", {}).items()
            if type(value.get(name)) is str and isinstance(each, Mapping) and (choices := choices_of(each))
        )

    def _field(self, name: Any, forms: tuple[int, ...]) -> "Expected":
        is_by_name = name in self._names or any("patternProperties" in each for each in self._objects)
        if (key := (name if is_by_name else None, forms)) in self._inner:
            return self._inner[key]
        owners = [self._objects[form] for form in forms if not self._takes_any]
        declared = [each["properties"][name] for each in owners if name in each.get("properties", ())]
        found = Expected(declared or [_undeclared(each, str(name)) for each in owners], self._root)
        if name in self._names or not is_by_name:  # a model's own keys must not fill the memory
            self._inner[key] = found
        return found

    def _item(self, place: int) -> "Expected":
        if (place := min(place, self._places)) not in self._inner:
            schemas = [_item_of(each, place) for each in self._arrays if not self._takes_any]
            self._inner[place] = Expected(schemas, self._root)
        return self._inner[place]

    def _allows(self, kind: str | None) -> bool:
        return self._takes_any or kind in self._kinds or (kind == "integer" and "number" in self._kinds)

    def _converted(self, value: Any) -> Any:
        if type(value) not in _KINDS:
            value = self._from_object(value)
        kind = _KINDS.get(type(value))
        if kind == "string":
            if (text := self._as_text(value)) is not None:
                return text
            with suppress(ValueError):
                if self._allows(_KINDS.get(type(read := parsed(value)))):
                    return read
        elif self._allows(kind) or kind not in ("integer", "number"):
            return value
        elif self._texts and not (kind == "number" and value.is_integer() and "integer" in self._kinds):
            return str(value)
        for wanted, reader in _SCALAR_READERS.items():
            with suppress(ValueError):
                if wanted in self._kinds:
                    return reader(value)
        return value

    def _from_object(self, given: Any) -> Any:
        """What a reference has brought, in JSON's types, if the tool asks for one of those."""
        value = native(given)
        if isinstance(value, Rows):
            return _all_of(value) if self._arrays else given
        if isinstance(value, Row | Labelled):
            return list(value.values()) if self._arrays and not self._objects else dict(value)
        if isinstance(value, Decimal | Fraction) and not self._texts and math.isfinite(value):
            return int(value) if value == int(value) else float(value)
        if isinstance(value, bytes) and any(map(_is_base64, self._texts)) and not _BASE64.fullmatch(value):
            return b64encode(value).decode()
        if isinstance(value, Attachment) and value.base64:
            if any(map(_is_base64, self._texts)):
                return value.base64
            if any(each.get("format") == "binary" for each in self._texts):
                return value.data
        if (
            isinstance(value, date | time | UUID)
            and self._texts
            and all("format" not in each for each in self._texts)
        ):
            return to_json(value)
        return given if isinstance(value, date | timedelta) and isinstance(given, type(value)) else value

    def _as_text(self, text: str) -> str | None:
        """The text if it is allowed, or else the one choice that differs from it only in case."""
        choices = list(map(choices_of, self._texts))
        if not all(choices) or any(text in each for each in choices):
            return text
        alike = {
            each
            for own in choices
            for each in own
            if str(each).casefold() == text.casefold() and type(each) is str
        }
        return alike.pop() if len(alike) == 1 else None


def _within(written: Any, key: Any) -> Any:
    with suppress(LookupError):
        return written[key] if type(written) in (dict, list, tuple) else written
    return None


def _kinds_of(option: Schema) -> set[str]:
    """Empty if it allows any."""
    if kind := option.get("type"):
        return {kind} if isinstance(kind, str) else set(kind)
    if choices := choices_of(option):
        return {_KINDS.get(type(each), "") for each in choices}
    return {"object"} if "properties" in option else {"array"} if "items" in option else set()


def _undeclared(owner: Schema, name: str) -> Any:
    matching = [
        each for pattern, each in owner.get("patternProperties", {}).items() if re.search(pattern, name)
    ]
    return {"allOf": matching} if matching else owner.get("additionalProperties", True)


def _prefix_of(array: Schema) -> list[Any]:
    return items if isinstance(items := array.get("prefixItems", array.get("items")), list) else []


def _item_of(array: Schema, place: int) -> Any:
    return prefix[place] if place < len(prefix := _prefix_of(array)) else array.get("items", True)


def _is_base64(option: Schema) -> bool:
    return option.get("contentEncoding") == "base64" or option.get("format") in ("byte", "base64")


def _all_of(rows: Rows) -> list[Any]:
    if rows.cells > _MAX_CELLS:
        raise Rejected(
            f"bad arguments: a table of over {_MAX_CELLS:,} cells is too large for a list; slice it"
        )
    try:
        return list(rows)
    except NotKept as error:
        raise Rejected(f"it needs a table, and {error}") from None


def parsed(text: str) -> Any:
    """JSON or, where no backslash can be misread, the same as Python writes it. Raises `ValueError`."""
    with suppress(SyntaxError, TypeError, RecursionError, MemoryError):
        with suppress(json.JSONDecodeError):
            return json.loads(
                text, object_pairs_hook=_without_repeats, parse_constant=_finite, parse_float=_finite
            )
        if (
            "\\" not in text
            and len(text) <= _MAX_LITERAL_CHARS
            and text.strip().startswith(("[", "{", "None"))
        ):
            return _literal(text.strip())
    raise ValueError("it is no JSON")


def _literal(text: str) -> Any:
    tree = ast.parse(text, mode="eval")
    for each in ast.walk(tree):
        if isinstance(each, ast.Dict):
            _without_repeats([(ast.literal_eval(key), None) for key in each.keys if key])
    return ast.literal_eval(tree)


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key has two values")
    return fields


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("JSON has no such number")
    return number
