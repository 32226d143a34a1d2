import logging
import subprocess
import sys

import pytest
import structlog

from support import REPOSITORY
from support.runs import run_plan

PLAN = '1. search("private")\n2. boom()'


@pytest.fixture
def structlog_entries():
    capture = structlog.testing.LogCapture()
    structlog.configure(processors=[structlog.contextvars.merge_contextvars, capture])
    yield capture.entries
    structlog.reset_defaults()


async def test_structlog_gets_entries_bound_to_run_and_task_without_their_content(shop, structlog_entries):
    await run_plan(PLAN, shop.tools, run_id="r1")
    tasks = [(entry["path"], entry["state"]) for entry in structlog_entries if entry["event"] == "task ended"]
    assert tasks == [("run/round1/1", "done"), ("run/round1/2", "failed")]
    assert ({entry["run_id"] for entry in structlog_entries}, structlog_entries[-1]["status"]) == (
        {"r1"},
        "finished",
    )
    assert not any(secret in str(structlog_entries) for secret in ("private", "hunter2"))


async def test_a_host_with_only_standard_logging_gets_lines_at_its_level(shop, caplog):
    with caplog.at_level(logging.INFO, "fanjoin"):
        await run_plan(PLAN, shop.tools, run_id="r1")
    failed, ended = caplog.messages
    assert ("run_id=r1" in failed, "tool=boom" in failed, "status=finished" in ended) == (True, True, True)


async def test_a_line_that_is_not_taken_is_logged_as_no_fault_and_without_its_source(shop, caplog):
    with caplog.at_level(logging.DEBUG, "fanjoin"):
        await run_plan('1. [search(x) for x in ["private"]]\n2. boom() if len($1) > 1', shop.tools)
    ended = [each for each in caplog.records if "task ended" in each.message]
    assert [each.levelname for each in ended] == ["DEBUG"] * 3
    assert ("cause=not_taken" in ended[-1].message, "private" in caplog.text) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("host", ["", "import structlog"])
def test_nothing_is_printed_unless_the_host_configured_logging(host):
    code = f"""{host}
import asyncio
from fanjoin import Compiler, Kernel
from fanjoin.adapters import FunctionModel

async def reply(request):
    yield "1. boom()\\n"
    raise OSError

async def boom():
    raise ValueError

kernel = Kernel(Compiler(), model=FunctionModel(reply), tools=[boom])
assert asyncio.run(kernel.run("?")).status == "exhausted"
"""
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=REPOSITORY / "tests"
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
