"""fanjoin works on the lowest version of each dependency that pyproject.toml allows."""

import asyncio
import json
import os
import re
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from support import REPOSITORY, real_time
from support.command import outcome_of, start
from support.provider import provider

pytestmark = [real_time, pytest.mark.slow]

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text(encoding="utf-8"))["project"]
PRINT_COST = """
import sys
from fanjoin.adapters import OpenAIChat, Usage

print(OpenAIChat(sys.argv[1], api_key="unused").price.of(Usage(input_tokens=1000, cached_tokens=500)))
"""


def pinned(declared):
    requirement = Requirement(declared)
    floors = [each.version for each in requirement.specifier if each.operator == ">="]
    assert floors, f"{declared} declares no lowest version"
    return f"{requirement.name}=={floors[0]}"


async def test_the_readme_s_program_and_compare_on_the_lowest_versions(tmp_path):
    async def succeed(*command, **variables):
        inherited = {
            name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OPENAI_BASE_URL")
        }
        process = await start(*command, cwd=tmp_path, env=inherited | variables)
        try:
            code, out, err = await asyncio.wait_for(outcome_of(process), 600)  # an old looptime hangs compare
        finally:
            if process.returncode is None:
                process.kill()
        assert code == 0, err
        return out

    pins = map(pinned, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["prices"])
    python, fanjoin = tmp_path / "env/bin/python", tmp_path / "env/bin/fanjoin"
    await succeed(sys.executable, "-m", "venv", "env")
    await succeed(python, "-m", "pip", "install", f"{REPOSITORY}[prices]", *pins)

    program = re.search(r"(?s)```python\n(.*?)```", (REPOSITORY / "README.md").read_text(encoding="utf-8"))[1]
    plan = '1. population("Norway")\n2. population("Peru")'
    async with provider(plan, "Final Answer: Peru") as (url, requests):
        assert await succeed(python, "-c", program, OPENAI_BASE_URL=url) == "Peru\n"
    assert "$2 = 34200000" in requests[1].json["messages"][-1]["content"]

    assert float(await succeed(python, "-c", PRINT_COST, requests[0].json["model"])) > 0

    report = json.loads(await succeed(fanjoin, "compare", "--json"))
    summaries = [each for work in report["workloads"] for each in work["planners"].values()]
    assert {(each["failed"], each["accuracy"]) for each in summaries} <= {(0, 1), (0, None)}
    assert summaries
