"""Each way of installing works outside the checkout, and adds one name to site-packages."""

import json
import sys
import tomllib

import pytest

from support import REPOSITORY, mcp_server, real_time
from support.command import execute
from support.provider import provider
from support.servers import redis_server

pytestmark = [real_time, pytest.mark.slow]

PROGRAM = """
import asyncio, sys
from fanjoin import *
from fanjoin.adapters import *

async def reply(request):
    yield "42"

async def answer(model=FunctionModel(reply), **settings):
    async with Kernel(Compiler(), model=model, **settings) as kernel:
        return (await kernel.run("?")).answer

async def main(postgres, redis, schema, *mcp_command):
    {}

print(asyncio.run(main(*sys.argv[1:])))
"""

# Each gives 42. The extra "local" is what `make demo` installs, and the demo has a test of its own.
USES = {
    "ag-ui": """from ag_ui.core import RunAgentInput, UserMessage
    given = RunAgentInput(thread_id="t", run_id="r", messages=[UserMessage(id="m", content="?")])
    async with ag_ui_events(Kernel(Compiler(), model=FunctionModel(reply)), given) as events:
        return "".join([each.delta async for each in events if each.type == "TEXT_MESSAGE_CONTENT"])""",
    "mcp": """async with mcp_tools(mcp_command) as tools:
        return tools and await answer(tools=tools)""",
    "otel": "return await answer(telemetry=OpenTelemetry())",
    "postgres": "return await answer(journal=PostgresJournal(postgres, schema=schema))",
    "prices": 'return OpenAIChat("gpt-6-luna", api_key="k").price and 42',
    "pydantic-ai": """from pydantic_ai.models.test import TestModel
    return await answer(PydanticAIModel(TestModel(custom_output_text="42")))""",
    "redis": "return await answer(journal=RedisJournal(redis))",
    "temporal": "import fanjoin.adapters.temporal.activity, fanjoin.adapters.temporal.workflow; return 42",
}


async def succeed(*command, **options):
    code, out, err = await execute(*command, **options)
    assert code == 0, err
    return out


@pytest.mark.parametrize("way", ["wheel", "git URL"])
async def test_fanjoin_installs_and_runs(way, tmp_path, postgres, schema):
    source = f"git+{REPOSITORY.as_uri()}"
    if way == "wheel":  # built from a source distribution, so that is tested too
        await succeed(sys.executable, "-m", "build", "--outdir", tmp_path, REPOSITORY)
        (source,) = tmp_path.glob("*.whl")
    await succeed(sys.executable, "-m", "venv", tmp_path / "env")
    await succeed(tmp_path / "env/bin/pip", "install", source)

    (record,) = tmp_path.glob("env/lib/*/site-packages/fanjoin-*.dist-info/RECORD")
    files = [line.split(",")[0] for line in record.read_text().splitlines()]
    assert {file.split("/")[0] for file in files} == {"fanjoin", record.parent.name, ".."}
    assert [file for file in files if file.startswith("..")] == ["../../../bin/fanjoin"]
    assert "fanjoin/py.typed" in files
    assert not [file for file in files if file.startswith(("fanjoin/bench/cases", "fanjoin/bench/peers"))]

    run = (tmp_path / "env/bin/fanjoin", "run", "What is 6 times 7?", "--json")
    async with provider('1. calculate("6 * 7")\n2. finish($1)') as (url, _):
        out = await succeed(*run, "--model", "openai:m", "--base-url", url, cwd=tmp_path)
    assert json.loads(out)["answer"] == 42
    code, _, err = await execute(*run, cwd=tmp_path)
    assert (code, "fanjoin[local]" in err) == (2, True)

    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert {*USES, "local", "dev"} == project["optional-dependencies"].keys()
    with redis_server() as redis:
        for extra, use in USES.items():
            python = await environment_with(extra, source, tmp_path)
            arguments = (postgres.url, redis.url, schema, *mcp_server.COMMAND)
            assert await succeed(python, "-c", PROGRAM.format(use), *arguments, cwd=tmp_path) == "42\n", extra


async def environment_with(extra, source, folder):
    """It sees the packages of the plain install, which saves installing them again for each extra."""
    await succeed(sys.executable, "-m", "venv", "--without-pip", folder / extra)
    (plain,), (packages,) = (folder.glob(f"{name}/lib/*/site-packages") for name in ("env", extra))
    (packages / "plain.pth").write_text(str(plain))
    python = folder / extra / "bin/python"
    # After a name, older pips take only a git URL that has a host.
    url = source.replace("file://", "file://localhost") if isinstance(source, str) else source.as_uri()
    await succeed(python, "-m", "pip", "install", "--no-compile", f"fanjoin[{extra}] @ {url}")
    return python
