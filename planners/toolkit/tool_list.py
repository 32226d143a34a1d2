"""Tools as a prompt lists them: signatures, which take far fewer tokens than their JSON schemas."""

import json
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any
from weakref import WeakKeyDictionary

from fanjoin.kernel.tools.schemas import CLASS_TITLE, Schema, name_in, target_of
from fanjoin.kernel.tools.tool import AnyTool
from fanjoin.kernel.values.convert import to_json

_LONG_TYPE = 200
_CONSTRAINTS = (
    "format",
    "pattern",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "uniqueItems",
    "contains",
    "multipleOf",
    "minProperties",
    "maxProperties",
    "dependentRequired",
    "dependentSchemas",
    "contentEncoding",
    "contentMediaType",
    "not",
    "if",
    "then",
    "else",
    "examples",
    "example",
    "deprecated",
)

_described: WeakKeyDictionary[AnyTool, str] = WeakKeyDictionary()  # every run lists its tools


def describe_tools(tools: Iterable[AnyTool]) -> str:
    entries = [_described.get(each) or _described.setdefault(each, _describe_tool(each)) for each in tools]
    return "Tools:\n" + ("\n".join(entries) or "(none)")


def with_result_type(tool: AnyTool) -> AnyTool:
    """The tool as it is offered for native calls in plans. No provider's format has a place for that type."""
    if not tool.returns:
        return tool
    offered = copy(tool)
    returns, *definitions = _result_type(tool)
    offered.description = "\n".join([tool.description, f"Returns: {returns}", *definitions]).lstrip()
    return offered


def _describe_tool(tool: AnyTool) -> str:
    schema, types = tool.schema, _Types(tool.schema)
    properties = _properties(schema)
    parameters = [types.field(name, each, schema) for name, each in properties.items()]
    returns, *result_types = _result_type(tool) if tool.returns else [""]
    lines = [
        f"{tool.name}({', '.join([*parameters, *types.other_fields(schema)])}){returns and f' -> {returns}'}",
        *tool.description.splitlines(),
    ]
    if schema.get("description", "") not in tool.description:
        lines += schema["description"].splitlines()
    lines += [f"{name}: {note}" for name, each in properties.items() if (note := _note(each))]
    lines += [_constraints(schema), *dict.fromkeys([*types.definitions(), *result_types])]
    if tool.effect == "write":
        lines.append("Has a side effect.")
    return "\n  ".join(line for line in lines if line.strip())


def _result_type(tool: AnyTool) -> list[str]:
    """The type, and then the definitions that it needs."""
    types = _Types(tool.returns)
    return [types.noted(tool.returns), *types.definitions()]


class _Types:
    """The types of one JSON schema, in a fraction of its tokens.

    A definition is written out where it is used, or is named if it holds itself, or is long and used again.
    """

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._written: dict[str, str | None] = {}
        """By reference. `None` while it is being written."""
        self._named: dict[str, None] = {}

    def definitions(self) -> list[str]:
        return [f"{name_in(ref)} = {self._written[ref]}" for ref in self._named]

    def field(self, name: str, schema: Schema, owner: Schema) -> str:
        if "default" in schema:
            return f"{name}: {self._type(schema)} = {_json(schema['default'])}"
        return f"{name}{'?' * (name not in owner.get('required', ()))}: {self._type(schema)}"

    def other_fields(self, schema: Schema) -> list[str]:
        patterns = schema.get("patternProperties", {}).items()
        fields = [f"/{pattern}/: {self.noted(each)}" for pattern, each in patterns]
        if rest := _part(schema, "additionalProperties"):
            fields.append(f"...: {self.noted(rest)}")
        return fields

    def noted(self, schema: Any) -> str:
        return _with_note(self._type(schema), schema)

    def _type(self, schema: Any) -> str:
        if not isinstance(schema, Mapping):
            return "any"
        if "enum" in schema or "const" in schema:
            return " | ".join(map(_json, schema.get("enum", [schema.get("const")])))
        parts = [self._definition(schema["$ref"])] if "$ref" in schema else []
        parts += map(self.noted, schema.get("allOf", ()))
        parts += [" | ".join(map(self.noted, schema[key])) for key in ("anyOf", "oneOf") if key in schema]
        if not parts or schema.keys() & {"properties", "items"}:
            parts.insert(0, self._own_type(schema))
        kind = " & ".join(f"({each})" if len(parts) > 1 and " | " in each else each for each in parts)
        return f"{kind} ({constraints})" if (constraints := _constraints(schema)) else kind

    def _own_type(self, schema: Schema) -> str:
        if _is_class(schema):
            return str(schema["title"]).removeprefix(CLASS_TITLE)
        implied = (
            "object"
            if "properties" in schema
            else "array"
            if schema.keys() & {"items", "prefixItems"}
            else ""
        )
        if not (kinds := schema.get("type", implied)):
            return f"{{{', '.join(schema['required'])}}}" if schema.get("required") else "any"
        writers = {"object": self._object, "array": self._array}
        return " | ".join(
            writers[kind](schema) if kind in writers else kind
            for kind in ([kinds] if isinstance(kinds, str) else kinds)
        )

    def _object(self, schema: Schema) -> str:
        fields = [
            _with_note(self.field(name, each, schema), each) for name, each in _properties(schema).items()
        ]
        if fields or "patternProperties" in schema:
            return "{" + ", ".join([*fields, *self.other_fields(schema)]) + "}"
        keys, values = _part(schema, "propertyNames"), _part(schema, "additionalProperties")
        key = self.noted({"type": "string", **keys})
        return f"dict[{key}, {self.noted(values)}]" if keys or values else "object"

    def _array(self, schema: Schema) -> str:
        items = schema.get("items")
        if not isinstance(prefix := schema.get("prefixItems", items), list):
            return f"list[{self.noted(items)}]"
        rest = [f"...{self.noted(items)}"] if isinstance(items, Mapping) else []
        return "[" + ", ".join([*map(self.noted, prefix), *rest]) + "]"

    def _definition(self, ref: str) -> str:
        if (target := target_of(ref, self._root)) is None:
            return name_in(ref)
        if ref not in self._written:
            self._written[ref] = None
            self._written[ref] = self.noted(target)
        elif (written := self._written[ref]) is None or len(written) > _LONG_TYPE:
            self._named[ref] = None
        return name_in(ref) if ref in self._named else str(self._written[ref])


def _is_class(schema: Schema) -> bool:
    return str(schema.get("title")).startswith(CLASS_TITLE)


def _note(schema: Any) -> str:
    return str(schema.get("description", "")) if isinstance(schema, Mapping) else ""


def _with_note(text: str, schema: Any) -> str:
    return f"{text} ({' '.join(note.split())})" if (note := _note(schema)) else text


def _constraints(schema: Schema) -> str:
    found = ((name, schema[name]) for name in _CONSTRAINTS if name in schema)
    return ", ".join(f"{name} {each if isinstance(each, str) else _json(each)}" for name, each in found)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=to_json)


def _properties(schema: Schema) -> dict[str, Schema]:
    return {name: _part(schema["properties"], name) for name in schema.get("properties", ())}


def _part(holder: Schema, key: str) -> Schema:
    """A schema may also be just true or false."""
    return part if isinstance(part := holder.get(key), Mapping) else {}
