import asyncio
import os
import re
import shlex
import signal
import socket
import sys
from contextlib import asynccontextmanager

import pytest
import uvicorn
from pydantic import BaseModel

from fanjoin import Attachment, Compiler, Kernel, Limits, Prefetcher, ReAct
from fanjoin.adapters import OpenAIChat, mcp_tools
from fanjoin.adapters.mcp.results import value_of
from support import REPOSITORY, real_time
from support.command import execute
from support.mcp_server import COMMAND, ODD_NAMES, TOOLS, HTTPServer
from support.models import Scripted
from support.provider import calls, provider
from support.runs import nothing_left_running, run_plan, solve, states

pytestmark = real_time


def named(tools):
    return {each.name: each for each in tools}


def values(result):
    return [task.value for task in result.tasks]


async def until(holds):
    async with asyncio.timeout(30):
        while not await holds():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@pytest.fixture(params=["stdio", "http"])
def connect(request):
    @asynccontextmanager
    async def connect(**options):
        async with (
            HTTPServer().listen() as url,
            mcp_tools(url if request.param == "http" else COMMAND, **options) as tools,
        ):
            yield tools

    return connect


async def run_calls(tools, *planned):
    """Each call in a plan of its own."""

    async def planner(run, _):
        for name, args in planned:
            async with run.plan() as plan:
                plan.add(name, args)

    # Not `solve`, which allows no new task to outlast the run: a server that was started again has some.
    async with Kernel(planner, model=Scripted(), tools=tools) as kernel:
        return await kernel.run("?")


@pytest.mark.slow
async def test_the_real_time_server():
    plan = """1. convert_time("UTC", "12:00", "Asia/Kathmandu")
    2. get_current_time($1.target.timezone)
    3. get_current_time("Mars/Olympus")"""
    model = Scripted(plan, "Finish(done)")
    async with mcp_tools([sys.executable, "-m", "mcp_server_time"], trusted=True) as tools:
        result = await solve(Compiler(), model, tools)
    converted, now, _ = values(result)
    assert ([each.effect for each in tools], states(result)) == (["read"] * 2, ["done", "done", "failed"])
    assert (converted["time_difference"], now["timezone"]) == ("+5.75h", "Asia/Kathmandu")
    assert "-> {timezone: string" in model.requests[0].messages[0].text
    assert "Invalid timezone" in model.said()


@pytest.mark.slow
async def test_every_page_is_listed_and_every_name_can_be_called(connect):
    async with connect() as tools:
        odd = tools[-len(ODD_NAMES) :]
        result = await run_plan("\n".join(f"{n}. {each.name}()" for n, each in enumerate(odd, 1)), tools)
    assert (len(tools), [value["name"] for value in values(result)]) == (len(TOOLS), ODD_NAMES)
    assert [each.name for each in odd[1:2] + odd[3:6]] == [
        "files_read",
        "tool_3d",
        "tool_join",
        "tool_finish",
    ]
    assert "मौसम" in named(odd)


async def test_a_name_that_providers_refuse_works_in_a_native_call():
    def call_it(request):
        (offered,) = request.json["tools"]
        assert offered["function"]["name"].replace("_", "").isalnum()
        return calls(offered["function"]["name"])

    async with (
        mcp_tools(COMMAND, only=["a.b"]) as tools,
        provider(call_it, "Done.") as (url, _),
        Kernel(ReAct(), model=OpenAIChat("m", base_url=url), tools=tools) as kernel,
    ):
        assert values(await kernel.run("?")) == [{"name": "a.b"}]


async def test_a_prefix_tells_servers_apart():
    async with (
        mcp_tools(COMMAND, prefix="eu_", only=["about"]) as europe,
        mcp_tools(COMMAND, prefix="us_", only=["about"]) as america,
    ):
        first, second = values(await run_plan("1. eu_about()\n2. us_about()", europe + america))
    assert first["pid"] != second["pid"]


@pytest.mark.parametrize(("trusted", "reads"), [(False, []), (True, ["add", "nap", "about"])])
async def test_all_is_a_write_but_what_a_trusted_server_calls_read_only(trusted, reads):
    async with mcp_tools(COMMAND, trusted=trusted) as tools:
        assert [each.name for each in tools if each.effect != "write"] == reads
        assert {(each.effect, each.timeout) for each in tools if each.name in reads} <= {("read", 60)}


async def test_an_untrusted_tool_is_not_called_by_a_broken_plan():
    async with mcp_tools(COMMAND) as tools:
        result = await run_plan("1. add(1, 2)\n2. missing()", tools)
        assert (states(result), (await named(tools)["about"]())["calls"]) == (
            ["skipped", "rejected"],
            ["about"],
        )


async def test_options_apply_to_all_tools_or_to_one():
    limits = Limits(concurrency=2)
    own = {"add": {"name": "plus", "timeout": 5, "guard": lambda args, _: args["a"] > 0}}
    async with mcp_tools(COMMAND, effect="once", timeout=30, limits=limits, per_tool=own) as tools:
        result = await run_plan('1. plus(1, 2)\n2. plus(0, 2)\n3. plus("one", 2)\n4. nap(0)', tools)
    assert (states(result), limits.stats().admitted) == (["done", "rejected", "rejected", "done"], 2)
    assert [(each.effect, each.timeout) for each in tools[:2]] == [("once", 5), ("once", 30)]


@pytest.mark.slow
async def test_a_tool_is_called_on_a_guess_only_if_it_is_marked():
    async def planner(run, question):
        await run.call("nap", {"seconds": 0})
        return await run.call("a.b", {"city": question.split()[-1]})

    marked = {"a.b": {"effect": "read", "prefetch": True, "schema": {"properties": {"city": {}}}}}
    async with mcp_tools(COMMAND, trusted=True, per_tool=marked) as tools:
        kernel = Kernel(planner, model=Scripted(), tools=tools, prefetcher=Prefetcher())
        results = [await kernel.run(f"The weather in Town{number}") for number in range(12)]
        made = (await named(tools)["about"]())["calls"]
    assert [each.name for each in tools if each.prefetch] == ["a.b"]
    assert [(each["value"], each["used_by"]) for each in results[-1].trace["guesses"]] == [
        ({"name": "a.b", "city": "Town11"}, results[-1].tasks[1].path)
    ]
    assert (made.count("a.b"), made.count("nap")) == (12, 12)


def text(*texts):
    return {"content": [{"type": "text", "text": each} for each in texts]}


def blocks(*content, structured=None):
    return {"content": content, "structuredContent": structured}


def blob(uri, **more):
    return {"type": "resource", "resource": {"uri": uri, "blob": "aG\nk=", **more}}


IMAGE = {"type": "image", "data": "aGk=", "mimeType": "image/png"}
PNG = Attachment(b"hi", media_type="image/png")
LINK = {"type": "resource_link", "name": "a", "uri": "http://127.0.0.1:1/a.png"}
RESULTS = [
    (text("shown") | {"structuredContent": {"result": 1}}, {"result": 1}),
    (text("shown") | {"structuredContent": {}}, {}),
    (text(' {"a": [1]}'), {"a": [1]}),
    (text('{"a": 1}', '{"a": 2}'), [{"a": 1}, {"a": 2}]),
    (text("1.10"), "1.10"),
    (text("[not JSON"), "[not JSON"),
    (text("one", "two"), "one\ntwo"),
    (text("x" * 3_000_000), "x" * 3_000_000),
    (text(), None),
    (blocks(IMAGE), PNG),
    (blocks(*text("Oslo")["content"], IMAGE, IMAGE), ["Oslo", PNG, PNG]),
    (blocks(IMAGE | {"type": "audio", "mimeType": "audio/wav"}), Attachment(b"hi", media_type="audio/wav")),
    (
        blocks(blob("file:///a%20b.pdf?v=1/2")),
        Attachment(b"hi", media_type="application/pdf", name="a b.pdf"),
    ),
    (blocks(blob("db://a/b", mimeType="image/gif")), Attachment(b"hi", media_type="image/gif", name="b")),
    (blocks(blob("db://a/b")), Attachment(b"hi", media_type="application/octet-stream", name="b")),
    (blocks(LINK), LINK),
    (blocks(IMAGE, structured={"n": 1}), {"n": 1, "attachments": [PNG]}),
    (blocks(IMAGE, structured={"attachments": 1}), {"attachments": 1, "_attachments": [PNG]}),
    (blocks(IMAGE, structured={"pages": [IMAGE]}), {"pages": [IMAGE | {"data": PNG}]}),
    ({"content": [{"type": "resource", "resource": {"uri": "file:///a", "text": "é"}}]}, "é"),
]


async def test_results_become_values(connect):
    async with connect() as tools:
        assert [await named(tools)["reply"](**sent) for sent, _ in RESULTS] == [value for _, value in RESULTS]
        assert values(await run_plan("1. add(1, 2)\n2. add($1, $1)", tools)) == [3, 6]


@pytest.mark.parametrize("value", [[1, 2], 3, "done"])
def test_an_attachment_does_not_change_the_type_that_a_schema_promises(value):
    from mcp.types import CallToolResult

    sent = CallToolResult.model_validate(blocks(IMAGE, structured={"result": value}))
    assert value_of(sent, {"properties": {"result": {}}, "required": ["result"]}) == value


def test_a_field_keeps_its_data_if_the_attachment_is_refused():
    from mcp.types import CallToolResult

    sent = CallToolResult.model_validate(blocks(IMAGE | {"mimeType": "png"}, structured={"chart": "aGk="}))
    value = value_of(sent, None)
    assert (value["chart"], "was left out" in value["attachments"][0]) == ("aGk=", True)


async def test_an_attachment_that_is_refused_becomes_a_note_and_the_rest_stands(monkeypatch):
    monkeypatch.setattr("fanjoin.kernel.values.attachment.MAX_ATTACHMENT_BYTES", 2)
    faults = [{"data": "data:,aGk="}, {"data": ""}, {"data": "aGlp"}, {"mimeType": "png"}]
    async with mcp_tools(COMMAND) as tools:
        kept, *notes = await named(tools)["reply"](**blocks(IMAGE, *(IMAGE | each for each in faults)))
    assert (kept, [each.partition(":")[0] for each in notes]) == (PNG, ["[an attachment was left out"] * 4)


async def test_the_model_is_shown_an_image_that_comes_with_structured_content():
    model = Scripted(f"1. reply(content=[{IMAGE}], structuredContent={{'n': 1}})", "Finish(done)")
    async with mcp_tools(COMMAND, only=["reply"]) as tools:
        await solve(Compiler(), model, tools)
    assert (model.requests[1].messages[-1].attachments, "aGk=" in model.requests[1].messages[-1].text) == (
        (PNG,),
        False,
    )


async def test_a_faulty_schema_leaves_the_check_to_the_server():
    async with mcp_tools(COMMAND, only=["sloppy"]) as tools:
        model = Scripted("1. sloppy(3)", "Finish(done)")
        assert values(await solve(Compiler(), model, tools)) == [{"name": "sloppy", "n": 3}]
    assert "n: How many." in model.requests[0].messages[0].text


async def test_errors_reach_the_model_and_say_whether_a_write_may_have_happened(connect):
    async with connect() as tools:
        result = await run_calls(
            tools,
            ("reply", text("No such row.") | {"isError": True}),
            ("refuse", {"code": -32602, "message": "Bad row."}),
            ("refuse", {"code": -32603, "message": "Oops"}),
            ("reply", {"content": 7}),
            ("add", {"a": 1, "b": 2}),
        )
    assert [(task.state, task.feedback) for task in result.tasks] == [
        ("failed", "No such row."),
        ("failed", "Bad row."),
        ("unknown", "Oops, and may have taken effect"),
        ("unknown", "the tool's server sent a reply that cannot be read, and may have taken effect"),
        ("done", None),
    ]
    # The tool itself has run in the first case, so only the second may be tried again.
    assert [task.cause for task in result.tasks[:2]] == ["error", "tool_error"]


async def test_text_that_cannot_be_sent_fails_its_call_alone(connect):
    async with connect() as tools:
        result = await run_calls(tools, ("a.b", {"text": "\ud800"}), ("add", {"a": 1, "b": 2}))
    assert states(result) == ["failed", "done"]


@pytest.mark.slow
async def test_the_manual_s_program():
    manual = (REPOSITORY / "docs/tools.md").read_text(encoding="utf-8").partition("## MCP servers")[2]
    program = re.search(r"(?s)```python\n(.*?)```", manual)[1]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    assert await execute(sys.executable, "-c", program, env=os.environ | {"PATH": path}) == (0, "+9.0h\n", "")


async def test_calls_overlap_and_cancelling_the_run_cancels_them_on_the_server(connect):
    async with connect(trusted=True) as tools:

        async def count(name, expected):
            return (await named(tools)["about"]())[name] == expected

        running = asyncio.create_task(run_plan("1. nap(100)\n2. nap(101)\n3. nap(102)", tools))
        await until(lambda: count("naps", 3))
        running.cancel()
        await until(lambda: count("cancelled", 3))
        assert running.cancelled()


async def test_a_timeout_ends_one_call():
    async with mcp_tools(COMMAND, trusted=True, per_tool={"nap": {"timeout": 0.05}}) as tools:
        result = await run_plan("1. nap(100)\n2. add(1, 2)", tools)
    assert [(task.state, task.error) for task in result.tasks] == [
        ("failed", "timed out after 0.05 s"),
        ("done", None),
    ]


async def test_a_write_whose_server_dies_is_unknown_and_is_not_repeated(caplog):
    async with mcp_tools(COMMAND, retries=2) as tools:
        result = await run_calls(tools, ("crash", {}), ("crash", {}), ("add", {"a": 1, "b": 2}))
        assert (await named(tools)["about"]())["calls"] == ["add", "about"]
    assert (result.status, states(result)) == ("finished", ["unknown", "rejected", "done"])
    assert caplog.text.count("has stopped, and is being started again") == 1


async def test_a_killed_server_fails_its_calls_and_is_started_again_once_for_all_that_follow():
    with nothing_left_running():
        async with mcp_tools(COMMAND, trusted=True) as tools:
            about = named(tools)["about"]
            pid = (await about())["pid"]

            async def kill():
                os.kill(pid, signal.SIGKILL)

            result = await run_plan("1. nap(100)\n2. kill()", [*tools, kill])
            (restarted,) = {each["pid"] for each in await asyncio.gather(*(about() for _ in range(20)))}
    assert (result.status, states(result)) == ("finished", ["failed", "done"])
    with pytest.raises(ProcessLookupError):
        os.kill(restarted, 0)


class Launcher:
    """A command that notes its process id, runs a line of shell that a test can change, and then serves."""

    def __init__(self, folder):
        self._log, self._first = folder / "starts", folder / "first"
        self.first("")
        self.command = ["sh", "-c", 'echo $$ >> "$0"; . "$1"; shift; exec "$@"', self._log, self._first]
        self.command += COMMAND

    def first(self, line):
        self._first.write_text(line)

    def pids(self):
        return [int(each) for each in self._log.read_text().split()]


async def test_a_server_that_dies_at_once_is_not_started_for_every_call(tmp_path, monkeypatch):
    launcher = Launcher(tmp_path)
    async with mcp_tools(launcher.command) as tools:
        launcher.first("exit 1")
        result = await run_calls(tools, ("crash", {}), *[("add", {"a": 1, "b": 2})] * 20)
        assert (states(result), len(launcher.pids())) == (["unknown"] + ["failed"] * 20, 6)
        assert "cannot connect to the MCP server run by sh" in result.tasks[1].error
        assert "keeps stopping" in result.tasks[-1].error
        launcher.first("")
        monkeypatch.setattr("fanjoin.adapters.mcp.connection._PAUSE_SECONDS", 0)
        assert await named(tools)["add"](a=1, b=2) == 3


@pytest.mark.slow
async def test_a_server_that_works_between_its_deaths_is_always_started_again():
    async with mcp_tools(COMMAND, effect="once") as tools:
        result = await run_calls(tools, *[("crash", {}), ("add", {"a": 1, "b": 2})] * 7)
    assert states(result) == ["failed", "done"] * 7


@pytest.mark.slow
async def test_a_write_that_gives_up_on_a_slow_start_is_not_in_doubt_and_the_start_goes_on(tmp_path):
    launcher = Launcher(tmp_path)
    async with mcp_tools(launcher.command, per_tool={"add": {"timeout": 0.5}}) as tools:
        launcher.first(f"until [ -e {tmp_path}/go ]; do sleep 0.01; done")
        _, unsent = (await run_calls(tools, ("crash", {}), ("add", {"a": 1, "b": 2}))).tasks
        (tmp_path / "go").touch()
        assert ((await named(tools)["about"]())["calls"], len(launcher.pids())) == (["about"], 2)
    assert (unsent.state, unsent.cause, "was not sent" in unsent.error) == ("failed", "tool_error", True)


async def test_leaving_the_block_ends_a_start_that_is_under_way(tmp_path):
    async def has_started():
        return (tmp_path / "asked").exists()

    launcher = Launcher(tmp_path)
    with nothing_left_running():
        async with mcp_tools(launcher.command) as tools:
            launcher.first(f"while read line; do : > {tmp_path}/asked; done; exit")
            await run_calls(tools, ("crash", {}))
            waiting = asyncio.create_task(named(tools)["about"]())
            await until(has_started)
        with pytest.raises(ConnectionError, match="was closed"):
            await waiting
    with pytest.raises(ProcessLookupError):
        os.kill(launcher.pids()[1], 0)


@pytest.mark.slow
async def test_an_http_server_can_go_and_come_back_without_its_sessions():
    server, add = HTTPServer(), ("add", {"a": 1, "b": 2})
    listening = server.listen()
    async with mcp_tools(await listening.__aenter__(), per_tool={"nap": {"effect": "read"}}) as tools:
        assert (await run_calls(tools, ("crash", {}))).tasks[0].state == "unknown"
        await listening.__aexit__(None, None, None)
        (down,) = (await run_calls(tools, add)).tasks
        assert (down.state, f"the MCP server at 127.0.0.1:{server.port}" in down.error) == ("failed", True)
        server.session, server.calls = "second", []
        async with server.listen(server.port):
            sums = await asyncio.gather(*(named(tools)["add"](a=n, b=1) for n in range(20)))
        assert (sums, server.calls) == (list(range(1, 21)), ["add"] * 20)


async def test_http_statuses_are_read_as_for_any_tool():
    server, limits = HTTPServer(), Limits()
    async with (
        server.listen() as url,
        mcp_tools(url, trusted=True, limits=limits, headers={"Authorization": "Bearer k"}) as tools,
    ):

        async def after(status, name):
            server.statuses = [status]
            async with Kernel(
                lambda run, _: run.call(name, {"a": 1, "b": 2}), model=Scripted(), tools=tools
            ) as kernel:
                return (await kernel.run("?")).tasks[0]

        assert ((await after("429 Too Many Requests", "add")).value, limits.stats().throttles) == (3, 1)
        assert (await after("401 Unauthorized", "tool_3d")).error == "HTTPRefusal: HTTP 401 Unauthorized"
        assert (await after("504 Gateway Timeout", "tool_3d")).state == "unknown"
        assert server.headers["authorization"] == "Bearer k"


async def test_a_refused_key_is_named_as_such_and_not_shown():
    server = HTTPServer()
    server.statuses = ["401 Unauthorized"] * 2
    async with server.listen() as url:
        with pytest.raises(ConnectionError) as refused:
            async with mcp_tools(f"{url}?key=secret".replace("//", "//me:secret@")):
                pass
    assert (
        str(refused.value)
        == f"cannot connect to the MCP server at 127.0.0.1:{server.port}: HTTP 401 Unauthorized"
    )


class Place(BaseModel):
    name: str


def sdk_server():
    from mcp.server import MCPServer  # here, as it would add a second to every process that collects tests

    server = MCPServer("places", log_level="CRITICAL")
    server.napping, server.woken = asyncio.Event(), asyncio.Event()

    @server.tool()
    async def places() -> list[Place]:
        return [Place(name="Oslo")]

    @server.tool()
    async def shout(text: str) -> str:
        return text.upper()

    @server.tool()
    async def nap() -> None:
        server.napping.set()
        try:
            await asyncio.sleep(100)
        finally:
            server.woken.set()

    return server


@asynccontextmanager
async def served(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            server.should_exit = True
            await serving


@pytest.mark.parametrize("over_http", [False, True])
async def test_the_sdk_s_own_server_in_the_newest_protocol(over_http):
    server = sdk_server()
    async with (
        served(server.streamable_http_app()) as url,
        mcp_tools(url if over_http else server, effect="once") as tools,
    ):
        model = Scripted("1. places()\n2. shout($1[0].name)", "Finish(done)")
        async with Kernel(Compiler(), model=model, tools=tools) as kernel:
            assert values(await kernel.run("?")) == [[{"name": "Oslo"}], "OSLO"]
            async with kernel.stream("?", model=Scripted("1. nap()")):
                await server.napping.wait()
        await asyncio.wait_for(server.woken.wait(), 30)
    assert "places() -> list[{name: string}]" in model.requests[0].messages[0].text


async def test_a_command_gets_its_words_and_only_the_variables_given(monkeypatch):
    monkeypatch.setenv("OUR_SECRET", "1")
    async with mcp_tools(f"{shlex.join(COMMAND)} 'a b' $HOME ;", env={"TOKEN": "t"}) as tools:
        about = await named(tools)["about"]()
    assert (about["argv"], about["env"]["TOKEN"], "OUR_SECRET" in about["env"]) == (
        ["a b", "$HOME", ";"],
        "t",
        False,
    )


async def test_the_block_may_end_in_another_task_and_by_an_error_and_leaves_nothing():
    with nothing_left_running():
        block = mcp_tools(COMMAND)
        about = named(await asyncio.create_task(block.__aenter__()))["about"]
        pid = (await about())["pid"]
        assert not await block.__aexit__(KeyError, KeyError("ours, and in no group"), None)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    with pytest.raises(ConnectionError, match="was closed"):
        await about()


@pytest.mark.parametrize(
    ("server", "options", "error", "message"),
    [
        ("no-such-server", {}, ConnectionError, "run by no-such-server: No such file"),
        ([sys.executable, "-c", "pass"], {}, ConnectionError, "it closed the connection"),
        (
            [sys.executable, "-c", "open(0).read()"],
            {"connect_timeout": 0.1},
            ConnectionError,
            "no answer in 0.1 s",
        ),
        ("http://", {}, ValueError, "URL has no host"),
        (" ", {}, ValueError, "command is empty"),
        ("server 'open", {}, ValueError, "no closing quotation"),
        (None, {}, TypeError, "a command or a URL, not NoneType"),
        (COMMAND, {"only": ["ad"]}, ValueError, "has no tool 'ad'; it has add, nap"),
        (COMMAND, {"only": "add"}, TypeError, "a list of names"),
        (COMMAND, {"per_tool": {"ad": {"timeout": 1}}}, ValueError, "has no tool 'ad'"),
        (COMMAND, {"per_tool": {"add": {"time": 1}}}, TypeError, "'add' has no option 'time'"),
        (COMMAND, {"trusted": True, "prefetch": True}, ValueError, "reply.*needs effect=.read"),
        (COMMAND, {"name": "one"}, TypeError, "no tool option 'name'"),
        (COMMAND, {"effect": "safe"}, ValueError, "effect must be one of"),
        (COMMAND, {"trusted": "no"}, TypeError, "trusted must be a bool"),
        (COMMAND, {"headers": {}}, ValueError, "headers needs a server that is a URL"),
        (COMMAND, {"env": {"TOKEN": None}}, TypeError, "the value of TOKEN must be text"),
    ],
)
async def test_what_cannot_work_says_why(server, options, error, message):
    with nothing_left_running(), pytest.raises(error, match=message):
        async with mcp_tools(server, **options):
            pass


async def test_a_list_of_tools_without_end_is_refused(monkeypatch):
    monkeypatch.setattr("fanjoin.adapters.mcp.connection._MAX_PAGES", 20)
    with pytest.raises(ConnectionError, match="more than 20 pages"):
        await mcp_tools([*COMMAND, "--endless"]).__aenter__()


@pytest.mark.slow
async def test_a_missing_sdk_names_its_extra():
    program = (
        "import asyncio, sys; sys.modules['mcp'] = None\n"
        "from fanjoin.adapters import mcp_tools\n"
        "asyncio.run(mcp_tools('server').__aenter__())"
    )
    assert 'MCP needs the "mcp" extra, fanjoin[mcp]' in (await execute(sys.executable, "-c", program)).err
