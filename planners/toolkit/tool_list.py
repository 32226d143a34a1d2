"""Tools as a prompt lists them: signatures, which take far fewer tokens than their JSON schemas."""

import json
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any
from weakref import WeakKeyDictionary

from fanjoin.kernel.tools.tool import AnyTool

_MAX_SCHEMA_DEPTH = 5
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
    offered.description = f"{tool.description}\nReturns: {_type(tool.returns, tool.returns, 0)}".lstrip()
    return offered


def _describe_tool(tool: AnyTool) -> str:
    properties = _properties(tool.schema)
    parameters = []
    for name, schema in properties.items():
        optional = name not in tool.schema.get("required", ()) and "default" not in schema
        default = f" = {json.dumps(schema['default'], ensure_ascii=False)}" if "default" in schema else ""
        parameters.append(f"{name}{'?' * optional}: {_type(schema, tool.schema, 0)}{default}")
    returns = f" -> {_type(tool.returns, tool.returns, 0)}" if tool.returns else ""
    lines = [f"{tool.name}({', '.join(parameters)}){returns}", *tool.description.splitlines()]
    lines += [
        f"{name}: {schema['description']}" for name, schema in properties.items() if "description" in schema
    ]
    if tool.effect == "write":
        lines.append("Has a side effect.")
    return "\n  ".join(line for line in lines if line.strip())


def _type(schema: Any, root: Mapping[str, Any], depth: int) -> str:
    """A JSON schema in a fraction of its tokens."""
    if not isinstance(schema, Mapping) or depth > _MAX_SCHEMA_DEPTH:
        return "any"
    if "$ref" in schema:
        definitions = {**root.get("definitions", {}), **root.get("$defs", {})}
        return _type(definitions.get(schema["$ref"].rpartition("/")[2]), root, depth + 1)
    if "enum" in schema or "const" in schema:
        return " | ".join(
            json.dumps(each, ensure_ascii=False) for each in schema.get("enum", [schema.get("const")])
        )
    if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return (" & " if "allOf" in schema else " | ").join(_type(each, root, depth) for each in choices)

    kind = schema.get("type", "any")
    if properties := _properties(schema):
        kind = (
            "{"
            + ", ".join(_member(name, each, schema, root, depth) for name, each in properties.items())
            + "}"
        )
    elif "prefixItems" in schema:
        kind = "[" + ", ".join(_type(each, root, depth + 1) for each in schema["prefixItems"]) + "]"
    elif kind == "array":
        kind = f"list[{_type(schema.get('items'), root, depth + 1)}]"
    elif isinstance(kind, list):
        kind = " | ".join(kind)
    constraints = ", ".join(f"{name} {schema[name]}" for name in _CONSTRAINTS if name in schema)
    return f"{kind} ({constraints})" if constraints else str(kind)


def _member(name: str, schema: Any, owner: Mapping[str, Any], root: Mapping[str, Any], depth: int) -> str:
    note = f" ({schema['description']})" if "description" in schema else ""
    return f"{name}{'?' * (name not in owner.get('required', ()))}: {_type(schema, root, depth + 1)}{note}"


def _properties(schema: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    return {
        name: each if isinstance(each, Mapping) else {} for name, each in schema.get("properties", {}).items()
    }
