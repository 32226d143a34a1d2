"""`fanjoin compare`, as a user runs it."""

import asyncio
import json
import os
import pty
import re
import signal
from contextlib import asynccontextmanager
from subprocess import DEVNULL
from urllib.parse import parse_qs, urlsplit

import pytest
from typer.testing import CliRunner

from fanjoin.bench import Latency, Workload, view
from fanjoin.bench.simulation.http_server import HttpResponse, serve
from fanjoin.cli import app
from fanjoin.cli.compare import jobs
from support import REPOSITORY, real_time
from support.command import FANJOIN, execute, outcome_of, start
from support.provider import calls, provider, refuses

COMPARE = (*FANJOIN, "compare")
EXAMPLES = REPOSITORY / "examples"
TOOLS = '''
from fanjoin import tool
@tool(effect="{}")
async def size(city: str) -> int:
    """Count a city's people."""
    print("noise")
    return len(city)
'''


def agent(request):
    """Looks up Oslo in the way that each planner asks for. It is refused the question "Broken?"."""
    messages = request.json["messages"]
    if any(each["content"] == "Broken?" for each in messages):
        return refuses(400, "no \x1b[31mway")
    if "tools" in request.json:
        return "It is 4." if messages[-1]["role"] == "tool" else calls("size", city="Oslo")
    return "Final Answer: 4" if "$1 = 4" in messages[-1]["content"] else '1. size("Oslo")\n2. join()'


@pytest.fixture
def files(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS.format("read"))
    (tmp_path / "writes.py").write_text(TOOLS.format("write"))
    rows = "Our set;\r\nQUESTION;Answer\r\nOslo?;4\r\n;\r\nLima?;5\r\nBroken?;1\r\nAgain?;4\r\n"
    (tmp_path / "ours.csv").write_text(rows, encoding="utf-8-sig", newline="")
    return tmp_path


def own(url):
    return "--model", "openai:m", "--base-url", url, "--tools", "tools.py", "--questions", "ours.csv"


@pytest.mark.slow
@real_time
async def test_the_simulation_is_labelled_and_shows_progress_in_a_terminal():
    ours, theirs = pty.openpty()
    process = await asyncio.create_subprocess_exec(
        *COMPARE,
        "--limit",
        "1",
        stdin=DEVNULL,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(theirs)
    shown = await asyncio.to_thread(read_all, ours)
    runs = 3 * (6 + len(Workload("conversation", size=1).questions))
    assert (await process.wait(), f"{runs}/{runs}" in shown, "Simulated model and tools" in shown) == (
        0,
        True,
        True,
    )
    assert shown.count("Speed-up of compiler over react-parallel") == 7


def read_all(terminal):
    shown = b""
    with open(terminal, "rb", buffering=0) as reading:
        try:
            while chunk := reading.read(4096):
                shown += chunk
        except OSError:  # how a terminal says that its program has gone
            pass
    return shown.decode()


@pytest.mark.slow
@real_time
async def test_the_flags_set_the_simulation():
    flags = (
        "--workloads two-lookups --limit 2 --planners react,compiler --first-token 1 --first-token-sigma 0 "
        "--tool-time 10 --tool-sigma 0 --tokens-per-second 100 --chars-per-token 2 --answer-tokens 30 "
        "--thought-tokens 10 --price 1,2 --json"
    )
    report = json.loads((await execute(*COMPARE, *flags.split())).out)
    react = report["workloads"][0]["planners"]["react"]
    call = len('search{"title":"Seventeen Letters"}') // 2 + 1
    assert (report["simulated"], react["accuracy"], react["output_tokens"]) == (
        True,
        1,
        3 * 10 + 2 * call + 30,
    )
    assert react["p50"] == pytest.approx(3 * 1 + 2 * 10 + (react["output_tokens"] - 3) / 100, abs=1e-3)
    assert react["cost"] == pytest.approx((react["input_tokens"] + 2 * react["output_tokens"]) / 1e6)


@real_time
async def test_a_user_s_model_tools_and_questions(files):
    async with provider(agent) as (url, _):
        options = ("--json", "--html", "report.html", "--traces", "traces")
        code, out, err = await execute(*COMPARE, *own(url), *options, cwd=files)
    report = json.loads(out)
    assert (code, report["simulated"], "a first run has failed" in err, "\x1b" in err) == (
        0,
        False,
        True,
        False,
    )
    for name, summary in report["workloads"][0]["planners"].items():
        assert [summary[each] for each in ("runs", "failed", "p95", "accuracy", "cost")] == [
            4,
            1,
            None,
            0.5,
            None,
        ]
        traces = [json.loads(path.read_text()) for path in sorted((files / "traces" / name).iterdir())]
        assert [trace["question"] for trace in traces] == ["Oslo?", "Lima?", "Broken?", "Again?"]
    assert "Measured on openai:m" in (files / "report.html").read_text()


@real_time
async def test_a_user_s_model_on_a_built_in_workload():
    instant = Latency(first_token=0, tokens_per_second=1e9, tokens_per_chunk=10)
    async with Workload("chain", latency=instant).provider.serve() as url:
        flags = f"--model openai:m --base-url {url} --workloads chain --limit 2 --tool-time 0"
        code, out, _ = await execute(*COMPARE, *flags.split())
    assert (code, out.count("100%"), out.startswith("Measured on openai:m, with simulated tools")) == (
        0,
        3,
        True,
    )


@real_time
async def test_if_nothing_finishes_it_says_why_and_fails(files):
    async with provider(refuses(401, "bad \x1b[31mkey")) as (url, _):
        code, out, _ = await execute(*COMPARE, *own(url), "--limit", "2", cwd=files)
    assert (code, "2 failed under compiler" in out, "bad \\x1b[31mkey" in out) == (1, True, True)
    assert out.count("unknown (no question finished under both") == 3


@pytest.mark.slow
@real_time
async def test_an_interruption_reports_the_questions_that_were_complete(files):
    reached = asyncio.Event()

    async def silence():
        reached.set()
        await asyncio.Event().wait()
        yield b""

    def stalls_on_the_second_question(request):
        asked = request.json["messages"][-1]["content"]
        return HttpResponse(silence()) if asked == "Lima?" and "tools" in request.json else agent(request)

    async with provider(stalls_on_the_second_question) as (url, _):
        process = await start(*COMPARE, *own(url), "--json", cwd=files)
        await reached.wait()
        process.send_signal(signal.SIGINT)
        code, out, _ = await outcome_of(process)
    assert (code, [run["question"] for run in json.loads(out)["workloads"][0]["runs"]]) == (
        130,
        ["Oslo?"] * 3,
    )


@real_time
async def test_a_speedup_is_called_meaningless_if_every_tool_raised(files):
    (files / "tools.py").write_text(
        TOOLS.format("read").replace("return len(city)", "raise OSError('\\x1b<b>')")
    )

    def persistent(request):
        messages = request.json["messages"]
        return "Final Answer: 4" if "failed" in messages[-1]["content"] else agent(request)

    async with provider(persistent) as (url, _):
        code, out, err = await execute(*COMPARE, *own(url), "--limit", "2", "--html", "it.html", cwd=files)
    page = (files / "it.html").read_text()
    assert (code, "a first tool call went wrong" in err, "\x1b" in out + err, "<b>" in page) == (
        0,
        True,
        False,
        False,
    )
    for shown in (out, page):
        assert shown.count("meaningless") >= 3
        assert "Tool calls under compiler: 2 failed and 0 rejected, of 2. size failed: OSError" in shown


@pytest.mark.slow
@real_time
@pytest.mark.parametrize("context", ['{"user": "ann"}', "ANN"])
async def test_tools_get_the_context_in_every_turn_of_a_conversation(context, files):
    (files / "tools.py").write_text(
        "from fanjoin import ToolContext, tool\n"
        "ANN = {'user': 'ann'}\n"
        "@tool(effect='read')\n"
        "async def size(city: str, ctx: ToolContext) -> int:\n"
        "    return len(ctx.context['user']) + 1\n"
    )
    (files / "ours.csv").write_text("conversation,question\na,Oslo?\na,Again?\nb,Lima?\nb,Again?\n")
    async with provider(agent) as (url, _):
        _, out, _ = await execute(
            *COMPARE, *own(url), "--context", context, "--limit", "1", "--json", cwd=files
        )
    runs = json.loads(out)["workloads"][0]["runs"]
    assert [(run["turn"], run["tool_calls"], run["failed_calls"]) for run in runs] == [(1, 1, 0)] * 3 + [
        (2, 1, 0)
    ] * 3


OWN = "--model openai:m --base-url http://127.0.0.1:9/v1 --questions ours.csv"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--questions ours.csv", "--questions needs --model"),
        ("--tools tools.py", "--tools needs --questions"),
        ("--context 1", "--context needs --questions"),
        (f"{OWN} --tools tools.py --context USER", "--context takes JSON"),
        ("--workloads ten", "--workloads must be one of"),
        ("--planners react,fast", "--planners must be one of"),
        ("--planners react,react", "'react' twice"),
        ("--planners reflexion", "reflexion needs --model"),
        ("--protocol text", "needs --model"),
        ("--limit 0", "--limit must be"),
        ("--tokens-per-second 0", "--tokens-per-second must be a number above 0"),
        ("--tool-time nan", "--tool-time must be"),
        ("--tolerance 10", "--tolerance must be a share"),
        ("--price 3", "--price takes"),
        ("--html absent/report.html", "cannot write to absent/report.html"),
        ("--traces .", "new or empty folder"),
        (f"{OWN} --html ours.csv", "would overwrite the questions"),
        (f"{OWN} --tools writes.py", "side effects of size"),
        (f"{OWN} --first-token 1", "--first-token sets the simulation"),
        (f"{OWN}x", "cannot read ours.csvx"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(flags, message, files, monkeypatch):
    monkeypatch.chdir(files)
    outcome = CliRunner().invoke(app, ["compare", *flags.split()])
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert message in outcome.stderr


@real_time
async def test_the_wikipedia_example(tmp_path):
    articles, asked = {"K2": "K2 is 8,611 m high.", "Denali": "Denali is 6,190 m high."}, []

    @asynccontextmanager
    async def wikipedia(request):
        (title,) = parse_qs(urlsplit(request.target).query)["gsrsearch"]
        asked.append(request.headers["user-agent"])
        found = {"query": {"pages": [{"title": title, "extract": articles.get(title)}]}}
        yield HttpResponse(json.dumps(found if title in articles else {"batchcomplete": True}).encode())

    def model(request):
        last = request.json["messages"][-1]["content"]
        if "Going by this text" in str(request.json["messages"]):
            return "8611" if "8,611" in str(request.json["messages"]) else "6190"
        if last.startswith("Results:"):
            return f"Final Answer: {last}"
        return (
            '1. figure("K2", "height")\n2. figure("Denali", "height")\n'
            '3. arithmetic("difference", [$1, $2])\n4. search("R&D = ?")\n5. join()'
        )

    (tmp_path / "one.txt").write_text("How much higher is K2 than Denali?")
    async with serve(wikipedia) as site, provider(model) as (url, _):
        _, out, _ = await execute(
            *COMPARE,
            *("--model", "openai:m", "--base-url", url, "--planners", "compiler", "--json"),
            *("--tools", EXAMPLES / "wikipedia.py", "--questions", tmp_path / "one.txt"),
            env=os.environ | {"WIKIPEDIA_API": site, "WIKIPEDIA_CONTACT": "me"},
        )
    answer = json.loads(out)["workloads"][0]["runs"][0]["answer"]
    assert "$3 = 2421.0\n$4 (search) failed: Wikipedia has nothing on 'R&D = ?'" in answer
    assert asked == ["fanjoin-example/1.0 (me)"] * 3


@real_time
@pytest.mark.slow
@pytest.mark.parametrize(("flag", "used"), [("--prefetch", "used,"), ("--prefetch-show", "shown),")])
async def test_a_prefetcher_s_gain_and_cost_are_reported_and_its_traces_can_be_viewed(tmp_path, flag, used):
    flags = f"--workloads two-lookups --limit 20 --planners react {flag} --traces traces --html page.html"
    out = (await execute(*COMPARE, *flags.split(), cwd=tmp_path)).out
    assert float(re.search(r"Speed-up of react\+prefetch over react: ([\d.]+)x", out)[1]) > 1.1
    (line,) = re.findall(r"Guesses under react\+prefetch: .*", out)
    assert (used in line, "Extra tool calls: " in line, "cold" in out) == (True, True, True)
    assert line in (tmp_path / "page.html").read_text()
    assert "<h2>Guesses</h2>" in view(tmp_path / "traces/react-prefetch/two-lookups-020.json")


@real_time
@pytest.mark.slow
async def test_prefetching_needs_a_tool_that_is_marked_for_it(files):
    async with provider(agent) as (url, requests):
        outcome = await execute(*COMPARE, *own(url), "--prefetch", cwd=files)
    assert (outcome.code, 'tool(effect="read", prefetch=True)' in outcome.err, requests) == (2, True, [])


@pytest.mark.slow
@real_time
@pytest.mark.parametrize("name", ["gpt-6-luna", "our-deployment"])
async def test_no_planner_reasons_where_react_cannot(name, files):
    def gpt(request):
        if "tools" in request.json and "reasoning_effort" not in request.json:
            return refuses(400, "Function tools with reasoning_effort are not supported")
        return "Final Answer: 4"

    async with provider(gpt) as (url, requests):
        flags = (*own(url), "--model", f"openai:{name}", "--limit", "1")
        code, _, err = await execute(*COMPARE, *flags, cwd=files)
    assert [each.json.get("reasoning_effort") for each in requests[-3:]] == ["none"] * 3
    assert (code, f"openai-responses:{name}" in err) == (0, True)


def test_an_ambiguous_number_is_named_before_any_model_is_asked(tmp_path, capsys):
    (path := tmp_path / "ours.csv").write_text("question;answer\nHow far?;1.234\nHow many?;12\n")
    jobs.own(path, None, None, None, allow_writes=True)
    told = " ".join(capsys.readouterr().err.split())
    assert ("ambiguous numbers in ours.csv: 1." in told, "1.234" in told) == (True, True)
