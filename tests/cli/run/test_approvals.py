"""Approvals and journals at the command line, judged by the files that the tools leave."""

import asyncio
import json
import shlex
from contextlib import aclosing, asynccontextmanager

import pytest
from typer.testing import CliRunner

from fanjoin import Kernel, tool
from fanjoin.adapters import FunctionModel, SQLiteJournal
from fanjoin.cli import app
from fanjoin.cli.options.agent import Agent
from fanjoin.cli.terminal import asking
from fanjoin.kernel.replay.stored_runs import queue_run
from support import real_time
from support.command import FANJOIN, execute
from support.mcp_server import COMMAND
from support.provider import provider
from support.servers import redis_server
from support.terminal import terminal

pytestmark = real_time

TOOLS = """
import asyncio, os
from fanjoin import tool

def note(text):
    with open("done", "a") as file:
        print(text, file=file)

@tool(approval=True, guard=lambda args, _: args["to"] != "eve" or "not to her")
def send(to: str, text: str = ""):
    note(to)

@tool(effect="read", prefetch=True)
async def look():
    while not os.path.exists("go"):
        await asyncio.sleep(0.01)
    note("looked")

@tool(effect="write")
def pay(amount: int):
    note(amount)
    if not os.path.exists("go"):
        os.kill(os.getpid(), 9)
"""
OUTER = """
from fanjoin import ToolContext

@tool(effect="write")
async def outer(ctx: ToolContext):
    async with ctx.run.plan() as plan:
        plan.add(send, {"to": "ann"})
"""
TWO = '1. send("ann")\n2. send("bob")\n3. join()'
ANSWER = "Final Answer: Done."
PROMPT = "[l]ater: "
KEPT = ("--journal", "runs.db")
RUN, RESUME = ("run", "Go?", *KEPT, "--run-id", "r"), ("resume", "r", *KEPT)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "done").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FANJOIN_JOURNAL", raising=False)
    return tmp_path


@pytest.fixture
def done(folder):
    return lambda: (folder / "done").read_text().split()


@asynccontextmanager
async def agent(*script):
    async with provider(*script) as (url, requests):
        yield ("--model", "openai:m", "--base-url", url, "--tools", "tools.py"), requests


async def piped(*words):
    return await execute(*FANJOIN, *words)


async def invoked(*words):
    """In this process, for what runs no agent."""
    result = await asyncio.to_thread(CliRunner().invoke, app, words, catch_exceptions=False)
    return result.exit_code, result.stdout, result.stderr


async def shown(*words):
    return json.loads((await invoked("runs", *KEPT, "--json", *words))[1])


async def test_each_call_is_asked_about_while_other_tasks_go_on(folder, done):
    async with (
        agent('1. send("ann")\n2. send("bob")\n3. look()\n4. join()', ANSWER) as (options, requests),
        terminal(*FANJOIN, "run", "Go?", *options) as user,
    ):
        user.type("y\ny\ny")  # before anything is shown
        assert '  to = "ann"\n' in await user.expect(PROMPT)
        (folder / "go").touch()
        async with asyncio.timeout(60):
            while not done():  # noqa: ASYNC110 - another process writes it
                await asyncio.sleep(0.01)
        await asyncio.sleep(0.3)  # the live display would have been drawn three times
        assert (done(), user.shown.endswith(PROMPT)) == (["looked"], True)
        for no_answer in ("\n", "yes but\n"):
            user.type(no_answer)
            assert "bob" not in await user.expect(PROMPT)
        user.type("n she is away\n")
        assert '  to = "bob"\n' in await user.expect(PROMPT)
        user.type("Y\n")
        assert (await user.exit_code(), done()) == (0, ["looked", "bob"])
    assert "she is away" in requests[1].json["messages"][-1]["content"]


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "code"), [("\x03", 130), ("\x04", 3), ("y\x04", 3)])
async def test_ctrl_c_and_the_end_of_input_approve_nothing(keys, code, done):
    async with agent(TWO) as (options, _), terminal(*FANJOIN, *RUN, *options) as user:
        await user.expect(PROMPT)
        user.type(keys)
        assert (await user.exit_code(), done(), user.shown.count(PROMPT)) == (code, [], 1)
        assert "fanjoin resume --model openai:m" in user.shown
    assert [each["args"]["to"] for each in (await shown("r"))["pending"]] == ["ann", "bob"]


async def test_what_is_put_off_is_asked_about_on_resuming(done):
    async with agent(TWO, ANSWER) as (options, requests):
        async with terminal(*FANJOIN, *RUN, *options) as user:
            for answer in ("l\n", "y\n"):
                await user.expect(PROMPT)
                user.type(answer)
            assert (await user.exit_code(), done()) == (3, ["bob"])
        async with terminal(*FANJOIN, *RESUME, *options) as user:
            assert '  to = "ann"\n' in await user.expect(PROMPT)
            user.type("y\n")
            assert (await user.exit_code(), done(), len(requests)) == (0, ["bob", "ann"], 2)


@pytest.mark.parametrize("command", [RUN, ("run", "Go?")])
async def test_an_edit_is_shown_before_it_runs_and_a_bad_one_is_asked_about_again(command, done):
    script = agent('1. send("ann")\n2. join()', ANSWER)
    async with script as (options, requests), terminal(*FANJOIN, *command, *options) as user:
        await user.expect(PROMPT)
        for typed_ahead in ("e to = cy\ny\n", "e\ny\n", 'to = "cy"\ny\n'):
            user.type(typed_ahead)
            await user.expect(PROMPT)
        assert user.shown.count("NOT CHANGED") == 2
        for change, why in [("to = [1]", "valid string"), ('too = "cy"', "too"), ('to="eve"', "not to her")]:
            user.type(f"e {change}\n")
            assert "Run send as edited?" in await user.expect(PROMPT)
            user.type("y\n")
            await user.expect("cannot be approved with those changes")
            again = await user.expect(PROMPT)
            assert (why in again, '  to = "ann"\n' in again, done()) == (True, True, [])
        for change in ('e to = "cy"\n', 'edit text = "a = b"\n'):
            user.type(change)
            edited = await user.expect(PROMPT)
        assert '  to = "cy"\n  text = "a = b"\n' in edited
        user.type("y\n")
        assert (await user.exit_code(), done(), len(requests)) == (0, ["cy"], 2)
        assert '1. edited: send("cy"' in user.shown
    assert "a = b" in requests[1].json["messages"][-1]["content"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answers", "code", "sent"),
    [
        (['e to = "cy"\n', "y\n", "\x04"], 3, ["cy"]),
        (['e to = "cy"\n', "l\n", "n\n"], 3, []),
        (['e to = "eve"\n', "y\n", "\x04"], 3, []),
        (['e to = "cy"\n', "y\n", 'e to = "eve"\n', "y\n", "n\n"], 0, ["cy"]),
    ],
)
async def test_an_edit_does_not_depend_on_the_answer_about_another_call(answers, code, sent, done):
    async with agent(TWO, ANSWER) as (options, _), terminal(*FANJOIN, *RUN, *options) as user:
        for answer in answers:
            await user.expect(PROMPT)
            user.type(answer)
        assert (await user.exit_code(), done(), "cancelled" in user.shown) == (code, sent, False)


async def test_a_tool_that_an_edit_interrupts_is_asked_about_once(folder, done):
    (folder / "tools.py").write_text(TOOLS + OUTER)
    async with (
        agent("1. outer()\n2. join()", ANSWER) as (options, _),
        terminal(*FANJOIN, *RUN, *options) as user,
    ):
        for answer in ('e to = "eve"', "y", "y", 'e to = "cy"', "y"):
            await user.expect(PROMPT)
            user.type(f"{answer}\n")
        assert (await user.exit_code(), done(), user.shown.count("Run outer AGAIN?")) == (0, ["cy"], 1)


@pytest.mark.slow
async def test_a_script_edits_with_a_flag_and_a_bad_edit_changes_nothing(done):
    async with agent(TWO, ANSWER) as (options, _):
        out = (await piped(*RUN, *options, "--json")).out
        ann, bob = (each["id"] for each in json.loads(out)["pending"])
        resume = (*RESUME, *options, "--approve", ann, "--approve", bob, "--edit")
        code, out, err = await piped(*resume, bob + '={"to": "eve"}')
        assert (code, out, err.count("\n"), "not to her" in err, done()) == (2, "", 1, True, [])
        code, out, _ = await piped(*resume, bob + '={"to": "cy"}')
        assert (code, '2. edited: send("cy"' in out, sorted(done())) == (0, True, ["ann", "cy"])
        code, _, err = await piped(*resume, bob + '={"to": "di"}')
        assert (code, err.count("\n"), "with other arguments" in err) == (2, 1, True)


async def test_a_run_that_had_a_context_is_left_to_its_own_program():
    async def planner(run, question):
        async with run.plan() as plan:
            plan.add("send", {})

    tools = [tool(lambda: None, name="send", approval=True)]
    journal = SQLiteJournal("runs.db")
    async with Kernel(planner, model=FunctionModel(print), tools=tools, journal=journal) as kernel:
        await kernel.run("Go?", run_id="r", context="acme")
    async with agent() as (options, _):
        for command in (RUN, RESUME):
            code, _, err = await piped(*command, *options)
            assert (code, err.count("\n"), "the command line cannot give" in err) == (2, 1, True), err


def test_arguments_are_shown_whole_and_inert():
    text = 'a\x1b[2J\x9b\r\n  to = "eve"\u202e\u200b\u2028\U000e0041é' + "x" * 5000
    assert asking.call_text("send", {"text": text, "a\nb": [1]}).split("\n") == [
        "send",
        r'  text = "a\u001b[2J\x9b\r\n  to = \"eve\"\u202e\u200b\u2028\U000e0041é' + "x" * 5000 + '"',
        r"  a\nb = [",
        "    1",
        "  ]",
    ]


async def test_without_a_terminal_or_a_journal_it_says_how_to_keep_the_run(done):
    async with agent(TWO) as (options, _):
        code, out, err = await piped("run", "Go?", *options)
    assert (code, done(), out.count("needs approval"), "--journal FILE" in err) == (3, [], 2, True)


@pytest.mark.slow
async def test_the_command_that_a_pause_prints_continues_it(done):
    async with agent(TWO, ANSWER) as (options, requests):
        code, out, err = await piped(*RUN, *options, "--json")
        ann, bob = (each["id"] for each in json.loads(out)["pending"])
        _, *resume = shlex.split(err.splitlines()[-1])
        assert (code, [(each["run_id"], each["status"]) for each in await shown()]) == (3, [("r", "paused")])
        assert f"send ({bob}) needs approval\n" in (await invoked("runs", "r", *KEPT))[1]

        assert await piped(*resume, "--approve", bob, "--approve", "nope") == (
            2,
            "",
            "fanjoin: the run 'r' has no pending call 'nope'\n",
        )
        assert await piped("run", "Stay?", *RUN[2:], *options) == (
            2,
            "",
            "fanjoin: the run 'r' exists already, with another question\n",
        )
        assert "give --model" in (await invoked(*RESUME))[2]
        code, _, err = await piped(*resume, "--approve", bob, "--planner", "rewoo")
        assert (code, err.count("\n"), "diverges" in err, done()) == (4, 1, True, [])

        journal = SQLiteJournal("runs.db")
        lease = await journal.claim("r")
        assert (await piped(*resume, "--approve", bob)).code == 5
        await lease.release()
        await journal.aclose()

        assert await shown("--prune", "0s") == {"pruned": 0}
        code, out, _ = await piped(*resume, "--approve", bob, "--deny", f"{ann}=a=b")
    assert (code, out.splitlines()[-1], done()) == (0, "Done.", ["bob"])
    assert "denied: a=b" in requests[1].json["messages"][-1]["content"]
    assert ((await shown("r"))["answer"], await shown("--status", "paused")) == ("Done.", [])
    assert [await shown("--prune", age) for age in ("1h", "0s")] == [{"pruned": 0}, {"pruned": 1}]


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "payments"), [("n\n", 1), ("y\n", 2)])
async def test_a_call_in_doubt_is_shown_as_such(folder, done, answer, payments):
    async with agent("1. pay(5)\n2. join()", ANSWER) as (options, _):
        assert (await piped(*RUN, *options)).code == -9
        (folder / "go").touch()
        _, out, _ = await invoked("runs", "r", *KEPT)
        assert ("status: interrupted" in out, f"{asking.IN_DOUBT}\n  amount = 5" in out) == (True, True)
        async with terminal(*FANJOIN, *RESUME, *options) as user:
            assert f"{asking.IN_DOUBT}\n  amount = 5\nRun pay AGAIN?" in await user.expect(PROMPT)
            user.type("e amount = 6\n")
            assert "only as it was" in await user.expect(PROMPT)
            user.type(answer)
            assert (await user.exit_code(), done()) == (0, ["5"] * payments)


async def test_a_plan_is_reviewed_before_any_of_it_runs():
    plan = json.dumps({"steps": [{"id": 1, "goal": "Greet Ann"}]})
    async with (
        agent(plan) as (options, requests),
        terminal(*FANJOIN, "run", "Go?", *options, "--planner", "plan-and-execute", "--review") as user,
    ):
        assert '"goal": "Greet Ann"' in await user.expect("Run review_plan?")
        user.type("n\n")
        assert (await user.exit_code(), len(requests), "refused the plan" in user.shown) == (1, 1, True)


async def test_a_plan_is_carried_out_as_its_reviewer_edited_it():
    plan = json.dumps({"steps": [{"id": 1, "goal": "Greet Ann"}]})
    async with (
        agent(plan, *[ANSWER] * 4) as (options, requests),
        terminal(*FANJOIN, "run", "Go?", *options, "--planner", "plan-and-execute", "--review") as user,
    ):
        for answer in ("e steps = [{}]", "y", 'e steps = [{"id": "1", "goal": "Greet Bob"}]', "y"):
            await user.expect(PROMPT)
            user.type(f"{answer}\n")
        await user.exit_code()
    assert ("Greet Bob" in str(requests[1].json), "Greet Ann" in str(requests[1].json)) == (True, False)


@pytest.mark.slow
async def test_an_mcp_tool_is_gated_and_its_run_is_kept_in_redis():
    with redis_server() as server:
        async with agent("1. add(1, 2)\n2. join()") as (options, _):
            gated = ("--mcp", shlex.join(COMMAND), "--ask", "ad*", "--journal", server.url)
            code, out, _ = await piped("run", "Go?", *options, *gated)
        assert (code, "needs approval\n  a = 1\n  b = 2" in out) == (3, True)
        assert "paused" in (await invoked("runs", "--journal", server.url))[1]


async def test_a_tool_that_may_be_prefetched_can_be_gated():
    async with agent("1. look()\n2. join()") as (options, _):
        code, out, _ = await invoked("run", "Go?", *options, "--ask", "look")
    assert (code, "needs approval" in out) == (3, True)


async def test_a_stored_question_stays_text():
    async with aclosing(SQLiteJournal("runs.db")) as journal:
        await queue_run(journal, "r", "Hi\x1b[2J\nstatus: finished")
    assert (await invoked("runs", *KEPT))[1].endswith("  Hi\\x1b[2J status: finished\n")
    assert (await invoked("runs", "r", *KEPT))[1].splitlines()[1:] == [
        r"question: Hi\x1b[2J",
        "    status: finished",
        "status: queued",
    ]


def test_the_printed_command_holds_no_secret():
    url = "redis://:secret@127.0.0.1:1"
    chosen = Agent(
        "local", None, "my tools.py", ["serve --key secret"], True, "compiler", None, ["*"], False, url
    )
    assert chosen.resume_command("-r") == (
        "fanjoin resume --model local --tools 'my tools.py' --mcp ... --trust-mcp"
        " --ask '*' --journal ... -- -r"
    )


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (["runs", *KEPT], 2, "there is no journal at"),
        (["runs", "--journal", "tools.py"], 4, "is not a fanjoin journal"),
        (["runs", "--journal", "http://127.0.0.1:1"], 2, "the URL must be redis://"),
        (["runs", "r", *KEPT], 2, "there is no run 'r'"),
        (["runs", *KEPT, "--prune", "30"], 2, "--prune takes an age"),
        (["runs", "r", *KEPT, "--prune", "0s"], 2, "only one of"),
        (["runs", *KEPT, "--status", "late"], 2, "--status must be one of"),
        (["runs", *KEPT, "--unfinished"], 2, "needs --prune"),
        (RESUME, 2, "there is no run 'r'"),
        (["resume", "r", "--journal", "tools.py"], 4, "is not a fanjoin journal"),
        ([*RESUME, "--approve", "a", "--deny", "a=no"], 2, "both approved and denied"),
        ([*RESUME, "--edit", "a={}", "--deny", "a"], 2, "both approved and denied"),
        ([*RESUME, "--edit", 'a={"b": 1}', "--edit", 'a={"c": 1}'], 2, "edited twice"),
        ([*RESUME, "--edit", "a"], 2, "an id and a JSON object"),
        ([*RESUME, "--edit", "a=200"], 2, "an id and a JSON object"),
    ],
)
async def test_bad_input_gets_one_line_and_changes_no_file(folder, words, code, cause):
    before = {each: each.read_bytes() for each in folder.iterdir()}
    ended, out, err = await invoked(*words)
    assert (ended, out, err.count("\n"), cause in err) == (code, "", 1, True), err
    assert {each: each.read_bytes() for each in folder.iterdir()} == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (["--review"], 2, "--review needs --planner plan-and-execute"),
        (["--ask", "sned"], 2, "--ask 'sned' matches none of send, look, pay"),
        (["--journal", "nowhere/runs.db"], 4, "nowhere"),
    ],
)
async def test_a_run_with_bad_options_calls_nothing(words, code, cause):
    async with agent(TWO) as (options, requests):
        ended, _, err = await piped("run", "Go?", *options, *words)
    assert (ended, err.count("\n"), cause in err, requests) == (code, 1, True, []), err
