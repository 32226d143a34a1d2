"""The README and the examples work as written."""

import json
import os
import re
import sys

import pytest

from support import REPOSITORY, real_time
from support.command import FANJOIN, execute
from support.provider import provider

PAGES = [REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")]
EXAMPLES = REPOSITORY / "examples"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / (target or page.name)).read_text(encoding="utf-8")
        headings = [each.lower().replace(" ", "-") for each in re.findall(r"(?m)^#+ (.+)", text)]
        assert heading in ("", *headings)


def test_every_example_is_run_by_some_test():
    tests = "".join(each.read_text(encoding="utf-8") for each in (REPOSITORY / "tests").rglob("test_*.py"))
    assert set(re.findall(r"EXAMPLES / .(\w+\.py)", tests)) >= {
        each.name for each in EXAMPLES.glob("[!_]*.py")
    }


@real_time
async def test_the_readme_s_program():
    (program,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.DOTALL)
    async with provider('1. population("Norway")\n2. population("Peru")', "Final Answer: Peru") as (
        url,
        requests,
    ):
        outcome = await execute(sys.executable, "-c", program, env=os.environ | {"OPENAI_BASE_URL": url})
    assert outcome == (0, "Peru\n", "")
    assert "$2 = 34200000" in requests[1].json["messages"][-1]["content"]


@pytest.mark.slow
@real_time
async def test_streaming():
    code, out, _ = await execute(sys.executable, EXAMPLES / "streaming.py")
    assert (code, out.count("(sent: Oslo: snow. Lima: fog.)")) == (0, 1)
    assert out.endswith("I sent you both forecasts.\nfinished after 2 model calls\n")


@pytest.mark.slow
@real_time
async def test_guardrail():
    code, out, _ = await execute(sys.executable, EXAMPLES / "guardrail.py")
    saw, *pieces, answer = out.splitlines()
    assert (code, saw) == (0, "the model saw: Is my card [card]?")
    assert (answer, len(pieces) > 1) == ("No, your card is [card], and it ends in 2029", True)


@pytest.mark.slow
@real_time
async def test_cache():
    code, out, _ = await execute(sys.executable, EXAMPLES / "cache.py")
    assert (code, re.findall(r"(\w+): 0.085 .* (\d) requests", out)) == (
        0,
        [("ada", "1"), ("ada", "1"), ("bob", "2")],
    )


@pytest.mark.slow
@real_time
async def test_the_programs_that_extend_fanjoin():
    page = (REPOSITORY / "docs" / "extending.md").read_text(encoding="utf-8")
    program = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    (printed,) = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    assert await execute(sys.executable, "-c", program) == (0, printed, "")


@pytest.mark.slow
@real_time
async def test_prefetch():
    code, out, _ = await execute(sys.executable, EXAMPLES / "prefetch.py")
    assert (code, re.findall(r"calls: (\d) .* (\d); median", out)) == (0, [("2", "2"), ("2", "1")])


@pytest.mark.slow
@real_time
async def test_approval():
    code, out, _ = await execute(sys.executable, EXAMPLES / "approval.py")
    assert (code, out.count("looked up"), out.count("refunded 20.0")) == (0, 2, 1)
    assert out.endswith("'amount': 450.0}\nrefunded 450.0 for A-2\nBoth orders are refunded.\n")


@pytest.mark.slow
@real_time
async def test_quota():
    code, out, _ = await execute(sys.executable, EXAMPLES / "quota.py")
    assert (code, out.count("1000 done"), out.endswith(" 0 throttled\n")) == (0, 3, True)


@pytest.mark.slow
@real_time
async def test_the_tools_file():
    async with provider('1. days_between("2027-03-01", "2027-12-24")\n2. finish($1)') as (url, _):
        options = ("--model", "openai:m", "--base-url", url, "--tools", EXAMPLES / "tools.py")
        code, out, _ = await execute(*FANJOIN, "run", "How many days?", *options)
    assert (code, out.splitlines()[-1]) == (0, "298")


async def run_on(example, *script):
    async with provider(*script) as (url, _):
        code, out, err = await execute(
            sys.executable, example, env=os.environ | {"OPENAI_BASE_URL": url, "MODEL": "m"}
        )
    assert code == 0, err
    return out.splitlines()


@pytest.mark.slow
@real_time
async def test_game_of_24():
    def reply(request):
        return (
            "12 * 2\n4 / 0\n10 - 6\n4 * 5\n20 + 4"
            if "Numbers" in request.json["messages"][-1]["content"]
            else "5"
        )

    assert (await run_on(EXAMPLES / "game_of_24.py", reply))[2] == "20 + 4 = 24, left: 24"


@pytest.mark.slow
@real_time
async def test_code_repair():
    attempts = [
        "return exit(3)",
        "Hm.",
        "return year % 4 == 0",
        "Hm.",
        "return year % 4 == 0 and (year % 100 != 0 or not year % 400)",
    ]
    first, second, third, _ = await run_on(EXAMPLES / "code_repair.py", *attempts)
    assert ("use only year" in first, "is_leap(1900) should be False" in second, third) == (
        True,
        True,
        "trial 3: passed",
    )


@real_time
async def test_workflow():
    def reply(request):
        if (asked := request.json["messages"][-1]["content"]).startswith("Does this answer"):
            return "yes" if "42" in asked else "no"
        return f"Final Answer: {42 if 'temperature' in request.json else 41}"

    async with provider("reasoning", reply) as (url, _):
        options = (
            "--model",
            "openai:m",
            "--base-url",
            url,
            "--planner",
            f"{EXAMPLES / 'workflow.py'}:answer",
            "--json",
        )
        result = json.loads((await execute(*FANJOIN, "run", "6 times 7?", *options)).out)
    assert (result["answer"], result["details"]["run"]["planner"]) == ("42", "SelfConsistency")


@pytest.mark.alone
@real_time
@pytest.mark.slow
async def test_quickstart():
    code, out, _ = await execute(sys.executable, EXAMPLES / "quickstart.py")
    assert (code, "stock {'fruit': 'apples'} done 12" in out) == (0, True)


@pytest.mark.alone
@real_time
@pytest.mark.slow
async def test_demo():
    code, out, _ = await execute(sys.executable, EXAMPLES / "demo.py")
    compiled, reacted = out.split("== Serial ReAct")
    assert (code, 'neighbours("Peru")' in compiled, "model: react" in reacted) == (0, True, True)
