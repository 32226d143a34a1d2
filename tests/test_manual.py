"""The README and the examples work as written."""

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


def test_every_example_is_run_here():
    with open(__file__, encoding="utf-8") as this:
        assert set(re.findall(r'EXAMPLES / "(.+?)"', this.read())) >= {
            each.name for each in EXAMPLES.glob("*.py")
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


@real_time
async def test_streaming():
    code, out, _ = await execute(sys.executable, EXAMPLES / "streaming.py")
    assert (code, out.count("(sent: Oslo: snow. Lima: fog.)")) == (0, 1)
    assert out.endswith("I sent you both forecasts.\nfinished after 2 model calls\n")


@real_time
async def test_quota():
    code, out, _ = await execute(sys.executable, EXAMPLES / "quota.py")
    assert (code, out.count("1000 done"), out.endswith(" 0 throttled\n")) == (0, 3, True)


@real_time
async def test_the_tools_file():
    async with provider('1. days_between("2027-03-01", "2027-12-24")\n2. finish($1)') as (url, _):
        options = ("--model", "openai:m", "--base-url", url, "--tools", EXAMPLES / "tools.py")
        code, out, _ = await execute(*FANJOIN, "run", "How many days?", *options)
    assert (code, out.splitlines()[-1]) == (0, "298")


@real_time
@pytest.mark.slow
async def test_quickstart():
    code, out, _ = await execute(sys.executable, EXAMPLES / "quickstart.py")
    assert (code, "stock {'fruit': 'apples'} done 12" in out) == (0, True)


@real_time
@pytest.mark.slow
async def test_demo():
    code, out, _ = await execute(sys.executable, EXAMPLES / "demo.py")
    compiled, reacted = out.split("== Serial ReAct")
    assert (code, 'population("Peru")' in compiled, "model: react" in reacted) == (0, True, True)
