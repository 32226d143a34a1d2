"""The labelled calls of public benchmarks, written as plans, must reach their tools unchanged."""

import ast
import json
import re

import jsonschema
import pytest

from fanjoin import ToolContext, tool
from support import data
from support.models import chunked
from support.runs import run_plan
from support.sampling import slow

JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def as_json_schema(schema):
    """BFCL has type names of its own."""
    strict = {name: value for name, value in schema.items() if name != "type"}
    if schema.get("type", "any") != "any":
        strict["type"] = JSON_TYPES.get(schema["type"], schema["type"])
    if "properties" in schema:
        strict["properties"] = {name: as_json_schema(each) for name, each in schema["properties"].items()}
    if "items" in schema:
        strict["items"] = as_json_schema(schema["items"])
    return strict


def first_accepted(value):
    """BFCL lists the accepted values of each key, with "" for one that may be left out."""
    if isinstance(value, dict):
        listed = {name: each if isinstance(each, list) else [each] for name, each in value.items()}
        return {name: first_accepted(each[0]) for name, each in listed.items() if each and "" not in each}
    return [first_accepted(each) for each in value] if isinstance(value, list) else value


def gold_call(gold):
    if isinstance(gold, dict):
        ((name, accepted),) = gold.items()
        args = first_accepted(accepted)
        return name, args, f"{name}({', '.join(f'{key}={value!r}' for key, value in args.items())})"
    call = ast.parse(gold, mode="eval").body
    args = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
    return ast.unparse(call.func), json.loads(json.dumps(args)), gold


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        slow("parallel", 539),
        slow("parallel_multiple", 603),
        ("live_parallel", 39),
        ("live_parallel_multiple", 54),
        slow("exec_parallel", 184),
        slow("exec_parallel_multiple", 109),
    ],
)
async def test_bfcl_s_gold_calls_reach_their_tools(name, expected):
    async def accept(**args):
        return args

    sound = 0
    for case in data.public(f"bfcl_parallel/{name}.jsonl"):
        tools = {
            each["name"]: tool(accept, name=each["name"], schema=as_json_schema(each["parameters"]))
            for each in case["tools"]
        }
        for gold in case["gold"]:
            try:
                called, args, line = gold_call(gold)
                jsonschema.validate(args, tools[called].schema)
            except (ValueError, jsonschema.ValidationError):
                continue  # the label holds code, or breaks its own tool's schema
            (task,) = (await run_plan(chunked(f"1. {line}", 7), tools.values())).tasks
            assert (task.tool, task.value) == (called, args), task.error
            sound += 1
    assert sound == expected


NESTFUL_REFERENCE = re.compile(r"\$(var\d+)((?:\.[^$.\[]+|\[\d+\])*)\$")


def steps_of(path):
    return [int(index) if index else key for key, index in re.findall(r"\.([^.\[]+)|\[(\d+)\]", path)]


def written(value, numbers):
    """A NESTFUL argument in the plan language."""
    if isinstance(value, list):
        return f"[{', '.join(written(each, numbers) for each in value)}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {written(each, numbers)}" for key, each in value.items()) + "}"
    if not isinstance(value, str):
        return json.dumps(value)
    parts = NESTFUL_REFERENCE.split(value)
    text = json.dumps(parts[0])[1:-1].replace("$", "\\$")
    for label, path, rest in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        steps = "".join(f".{step}" if str(step).isidentifier() else f"[{step!r}]" for step in steps_of(path))
        text += f"${{{numbers[label]}{steps}}}" + json.dumps(rest)[1:-1].replace("$", "\\$")
    return f'"{text}"'


def stand_in_results(calls):
    """For each call, a result that has every field that a later call reads."""
    results = {call["label"]: {} for call in calls}
    for label, path in NESTFUL_REFERENCE.findall(json.dumps([call["arguments"] for call in calls])):
        place = results[label]
        for step in steps_of(path):
            place = place.setdefault(str(step), {"at": f"{label} {step}"})
    return results


def filled_in(value, results):
    def look_up(reference):
        place = results[reference[1]]
        for step in steps_of(reference[2]):
            place = place[str(step)]
        return place

    if isinstance(value, list):
        return [filled_in(each, results) for each in value]
    if isinstance(value, dict):
        return {key: filled_in(each, results) for key, each in value.items()}
    if isinstance(value, str) and (whole := NESTFUL_REFERENCE.fullmatch(value)):
        return look_up(whole)
    if isinstance(value, str):
        return NESTFUL_REFERENCE.sub(lambda reference: json.dumps(look_up(reference)), value)
    return value


@pytest.mark.slow
@pytest.mark.parametrize(("name", "sound"), [("rapidapi", 85), slow("glaive", 155), ("sgd", 44)])
async def test_nestful_s_gold_sequences_reach_their_tools(name, sound):
    cases = [case for case in data.public(f"nestful/{name}.jsonl") if not case["defects"]]
    for case in cases:
        calls = case["calls"]
        numbers = {call["label"]: number for number, call in enumerate(calls, 1)}
        results = stand_in_results(calls)

        async def answer(ctx: ToolContext, _calls=calls, _results=results, **_):
            return _results[_calls[int(ctx.path.rpartition("/")[2]) - 1]["label"]]

        tools = [tool(answer, name=name, schema={}) for name in {call["name"] for call in calls}]
        lines = [
            f"{number}. {call['name']}("
            + ", ".join(f"{key}={written(value, numbers)}" for key, value in call["arguments"].items())
            + ")"
            for number, call in enumerate(calls, 1)
        ]
        result = await run_plan(chunked("\n".join(lines), 7), tools, question=case["question"])
        assert [(task.tool, task.state, task.args) for task in result.tasks] == [
            (call["name"], "done", filled_in(call["arguments"], results)) for call in calls
        ]
    assert len(cases) == sound
