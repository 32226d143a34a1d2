"""A tool's JSON schema, within what providers take. No I/O."""

from typing import Any

from fanjoin.kernel.tools.schemas import COMBINERS, Schema, flattened, with_definitions

_NOT_AT_ROOT = {*COMBINERS, "not", "enum", "const", "if", "then", "else"}


def tool_schema(schema: Schema) -> dict[str, Any]:
    """A tool's parameters as one plain object, since providers refuse a request with any other root.

    It allows all that the schema does. A `Tool` has merged its alternatives already, but a hook or a direct
    caller may offer any `ToolSpec`.
    """
    if not schema.keys() & _NOT_AT_ROOT:
        return {"properties": {}, **schema, "type": "object"}
    whole = with_definitions(schema)
    for key in whole.keys() & {"anyOf", "oneOf"}:  # arguments are never null
        whole[key] = [each for each in whole[key] if each != {"type": "null"}]
    flat, forms = flattened(whole)
    if forms:
        flat["description"] = f"{flat.get('description', '')} Give {' or '.join(forms)}.".lstrip()
    return {key: each for key, each in flat.items() if key not in _NOT_AT_ROOT} | {"type": "object"}
