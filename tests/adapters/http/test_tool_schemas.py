"""Providers take only a plain object at the root of a tool's schema."""

from types import SimpleNamespace

import jsonschema
import pytest

from fanjoin.adapters.http.tool_schemas import tool_schema
from support.dialects import ADAPTERS, Wire, parts_of, written

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
BY_ID = {"properties": {"by": {"const": "id"}, "id": NUMBER}, "required": ["by", "id"]}
BY_NAME = {"properties": {"by": {"const": "name"}, "name": TEXT, "limit": NUMBER}, "required": ["by", "name"]}
LOOKUPS = [{"by": "id", "id": 1}, {"by": "name", "name": "Ada"}]


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"anyOf": [BY_ID, BY_NAME]}, LOOKUPS, [{"id": 1}, {"by": "age"}, {"by": "id", "id": "one"}]),
        (
            {"oneOf": [{"$ref": "#/components/A"}, BY_NAME, {"type": "null"}], "components": {"A": BY_ID}},
            LOOKUPS,
            [{}, {"by": "id", "id": "one"}],
        ),
        (
            {"allOf": [BY_ID, {"properties": {"x": TEXT}, "required": ["x"]}]},
            [LOOKUPS[0] | {"x": ""}],
            LOOKUPS,
        ),
        (
            {"properties": {"a": TEXT, "b": TEXT}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            [{"a": ""}, {"b": ""}],
            [{"a": 1}],
        ),
        (
            {"anyOf": [BY_ID, {"properties": {"ids": {"items": {"$ref": "#/anyOf/0/properties/id"}}}}]},
            [{"ids": [1]}],
            [{"ids": ["one"]}],
        ),
        ({"$ref": "#/$defs/A", "$defs": {"A": {"allOf": [{"$ref": "#/$defs/A"}, BY_ID]}}}, LOOKUPS[:1], [{}]),
    ],
)
def test_it_allows_what_the_schema_does_and_still_describes_the_parameters(schema, right, wrong):
    plain = tool_schema(schema)
    assert (plain["type"], plain.keys() & {"anyOf", "oneOf", "allOf", "$ref"}) == ("object", set())
    is_valid = jsonschema.Draft202012Validator(plain).is_valid
    assert (all(map(is_valid, right)), any(map(is_valid, wrong))) == (True, False)


@pytest.mark.parametrize("adapter", ADAPTERS)
async def test_every_adapter_sends_it_so_and_names_the_choices(adapter):
    find = SimpleNamespace(name="find", description="", schema={"anyOf": [BY_ID, BY_NAME]})
    await parts_of((wire := Wire(written(adapter, "ok"))).model(adapter), tools=(find,))
    offered = wire.bodies[0]["tools"][0]
    schema = offered.get("input_schema") or offered.get("function", offered)["parameters"]
    assert schema["description"] == 'Give (by="id", id) or (by="name", name, limit?).'
    assert "anyOf" not in schema
