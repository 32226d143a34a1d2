"""Reading JSON schemas: what a reference points to, and the alternatives that a schema allows."""

import json
from collections.abc import Callable, Mapping
from itertools import islice, product
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

CLASS_TITLE = "class "
"""The start of the title of a type that a model cannot write, but can pass on by reference."""

COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
_HOLDERS = ("$defs", "definitions")
_BY_NAME = (*_HOLDERS, "properties", "patternProperties", "schemas")
_DATA = ("default", "const", "enum", "example", "examples")
_MOST_ALTERNATIVES = 200


def target_of(ref: str, root: Schema) -> Any:
    """`None` unless it points into `root`. Nothing is fetched."""
    start, *steps = ref.split("/")
    found: Any = root if start == "#" else None
    for step in (unquote(each).replace("~1", "/").replace("~0", "~") for each in steps):
        if isinstance(found, list):
            found = {str(index): each for index, each in enumerate(found)}
        found = found.get(step) if isinstance(found, Mapping) else None
    return found


def name_in(ref: str) -> str:
    return ref.rpartition("/")[2].lstrip("#") or "Self"


def alternatives(schema: Any, root: Schema, within: tuple[str, ...] = ()) -> list[Schema]:
    """The schemas of which a value must fit one, each without references or combinations at its top.

    They may allow more than `schema` does, so they guide and describe, and do not validate.
    """
    if not isinstance(schema, Mapping):
        return [] if schema is False else [{}]
    found: list[Schema] = [{key: each for key, each in schema.items() if key not in COMBINERS}]
    groups = [alternatives(each, root, within) for each in schema.get("allOf", ())]
    if isinstance(ref := schema.get("$ref"), str) and ref not in within:
        groups.append(alternatives(target_of(ref, root), root, (*within, ref)))
    for choices in filter(None, map(schema.get, ("anyOf", "oneOf"))):
        groups.append([each for choice in choices for each in alternatives(choice, root, within)])
    for group in groups:
        found = [_both(*pair) for pair in islice(product(found, group), _MOST_ALTERNATIVES)]
    return found


def _both(one: Schema, other: Schema) -> Schema:
    both = {**other, **one}
    if "properties" in one and "properties" in other:
        both["properties"] = properties = dict(one["properties"])
        for name, each in other["properties"].items():
            properties[name] = (
                each if properties.get(name, each) == each else {"allOf": [properties[name], each]}
            )
    if "required" in one and "required" in other:
        both["required"] = list(dict.fromkeys([*one["required"], *other["required"]]))
    return both


def with_nulls(schema: Any) -> Any:
    """With OpenAPI's `nullable` in JSON Schema's own words."""

    def rewrite(part: dict[str, Any]) -> dict[str, Any]:
        if part.get("nullable") is not True:
            return part
        del part["nullable"]
        if isinstance(part.get("type"), str) and not part.keys() & {"enum", *COMBINERS}:
            return part | {"type": list(dict.fromkeys([part["type"], "null"]))}
        notes: dict[str, Any] = {key: part.pop(key) for key in ("description", "default") if key in part}
        return {"anyOf": [part, {"type": "null"}], **notes}

    return _rewritten(schema, rewrite)


def offered(schema: Schema) -> dict[str, Any]:
    """A tool's arguments as one object, as providers take them. It has been through `with_definitions`."""
    if not schema.keys() & COMBINERS:
        return dict(schema)
    flat, forms = flattened(schema)
    if forms:
        flat["description"] = f"{flat.get('description', '')}\nGive one of: {'; '.join(forms)}".lstrip()
    return flat


def flattened(schema: Schema) -> tuple[dict[str, Any], list[str]]:
    """One object with the properties of all its alternatives and, if those differ, each of them in words."""
    forms = alternatives(schema, schema) or [{}]
    variants: dict[str, list[Any]] = {}
    for name, each in (pair for form in forms for pair in form.get("properties", {}).items()):
        if each not in variants.setdefault(name, []):
            variants[name].append(each)
    flat = {key: each for key, each in forms[0].items() if all(form.get(key) == each for form in forms)}
    flat["properties"] = {
        name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in variants.items()
    }
    flat["required"] = [
        name
        for name in forms[0].get("required", ())
        if all(name in each.get("required", ()) for each in forms)
    ]
    words = list(dict.fromkeys(_in_words(form, flat) for form in forms))
    return flat, words if len(words) > 1 else []


def choices_of(option: Schema) -> list[Any]:
    return [option["const"]] if "const" in option else list(option.get("enum", ()))


def _in_words(form: Schema, flat: Schema) -> str:
    """What sets one form of the arguments apart from the others."""
    properties, required = form.get("properties", {}), form.get("required", ())
    words = []
    for name in dict.fromkeys([*properties, *required]):
        own = properties.get(name)
        if isinstance(own, Mapping) and len(values := choices_of(own)) == 1:
            words.append(f"{name}={json.dumps(values[0], ensure_ascii=False)}")
        else:
            words.append(name if name in required else f"{name}?")
    note = form.get("description") if "description" not in flat else None
    return f"({', '.join(words)}){f' {note}' if note else ''}"


def with_definitions(schema: Schema) -> dict[str, Any]:
    """Providers follow a reference only into `$defs`, where OpenAPI's point into `components`.

    A reference to nothing, as in a schema that was cut from a larger document, allows anything.
    """
    names: dict[str, str] = {}
    moved: dict[str, Any] = {}

    def rewrite(part: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(ref := part.get("$ref"), str) or not ref.startswith("#/"):
            return part
        if (target := target_of(ref, schema)) is None:
            return {key: each for key, each in part.items() if key != "$ref"} | {
                "title": CLASS_TITLE + name_in(ref)
            }
        if ref.count("/") == 2 and ref.split("/")[1] in _HOLDERS:
            return part
        if ref not in names:
            name = name_in(ref)
            while name in names.values() or name in schema.get("$defs", ()):
                name += "_"
            names[ref] = name
            moved[name] = _rewritten(target, rewrite)
        return part | {"$ref": f"#/$defs/{names[ref]}"}

    own: dict[str, Any] = _rewritten(
        {key: each for key, each in schema.items() if key != "components"}, rewrite
    )
    return own | {"$defs": own.get("$defs", {}) | moved} if moved else own


def _rewritten(schema: Any, rewrite: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    if not isinstance(schema, Mapping):
        return [_rewritten(each, rewrite) for each in schema] if isinstance(schema, list) else schema
    parts = dict(schema)
    for key, part in schema.items():
        if key in _BY_NAME and isinstance(part, Mapping):
            parts[key] = {name: _rewritten(each, rewrite) for name, each in part.items()}
        elif key not in _DATA:
            parts[key] = _rewritten(part, rewrite)
    return rewrite(parts)
