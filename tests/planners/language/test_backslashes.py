import json
from pathlib import PurePosixPath

import pytest

from fanjoin import Compiler, Kernel, PlanAndExecute, ReAct, ReWOO, tool
from fanjoin.adapters import ToolCall
from support.journals import Notebook
from support.models import Scripted, chunked
from support.runs import run_plan, solve

AS_WRITTEN = [
    r"C:\temp\new\budget.txt",
    r"C:\new",
    r"c:\temp",
    r"D:\notes.txt",
    r"C:\Users\nina\Program Files (x86)\nodejs\x64\2024\report.txt",
    r"C:\$Recycle.Bin\tmp",
    r"Open C:\temp\new.txt and sum it up",
    r"\\server\share\new\table.xlsx",
    r"\\nas\temp",
    r"\\?\C:\temp\new",
    r"..\tests\run.py",
    r"%APPDATA%\npm",
    r"HKLM\tools\new",
    r"docs\notes\budget.txt",
    r"reports\2024\new.csv",
    r"\bcat\b",
    r"^\d+\t\w+\n",
    r"(a)\1",
    r"\$[0-9]+",
    r"\$5\.\d\d",
    r"[\u4e00-\u9fff]+\d",
    r"\frac{a}{b} \times \beta \neq \nu",
    r"2 \times 3",
    r"\theta",
    r"$x \to 0$",
    r"\text{if } \tan(x)",
    r"\begin{matrix} a \\ b \end{matrix}",
]
ESCAPED = [
    "one\ntwo",
    "Dear Ann,\n\nthanks.\r\n\tBob",
    "Q:\nwhy\nA:\nbecause",
    "Option A:\nyes\nOption B:\nno\nOption C:\nmaybe",
    "Plan B:\n- wait",
    "a.txt\nb.txt",
    "Thanks\nexample.com",
    "name\text\ttan\n1\t2\t3",
    "for i in x:\n\tnu = 1\nu = 2\neq = 3\n\to = 4",
    "except E as e:\n\tpass",
    "a:\tb1\tc",
    "Option A:\ncafé\r\nOption B:\nreport.txt",
    "primeiro isto \ne depois",
    "d) this\ne) that",
    "C:\\temp\\new\\budget.txt",
    "C:\\a.txt\nC:\\b.txt",
    "\\\\server\\share",
    "\\item\nnext \\item",
    "$\\frac{1}{2}$\nnext",
    'café "x" \x1b[0m\fPage',
]
MIXED = {
    r"It is:\n$\frac{1}{2} \times x$\nand no more": "It is:\n$\\frac{1}{2} \\times x$\nand no more",
    r"found = re.match('\d+', text)\nprint(found)": "found = re.match('\\d+', text)\nprint(found)",
    r"caf\u00e9 at 5\% off": "café at 5\\% off",
}
DOUBTFUL = [r"data\new.csv", r"please open C:\new", r"id\tname.first"]
UNCLEAR = [
    r"Saved to C:\temp\new.txt\nBye",
    r"C:\\temp\new",
    r"My Docs\notes\budget.txt",
    r"\w+\\\w+",
]


def in_steps(string):
    return '{"steps": [{"goal": "g", "tool": "echo", "args": {"value": ' + string + "}}]}"


WAYS = {
    "plain call": (Compiler(), lambda string: chunked(f"1. echo({string})", 1)),
    "expression": (Compiler(), lambda string: f"1. echo({string}) if 1"),
    "text ReAct": (ReAct(protocol="text"), lambda string: f"Action: echo({string})"),
    "native ReAct": (ReAct(), lambda string: [ToolCall("echo", f'{{"value": {string}}}')]),
    "ReWOO": (ReWOO(), lambda string: f'#E1 = echo[{{"value": {string}}}]'),
    "steps": (PlanAndExecute(check_goal=False), in_steps),
    "run_plan": (
        Compiler(protocol="native"),
        lambda string: [ToolCall("run_plan", json.dumps({"plan": f"1. echo({string})"}))],
    ),
}


@pytest.mark.parametrize("way", WAYS)
async def test_a_string_arrives_as_it_was_meant(shop, way):
    planner, reply = WAYS[way]
    written = {f'"{text}"': text for text in AS_WRITTEN} | {json.dumps(text): text for text in ESCAPED}
    for string, meant in (written | {f'"{text}"': meant for text, meant in MIXED.items()}).items():
        shop.calls.clear()
        await solve(planner, Scripted(reply(string), "Done."), shop.tools)
        assert shop.calls == [["echo", {"value": meant}]], string


@pytest.mark.parametrize("way", WAYS)
async def test_a_string_that_could_be_read_either_way_is_rejected_with_the_cause(shop, way):
    planner, reply = WAYS[way]
    for text in UNCLEAR + ([] if way == "native ReAct" else DOUBTFUL):
        model = Scripted(reply(f'"{text}"'), "Done.")
        await solve(planner, model, shop.tools)
        assert (shop.calls, "unclear backslashes" in model.said(1)) == ([], True), text


@pytest.mark.parametrize("text", DOUBTFUL)
async def test_the_json_of_a_native_call_has_the_benefit_of_the_doubt(shop, text):
    await solve(ReAct(), Scripted(WAYS["native ReAct"][1](f'"{text}"'), "Done."), shop.tools)
    assert shop.calls == [["echo", {"value": json.loads(f'"{text}"')}]]


@pytest.mark.parametrize("way", WAYS)
async def test_a_parameter_of_the_type_path_takes_no_escapes(way):
    (planner, reply), given = WAYS[way], []

    async def echo(value: PurePosixPath):
        given.append(str(value))

    paths = [r"src\tests", r"logs\new", r"\temp\run", r"My Documents\report.txt"]
    for text in [*paths, r"a.txt\nb.txt"]:
        await solve(planner, Scripted(reply(f'"{text}"'), "Done."), [echo])
    assert given == [*paths, "a.txt\nb.txt"]


@pytest.mark.parametrize(
    ("name", "is_path"),
    [("path", True), ("out_dir", True), ("filePath", True), ("paths", False), ("profile", False)],
)
async def test_a_parameter_s_name_may_show_that_it_is_a_path(name, is_path):
    async def read(**given):
        return given[name]

    schema = {"type": "object", "properties": {name: {"type": "string"}}}
    result = await run_plan('1. read("src\\tests")\n2. finish($1)', [tool(read, schema=schema)])
    assert result.answer == (r"src\tests" if is_path else "src\tests")


@pytest.mark.parametrize("name", ["file", "csv_file"])
async def test_a_parameter_named_file_may_take_a_file_s_text(name):
    async def upload(**given):
        return given[name]

    tools = [tool(upload, schema={"properties": {name: {"type": "string"}}})]
    for text in ["id,name\n1,bob", "a\tb\n1\t2", "import os\nprint(1)", "mail\nbob@example.org"]:
        assert (await run_plan(f"1. upload({json.dumps(text)})\n2. finish($1)", tools)).answer == text
    path = r"My Documents\report.txt"
    assert (await run_plan(f'1. upload("{path}")\n2. finish($1)', tools)).answer == path


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r'f"C:\temp\{$1}\new.txt"', r"C:\temp\x\new.txt"),
        (r'"C:\temp\${1}\new.txt"', r"C:\temp\x\new.txt"),
        (r'f"{$1}\n{$1}"', "x\nx"),
        (r'r"\$1\n"', r"\$1\n"),
        (r'rf"{$1}\n"', r"x\n"),
    ],
)
async def test_a_string_with_references_is_judged_as_a_whole(shop, written, meant):
    await run_plan(f'1. echo("x")\n2. echo({written})', shop.tools)
    assert shop.calls[1] == ["echo", {"value": meant}]


@pytest.mark.parametrize("text", [r"C:\temp\new\budget.txt", r"C:\temp", r"\frac{1}{2} \times 3"])
async def test_a_plan_within_json_may_lack_both_levels_of_escapes(shop, text):
    call = ToolCall("run_plan", f'{{"plan": "1. echo(\\"{text}\\")"}}')
    await solve(Compiler(protocol="native"), Scripted([call], "Done."), shop.tools)
    assert shop.calls == [["echo", {"value": text}]]


@pytest.mark.parametrize("text", [r"It is in C:\temp\new.txt", r"It is $\frac{1}{2} \times \theta$"])
async def test_an_answer_streams_as_it_is_written(text):
    async with Kernel(Compiler(), model=Scripted(chunked(f'1. finish("{text}")', 1, 1))).stream(
        "?"
    ) as events:
        pieces = [getattr(event, "text", "reset") async for event in events if "answer" in event.type]
    assert ("".join(pieces), len(pieces) > 9) == (text, True)


@pytest.mark.parametrize("way", ["plain call", "text ReAct", "native ReAct", "ReWOO", "steps"])
async def test_a_reply_of_format_1_keeps_its_escapes(shop, way):
    (planner, reply), book = WAYS[way], Notebook()
    model = Scripted(reply(r'"C:\u0009emp"'), "Done.")
    await Kernel(planner, model=model, tools=shop.tools, journal=book).run("?", run_id="r")
    lines = [line.replace('"written_in":2', '"written_in":1') for line in book.lines["r"][:-1]]
    lines = [line.replace("u0009", "t").replace('"u","0","0","0","9"', '"t"') for line in lines]
    result = await Kernel(planner, model=model, tools=shop.tools, journal=Notebook({"r": lines})).resume("r")
    assert (result.tasks[0].args, len(shop.calls)) == ({"value": "C:\temp"}, 1)
