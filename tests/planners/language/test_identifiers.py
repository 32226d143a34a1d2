import json
import re
import sys
from unicodedata import normalize

import pytest

from fanjoin import Compiler, PlanAndExecute, ReAct, ReWOO, tool
from fanjoin.adapters import ToolCall
from fanjoin.planners.language.identifiers import IDENTIFIER
from support.models import Scripted, chunked
from support.runs import run_plan, solve

# Vowel signs, a letter that NFKC splits, the micro sign, a middle dot, a symbol and a numeral.
NAMES = ["खोजें", "ทำน้ำ", "தேடு", "ابحَث", "µ_x", "col·lecció", "℘", "Ⅷa", "検索"]


def steps(name, args):
    return json.dumps({"steps": [{"goal": "g", "tool": name, "args": args}]})


WAYS = [
    (Compiler(), lambda name, key: chunked(f"1. {name}({key}=7)", 1)),
    (Compiler(), lambda name, key: f"1. found = {name}(7)"),
    (Compiler(), lambda name, key: f"1. [{name}({key}={key}1) for {key}1 in [7]]"),
    (Compiler(), lambda name, key: f"1. {key}1 = 7\n2. {name}({key}1) if {key}1"),
    (ReAct(protocol="text"), lambda name, key: chunked(f"Action: {name}({key}=7)", 1)),
    (ReAct(protocol="text"), lambda name, key: f'Action: {name}\nAction Input: {{"{key}": 7}}'),
    (ReAct(), lambda name, key: [ToolCall(name, json.dumps({key: 7}))]),
    (ReAct(), lambda name, key: [ToolCall(name, json.dumps(json.dumps({key: 7})))]),
    (ReWOO(), lambda name, key: f'#E1 = {name}[{{"{key}": 7}}]'),
    (PlanAndExecute(check_goal=False), lambda name, key: steps(name, {key: 7})),
    (PlanAndExecute(check_goal=False), lambda name, key: steps(name, 7)),
]


async def check_every_way(name, written_name, key, written_key):
    calls = []

    async def note(**args):
        calls.append(args)

    noting = tool(note, name=name, schema={"properties": {key: {"type": "integer"}}})
    for planner, reply in WAYS:
        calls.clear()
        await solve(planner, Scripted(reply(written_name, written_key), "Done."), [noting])
        assert calls == [{key: 7}], reply(written_name, written_key)


@pytest.mark.parametrize("name", NAMES)
async def test_any_identifier_names_a_tool_a_parameter_or_a_line(name):
    for declared in {name, normalize("NFKC", name)}:
        await check_every_way(declared, name, declared, name)


@pytest.mark.parametrize("name", ["search", "get", "web-search"])
async def test_a_tool_may_be_written_within_a_namespace(name):
    await check_every_way(name, f"functions.{name}", "x", "x")


async def test_a_line_or_an_item_named_like_a_namespace_keeps_its_methods():
    get = tool(lambda key: "tool", name="get")
    plan = '1. tools = {"a": 1}\n2. tools.get("a")\n3. finish([$2, [tool.get("a") for tool in [tools]]])'
    assert (await run_plan(plan, [get])).answer == [1, [1]]


@pytest.mark.parametrize("name", NAMES)
async def test_any_identifier_names_a_field(name):
    for declared in {name, normalize("NFKC", name)}:

        async def record(key=declared) -> dict:
            return {key: 7}

        for written in (f"$1.{name}", f'"$1.{name}"', f'int("0${{1.{name}}}")', f"$1.{name} + 0"):
            assert (await run_plan(f"1. record()\n2. finish({written})", [record])).answer == 7, written


@pytest.mark.slow
def test_the_pattern_takes_every_character_that_python_does():
    names = (before + chr(code) for code in range(sys.maxunicode) for before in ("", "a"))
    matches = re.compile(IDENTIFIER).fullmatch
    assert [name for name in names if name.isidentifier() and not matches(name)] == []
