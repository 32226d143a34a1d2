import asyncio
import json
import os
import pty
import signal

import pytest

from support import real_time
from support.command import FANJOIN, execute, outcome_of, start
from support.provider import calls, provider, refuses

pytestmark = real_time

PLAN = '1. population("Norway")\n2. capital("Peru")\n3. calculate("$1 * 0 + 42")\n4. join()'


def command(url, *options):
    return (*FANJOIN, "run", "A question?", "--model", "openai:m", "--base-url", url, *options)


async def test_a_run_ends_with_its_waterfall_and_answer():
    async with provider(PLAN, "Final Answer: It is 42.") as (url, _):
        code, out, err = await execute(*command(url))
    assert (code, err, out.splitlines()[-1]) == (0, "", "It is 42.")
    (row,) = [line for line in out.splitlines() if line.startswith('2. capital("Peru")')]
    assert ("█" in row, row.endswith("Lima")) == (True, True)


@pytest.mark.slow
async def test_json_is_alone_on_standard_output_whatever_tools_print(tmp_path):
    (tmp_path / "my tools.py").write_text(
        "import atexit, os\nprint('loading')\natexit.register(print, 'closing')\n"
        "def shout(text: str):\n    print('hi')\n    os.system('echo hi')\n    return text.upper()\n"
    )
    async with provider(calls("shout", text="a"), "A.") as (url, _):
        process = await start(  # and not a fork, which would skip `atexit`
            *command(url, "--json", "--planner", "react", "--tools", tmp_path / "my tools.py")
        )
        code, out, _ = await outcome_of(process)
    result = json.loads(out)
    assert (code, result["status"], result["answer"], result["usage"]["model_calls"]) == (
        0,
        "finished",
        "A.",
        2,
    )
    assert [(task["tool"], task["args"], task["value"]) for task in result["tasks"]] == [
        ("shout", {"text": "a"}, "A")
    ]


async def test_a_run_that_did_not_finish_exits_with_1():
    async with provider('1. calculate("1")') as (url, _):
        code, out, err = await execute(*command(url, "--json"))
    assert (code, json.loads(out)["status"], err.startswith("fanjoin: exhausted: ")) == (1, "exhausted", True)


async def test_a_wrong_key_gets_one_line():
    async with provider(refuses(401, "Wrong key: sk-0123456789")) as (url, _):
        code, out, err = await execute(*command(url), env=os.environ | {"OPENAI_API_KEY": "sk-0123456789"})
    assert (code, out, err) == (
        1,
        "",
        f"fanjoin: failed: m at {url}: HTTP 401 (check the API key): Wrong key: [key]\n",
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--model", "gpt"], "--model must be"),
        (["--model", "local:missing.gguf"], "missing.gguf is neither"),
        (["--model", "openai:m", "--base-url", "localhost:1"], "the base URL must look like"),
        (["--base-url", "http://127.0.0.1:1"], "--base-url needs --model openai"),
        (["--planner", "tree"], "--planner must be one of"),
        (["--planner", "json:nothing"], "cannot load the planner nothing from json"),
        (["--tools", "missing.py"], "missing.py: there is no such file"),
    ],
)
async def test_bad_input_gets_one_line(options, cause):
    code, out, err = await execute(*FANJOIN, "run", "A question?", *options)
    assert (code, out, err.count("\n"), cause in err) == (2, "", 1, True)


async def test_a_model_s_text_cannot_steer_the_terminal():
    text = "\x1b]0;title\x07[bold]x[/nothing]\x9b2J"
    async with provider(f"1. calculate({json.dumps(text)})", f"Final Answer: {text}") as (url, _):
        code, out, _ = await execute(*command(url))
    assert (code, out.splitlines()[-1]) == (0, r"\x1b]0;title\x07[bold]x[/nothing]\x9b2J")
    assert not set(out) & set("\x1b\x07\x9b")


@pytest.fixture
def stuck_tool(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import time\ndef stuck():\n    print('started', flush=True)\n    time.sleep(600)\n"
    )
    return tmp_path / "stuck.py"


@pytest.mark.slow
async def test_ctrl_c_ends_the_command_even_while_a_tool_s_thread_is_stuck(stuck_tool):
    async with provider("1. stuck()") as (url, _):
        process = await start(*command(url, "--tools", stuck_tool))
        try:
            await process.stderr.readline()
            process.send_signal(signal.SIGINT)
            assert await asyncio.wait_for(outcome_of(process), 20) == (130, "", "fanjoin: interrupted\n")
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()


@pytest.mark.slow
async def test_a_terminal_shows_a_task_while_it_runs(stuck_tool):
    screen, terminal = pty.openpty()
    async with provider("1. stuck()") as (url, _):
        process = await asyncio.create_subprocess_exec(
            *command(url, "--tools", stuck_tool),
            stdout=terminal,
            stderr=terminal,
            env=os.environ | {"TERM": "xterm"},
        )
        os.close(terminal)
        try:
            shown = b""
            while b"running" not in shown.partition(b"1. stuck()")[2]:
                shown += await asyncio.wait_for(asyncio.to_thread(os.read, screen, 4096), 60)
            assert process.returncode is None
        finally:
            process.kill()
            await process.wait()
            os.close(screen)


async def test_attach_names_a_file_that_it_cannot_send(tmp_path):
    (tmp_path / "scan").write_bytes(b"abc")
    for name, cause in [("scan", "does not tell"), ("gone.png", "No such file")]:
        code, _, err = await execute(*command("http://127.0.0.1:9", "--attach", tmp_path / name))
        assert (code, cause in err) == (2, True)
