"""A tool's JSON schema, within what providers take. No I/O."""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

_COMBINERS = ("allOf", "anyOf", "oneOf")
_NOT_AT_ROOT = (*_COMBINERS, "$ref", "not", "enum", "const", "if", "then", "else")
_INTO_A_COMBINER = re.compile(r'("\$ref": "#/)(allOf|anyOf|oneOf)/(\d+)')

_Merged = tuple[dict[str, Any], list[str], list[str]]
"""The properties of a schema's branches, those that are always required, and a sentence on each choice."""


def tool_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A tool's parameters as one plain object, since providers refuse a request with any other root.

    It allows all that the schema does. Its description says which parameters go together.
    """
    if not schema.keys() & _NOT_AT_ROOT:
        return {"properties": {}, **schema, "type": "object"}
    properties, required, forms = _merged(schema, schema, frozenset())
    plain = {key: value for key, value in schema.items() if key not in _NOT_AT_ROOT}
    plain |= {"type": "object", "properties": properties, "required": required}
    if forms:
        plain["description"] = " ".join([*filter(None, [schema.get("description")]), *forms])
    # What a `$ref` points to must stay in the schema.
    text, moved = _INTO_A_COMBINER.subn(r"\1$defs/\2_\3", json.dumps([plain, schema]))
    if moved:
        plain, schema = json.loads(text)
        branches = {f"{key}_{at}": each for key in _COMBINERS for at, each in enumerate(schema.get(key, ()))}
        plain["$defs"] = plain.get("$defs", {}) | branches
    return plain


def _merged(schema: Any, root: Mapping[str, Any], followed: frozenset[str]) -> _Merged:
    if not isinstance(schema, Mapping):
        return {}, [], []
    properties, required, forms = dict(schema.get("properties", {})), list(schema.get("required", ())), []
    parts = [_merged(each, root, followed) for each in schema.get("allOf", ())]
    if (pointer := schema.get("$ref")) and pointer not in followed:
        parts.append(_merged(_at(pointer, root), root, followed | {pointer}))
    for key in ("anyOf", "oneOf"):
        branches = [each for each in schema.get(key, ()) if each != {"type": "null"}]
        if choices := [_merged(each, root, followed) for each in branches]:
            parts.append(_either(choices))
    for more, needed, said in parts:
        for name, each in more.items():
            known: Any = properties.get(name)
            # Where both describe a property, the outer schema's keywords allow all that a choice's do.
            properties[name] = {**each, **known} if _are_schemas(known, each) else known or each
        required += needed
        forms += said
    return properties, list(dict.fromkeys(required)), forms


def _either(choices: list[_Merged]) -> _Merged:
    options: dict[str, list[Any]] = {}
    for properties, _, _ in choices:
        for name, each in properties.items():
            if each not in options.setdefault(name, []):
                options[name].append(each)
    always = [name for name in choices[0][1] if all(name in required for _, required, _ in choices)]
    forms = " or ".join(_form(properties, required) for properties, required, _ in choices)
    said = [f"Give {forms}."] if len(choices) > 1 else []
    return (
        {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in options.items()},
        always,
        said + [sentence for _, _, inner in choices for sentence in inner],
    )


def _form(properties: Mapping[str, Any], required: list[str]) -> str:
    """One choice of parameters, such as `(kind="id", id, limit?)`."""
    names = []
    for name in dict.fromkeys([*required, *properties]):
        match properties.get(name):
            case {"const": only} | {"enum": [only]}:
                names.append(f"{name}={json.dumps(only, ensure_ascii=False)}")
            case _:
                names.append(name if name in required else f"{name}?")
    return f"({', '.join(names)})"


def _are_schemas(*values: Any) -> bool:
    return all(isinstance(each, Mapping) for each in values)


def _at(pointer: str, root: Any) -> Any:
    for step in unquote(pointer).split("/")[1:]:
        members = {str(at): each for at, each in enumerate(root)} if isinstance(root, list) else root
        root = members.get(step.replace("~1", "/").replace("~0", "~")) if _are_schemas(members) else None
    return root
