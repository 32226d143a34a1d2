"""An output's JSON schema, within what providers can enforce as they decode. No I/O."""

from collections.abc import Mapping
from typing import Any

_KEPT = ("type", "enum", "const", "title", "description")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")


class _NotStrict(Exception):
    """The signal that a schema has no strict form with the same meaning."""


def with_own_root(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """Inline a root that is only a `$ref`, as a recursive type's is. Providers want an object there."""
    definitions = schema.get("$defs", {})
    root = definitions.get(schema.get("$ref", "").removeprefix("#/$defs/"))
    return {**root, "$defs": definitions} if root else schema


def strict_schema(schema: Mapping[str, Any]) -> dict[str, Any] | None:
    """With every field required and no other allowed, or `None` if that would change its meaning.

    Bounds, patterns and defaults are left out. The prompt has them, and the reply is validated anyway.
    """
    try:
        return _to_strict(schema)
    except _NotStrict:
        return None


def openai_format(schema: Mapping[str, Any]) -> dict[str, Any]:
    strict = strict_schema(schema)
    return {"name": "output", "schema": strict or schema, "strict": strict is not None}


def _to_strict(schema: Any) -> dict[str, Any]:
    if not isinstance(schema, Mapping) or schema.keys() & {
        "allOf",
        "not",
        "prefixItems",
        "patternProperties",
    }:
        raise _NotStrict
    if "$ref" in schema:
        return {"$ref": schema["$ref"]}
    closed = {key: schema[key] for key in _KEPT if key in schema}
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        closed["anyOf"] = [_to_strict(each) for each in choices]
    elif not closed.keys() & {"type", "enum", "const"}:
        raise _NotStrict
    if schema.get("type") == "object":
        if "properties" not in schema or schema.get("additionalProperties"):
            raise _NotStrict
        fields = {name: _to_strict(each) for name, each in schema["properties"].items()}
        closed |= {"properties": fields, "required": list(fields), "additionalProperties": False}
    if schema.get("type") == "array":
        closed["items"] = _to_strict(schema.get("items"))
    if schema.get("format") in _FORMATS:
        closed["format"] = schema["format"]
    if "$defs" in schema:
        closed["$defs"] = {name: _to_strict(each) for name, each in schema["$defs"].items()}
    return closed
