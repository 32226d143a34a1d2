import asyncio
import json
import subprocess
import sys

import pytest

import fanjoin
from fanjoin import Compiler, Kernel, Message, ModelError, RunError
from fanjoin.kernel.records import Usage
from support.models import Scripted
from support.runs import nothing_left_running, run_plan, solve


async def echo_question(run, question):
    return await run.ask(question)


async def test_messages_are_the_next_history():
    kernel = Kernel(echo_question, model=(model := Scripted("One.", "Two.")))
    second = await kernel.run("Second?", history=(await kernel.run("First?")).messages)
    assert second.messages == [*model.requests[1].messages, Message("assistant", "Two.")]
    assert [message.text for message in second.messages] == ["First?", "One.", "Second?", "Two."]


async def test_a_run_s_own_settings_do_not_outlast_it(shop):
    async def describe(run, question):
        return [tool.name for tool in run.tools], run.instructions, await run.ask(question)

    kernel = Kernel(describe, model=Scripted("usual"), tools=[shop.echo], instructions="Usual.")
    other = await kernel.run("?", model=Scripted("other"), tools=[], instructions="")
    assert other.answer == ([], "", "other")
    assert (await kernel.run("?", planner=echo_question)).answer == "usual"
    assert (await kernel.run("?")).answer == (["echo"], "Usual.", "usual")


async def test_usage_adds_up_what_was_reported_and_marks_an_estimate(shop):
    reported = Usage(input_tokens=10, output_tokens=3, cost=0.5)
    result = await solve(
        Compiler(), Scripted(["1. nothing()\n2. join()", reported], ["ok", reported]), shop.tools
    )
    assert result.usage == Usage(model_calls=2, input_tokens=20, output_tokens=6, cost=1.0)
    guessed = (await solve(echo_question, Scripted("x" * 400))).usage
    assert (guessed.output_tokens, guessed.estimated, guessed.cost) == (100, True, None)


@pytest.mark.slow
async def test_the_trace_is_strict_json_whatever_tools_return():
    async def odd():
        loop = []
        loop.append(loop)
        return loop

    async def odder():
        return {
            (1, 2): {3},
            "bytes": b"\xff",
            "nan": float("nan"),
            "object": object(),
            "half": "\ud800",
            "big": 10**5000,
        }

    result = await run_plan("1. odd()\n2. odder()", [odd, odder])
    trace = json.loads(json.dumps(result.trace, allow_nan=False))
    assert (trace["version"], trace["status"], trace["tasks"][1]["value"]["[1, 2]"]) == (1, "finished", [3])


async def test_a_provider_s_failure_is_a_result_until_it_is_raised():
    result = await solve(echo_question, Scripted([OSError("down")]))
    assert (result.status, result.answer, result.reason) == ("failed", None, "OSError: down")
    with pytest.raises(ModelError, match="down"):
        result.raise_for_status()


async def test_a_planner_s_bug_propagates_from_run_and_from_stream():
    async def buggy(run, question):
        raise KeyError("bug")

    kernel = Kernel(buggy, model=Scripted())
    with pytest.raises(KeyError):
        await kernel.run("?")
    async with kernel.stream("?") as events:
        with pytest.raises(KeyError):
            await anext(events)


async def test_closing_stops_runs_in_flight_and_the_kernel_can_go_on(shop):
    kernel = Kernel(Compiler(), model=Scripted("1. wait(100)", '1. finish("again")'), tools=shop.tools)
    with nothing_left_running():
        running = asyncio.create_task(kernel.run("?"))
        await asyncio.sleep(1)
        await kernel.aclose()
        assert shop.working == 0
        with pytest.raises(RunError, match="the kernel was closed"):
            (await running).raise_for_status()
    assert (await kernel.run("?")).answer == "again"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"histroy": []}, "no option 'histroy'"),
        ({"history": [("user", "hi")]}, "must be a Message"),
        ({"model": "gpt"}, "must be a model"),
        ({"planner": Compiler}, "with the parentheses"),
        ({"budget": 30}, "must be a Budget"),
        ({"output": asyncio.Lock}, "a type that JSON can fill"),
    ],
)
async def test_a_caller_s_mistake_raises_before_any_call(options, message):
    with pytest.raises(TypeError, match=message):
        await Kernel(echo_question, model=Scripted([AssertionError()])).run("?", **options)


@pytest.mark.slow
def test_importing_loads_nothing_optional_and_one_copy_of_each_folder():
    code = "import sys, fanjoin, fanjoin.adapters; print(*sys.modules)"
    loaded = set(
        subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, check=True
        ).stdout.split()
    )
    assert not loaded & {"aiohttp", "typer", "looptime", "numpy", "huggingface_hub", "jsonschema"}
    assert not loaded & {"ag_ui", "genai_prices", "langchain_core", "mcp", "opentelemetry", "pandas"}
    assert not loaded & {"psycopg", "pydantic_ai", "redis", "temporalio"}
    assert not loaded & {"kernel", "dispatch"}
    assert all(hasattr(fanjoin, name) for name in fanjoin.__all__)
