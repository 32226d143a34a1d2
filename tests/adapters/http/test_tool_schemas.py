"""Providers take only a plain object at the root of a tool's schema."""

import json
import re
from types import SimpleNamespace

import jsonschema
import pytest

from fanjoin import Kernel, ReAct, tool
from fanjoin.adapters import Anthropic, ToolCall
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


@pytest.mark.parametrize("adapter", ADAPTERS)
async def test_a_name_in_another_script_is_told_in_the_description(adapter):
    tools = tuple(SimpleNamespace(name=name, description="Look.", schema={}) for name in ("खोज", "find"))
    await parts_of((wire := Wire(written(adapter, "ok"))).model(adapter), tools=tools)
    offered = [each.get("function", each) for each in wire.bodies[0]["tools"]]
    assert [each["description"] for each in offered] == ["खोज: Look.", "Look."]


async def test_anthropic_gets_stand_ins_for_the_parameter_names_that_it_refuses():
    async def find(**given):
        return given

    names = ["शब्द", "भाषा", "filter[id]", "page.size"]
    tools = (tool(find, schema={"properties": dict.fromkeys(names, TEXT), "required": names}),)
    await parts_of((wire := Wire(written(Anthropic, "ok"))).model(Anthropic), tools=tools)
    schema = wire.bodies[0]["tools"][0]["input_schema"]
    keys = list(schema["properties"])
    assert keys == schema["required"]
    assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key) for key in keys)
    assert [each.get("title", key) for key, each in schema["properties"].items()] == names

    sent = dict(zip(keys, "abcd", strict=True))
    wire = Wire(written(Anthropic, ToolCall("find", json.dumps(sent), id="c1")), written(Anthropic, "ok"))
    result = await Kernel(ReAct(), model=wire.model(Anthropic), tools=tools).run("?")
    assert result.tasks[0].value == dict(zip(names, "abcd", strict=True))
    assert wire.bodies[1]["messages"][1]["content"][0]["input"] == sent
