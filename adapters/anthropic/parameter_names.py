"""Stand-ins for the names of parameters that Anthropic refuses, such as `शब्द` or `filter[id]`. No I/O."""

import json
import re
from collections.abc import Mapping
from typing import Any

from fanjoin.adapters.http.conversation import wire_name

_ALLOWED = re.compile(r"[A-Za-z0-9_.-]{1,64}")


def wire_key(name: str) -> str:
    return name if _ALLOWED.fullmatch(name) else wire_name(name)


def real_names(schema: Mapping[str, Any]) -> dict[str, str]:
    """By stand-in, for the parameters that need one."""
    return {key: name for name in schema["properties"] if (key := wire_key(name)) != name}


def with_wire_keys(schema: dict[str, Any]) -> dict[str, Any]:
    """Each real name becomes its parameter's title, as it may be all that tells the meaning."""
    if not (names := real_names(schema)):
        return schema
    properties = {wire_key(name): each for name, each in schema["properties"].items()}
    for key, name in names.items():
        properties[key] = {**(properties[key] if isinstance(properties[key], Mapping) else {}), "title": name}
    return {**schema, "properties": properties, "required": list(map(wire_key, schema.get("required", ())))}


def with_real_names(arguments: str, names: Mapping[str, str]) -> str:
    """A call's JSON, otherwise as it was written, since its backslashes have yet to be judged."""
    for key, name in names.items():
        arguments = arguments.replace(f'"{key}"', json.dumps(name, ensure_ascii=False))
    return arguments
