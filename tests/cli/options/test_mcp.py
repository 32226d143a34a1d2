import json
import shlex
import sys

import pytest

from fanjoin.cli.options import toolkits
from support import real_time
from support.command import FANJOIN, execute
from support.mcp_server import COMMAND
from support.provider import provider

pytestmark = real_time

TIME = shlex.join([sys.executable, "-m", "mcp_server_time", "--local-timezone", "UTC"])
OURS = shlex.join(COMMAND)


async def run(plan, *options):
    async with provider(plan, "Final Answer: Done.") as (url, _):
        return await execute(
            *FANJOIN, "run", "When?", "--model", "openai:m", "--base-url", url, "--json", *options
        )


@pytest.mark.slow
async def test_a_plan_calls_two_servers():
    plan = '1. convert_time("UTC", "12:00", "Asia/Tokyo")\n2. add(1, 2)\n3. join()'
    code, out, err = await run(plan, "--mcp", TIME, "--mcp", f"{OURS} --chatty")
    converted, added = json.loads(out)["tasks"]
    assert (code, err, converted["value"]["time_difference"], added["value"]) == (0, "", "+9.0h", 3)


@pytest.mark.slow
async def test_a_server_that_cannot_start_is_bad_input():
    assert await run("", "--mcp", "no-such-server --key secret") == (
        2,
        "",
        "fanjoin: --mcp: cannot connect to the MCP server run by no-such-server: No such file or directory\n",
    )


async def test_names_that_collide_get_their_server_s_number(tmp_path):
    (tmp_path / "own.py").write_text("def add(): ...\ndef mcp2_nap(): ...")
    async with toolkits.choose(str(tmp_path / "own.py"), [OURS, OURS]).connected() as tools:
        pids = {(await tools[name]())["pid"] for name in ("about", "mcp2_about")}
        assert (tools["add"](), await tools["mcp1_add"](a=1, b=2), len(pids)) == (None, 3, 2)
        assert (tools["mcp2_add"].returns, tools["mcp3_nap"].parameters) == (
            {"type": "integer"},
            ["seconds"],
        )


@pytest.mark.parametrize(("trust", "effect"), [(False, "write"), (True, "read")])
async def test_servers_replace_the_built_in_tools_and_are_trusted_on_request(trust, effect):
    async with toolkits.choose(None, [OURS], trust).connected() as tools:
        assert (tools["add"].effect, "calculate" in tools) == (effect, False)


def test_trust_needs_a_server():
    with pytest.raises(toolkits.BadToolkit, match="--trust-mcp needs --mcp"):
        toolkits.choose(None, None, trust=True)
