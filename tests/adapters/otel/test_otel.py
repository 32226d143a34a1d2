import asyncio
import json
import sys
from collections import Counter

import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import SpanKind, StatusCode

from fanjoin import Budget, Compiler, Kernel, Limits, ReAct, Throttled, ToolContext, as_tool, tool
from fanjoin.adapters import (
    Anthropic,
    FunctionModel,
    OpenAIChat,
    OpenAIResponses,
    OpenTelemetry,
    SQLiteJournal,
    ToolCall,
    Usage,
)
from support import real_time
from support.dialects import Wire, error, written
from support.models import Scripted
from support.orders import OPENING, QUESTION, Clerk, Orders, calling, taught
from support.runs import ask


class Host:
    """A service with the real SDK, which exports to memory."""

    def __init__(self, **tracing):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self._traces = TracerProvider(shutdown_on_exit=False, **tracing)
        self._traces.add_span_processor(SimpleSpanProcessor(self._exporter))
        self._meters = MeterProvider([self._reader], shutdown_on_exit=False)
        self.span = self._traces.get_tracer("host").start_as_current_span

    def kernel(self, planner, model, *tools, content=False, **options):
        telemetry = OpenTelemetry(tracer_provider=self._traces, meter_provider=self._meters, content=content)
        return Kernel(planner, model=model, tools=tools, telemetry=telemetry, **options)

    def spans(self, prefix=""):
        return [span for span in self._exporter.get_finished_spans() if span.name.startswith(prefix)]

    def lineages(self):
        """How often each line of descent occurs."""
        by_id = {span.context.span_id: span for span in self.spans()}

        def lineage(span):
            return f"{lineage(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return Counter(map(lineage, self.spans()))

    def points(self, name, **labels):
        (scope,) = self._reader.get_metrics_data().resource_metrics[0].scope_metrics
        points = [
            point for metric in scope.metrics if metric.name == name for point in metric.data.data_points
        ]
        return [point for point in points if set(labels.values()) <= set(point.attributes.values())]

    def gauges(self):
        names = ("fanjoin.runs.in_flight", "fanjoin.calls.in_flight", "fanjoin.calls.waiting")
        return [sum(point.value for point in self.points(name)) for name in names]

    def total(self, name, **labels):
        points = self.points(name, **labels)
        return sum(point.count for point in points), pytest.approx(sum(point.sum for point in points))

    def everything(self):
        return "".join(span.to_json() for span in self.spans()) + self._reader.get_metrics_data().to_json()


@pytest.fixture
def host(caplog):
    host = Host()
    yield host
    assert not [each.message for each in caplog.get_records("call") if each.name.startswith("opentelemetry")]


async def nap(seconds: float = 1):
    await asyncio.sleep(seconds)
    return seconds


def planning(plan):
    return Scripted(plan, "Finish(done)")


RUN = "request > invoke_agent Compiler"


async def test_spans_nest_under_the_host_s_and_a_tool_s_own_under_its_task(host):
    async def lookup(key: str, ctx: ToolContext):
        with host.span("query"):
            return await ctx.run.ask(key)

    async def reply(request):
        with host.span("POST"):
            yield {"plan": '1. lookup("a")\n2. nap()\n3. lookup($1)', "ask": "b"}.get(
                request.purpose, "Finish(c)"
            )

    model = FunctionModel(reply)
    with host.span("request") as request:
        await host.kernel(Compiler(), model, lookup, nap).run("?")
        assert trace.get_current_span() is request
    chat, task = f"chat {model.name}", f"{RUN} > execute_tool lookup"
    assert host.lineages() == {
        "request": 1,
        RUN: 1,
        f"{RUN} > {chat}": 2,
        f"{RUN} > {chat} > POST": 2,
        f"{RUN} > execute_tool nap": 1,
        task: 2,
        f"{task} > query": 2,
        f"{task} > query > {chat}": 2,
        f"{task} > query > {chat} > POST": 2,
    }


@real_time
async def test_a_sync_tool_s_span_follows_it_into_its_thread(host):
    def blocking():
        with host.span("query"):
            pass

    with host.span("request"):
        await host.kernel(Compiler(), planning("1. blocking()"), blocking).run("?")
    assert f"{RUN} > execute_tool blocking > query" in host.lineages()


async def test_items_nested_planners_and_a_planner_s_own_spans(host):
    async def inner(run, _):
        with host.span("stage"):
            return await run.call("nap")

    helper = as_tool(inner, name="helper", description="", tools=[nap])
    with host.span("request"):
        await host.kernel(Compiler(), planning('1. nap(each([1, 2]))\n2. helper("?")'), nap, helper).run("?")
    assert host.lineages()[f"{RUN} > execute_tool nap > execute_tool nap"] == 2
    assert f"{RUN} > execute_tool helper > stage > execute_tool nap" in host.lineages()
    assert host.total("gen_ai.execute_tool.duration", tool="nap") == (3, 4)


@pytest.mark.parametrize("content", [False, True])
async def test_an_expression_is_no_tool_execution_and_holds_its_items(host, content):
    plan = "1. nap(each([1, 2]))\n2. [nap(nap(x)) for x in $1]\n3. sum($2)\n4. nap() if $3 > 9\n5. nap($4)"
    with host.span("request"):
        await host.kernel(Compiler(), planning(plan), nap, content=content).run("?")
    assert {name: count for name, count in host.lineages().items() if "expression" in name} == {
        f"{RUN} > expression": 2,
        f"{RUN} > expression > execute_tool nap": 4,
    }
    assert not any(name.startswith("gen_ai") for span in host.spans("expression") for name in span.attributes)
    assert ("sum($2)" in host.everything()) == content
    assert host.total("gen_ai.execute_tool.duration") == (6, 9)
    assert (host.total("fanjoin.calls.queue_wait", kind="execute_tool"), host.gauges()) == ((6, 0), [0, 0, 0])
    (run,) = host.spans("invoke_agent")
    assert [event.attributes["fanjoin.cause"] for event in run.events] == ["not_taken"] * 2
    assert "error.type" not in host.everything()


async def test_the_items_of_a_long_loop_all_nest_under_their_line(host):
    plan = "1. numbers()\n2. [nap(x) for x in $1 if sum([y for y in $1]) and x < 30]"

    async def numbers():
        return list(range(100))

    with host.span("request"):
        await host.kernel(Compiler(), planning(plan), nap, numbers).run("?")
    assert host.lineages()[f"{RUN} > expression > execute_tool nap"] == 30


async def test_concurrent_runs_that_share_a_quota_keep_their_own_traces(host):
    async def planner(run, question):
        await run.call("nap")
        return await run.ask(question)

    one = Limits(concurrency=1)
    kernel = host.kernel(planner, Scripted([1, "a"], limits=one), tool(nap, limits=one), max_runs=5)

    async def request(number):
        with host.span(f"request {number}") as span:
            async with kernel.stream("?") as events:
                async for _ in events:
                    assert trace.get_current_span() is span

    await asyncio.gather(*map(request, range(20)))
    assert (len(host.lineages()), set(host.lineages().values()), host.gauges()) == (80, {1}, [0, 0, 0])


async def test_attributes_follow_the_conventions(host):
    usage = Usage(input_tokens=100, output_tokens=7, cached_tokens=60, cost=0.5)
    model = Scripted([2, "1. nap()", usage], ["Finish(done)", usage])
    result = await host.kernel(Compiler(), model, nap).run("?")
    (run,), (plan, _), (task,) = map(host.spans, ("invoke_agent", "chat", "execute_tool"))
    assert [span.kind for span in (run, plan, task)] == [
        SpanKind.INTERNAL,
        SpanKind.CLIENT,
        SpanKind.INTERNAL,
    ]
    assert run.attributes.items() >= {
        ("gen_ai.operation.name", "invoke_agent"),
        ("gen_ai.agent.name", "Compiler"),
        ("gen_ai.usage.input_tokens", 200),
        ("fanjoin.usage.cost", 1),
        ("fanjoin.run_id", result.run_id),
        ("fanjoin.status", "finished"),
    }
    assert plan.attributes.items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", model.provider),
        ("gen_ai.request.model", model.name),
        ("gen_ai.response.time_to_first_chunk", 2),
        ("gen_ai.usage.output_tokens", 7),
        ("gen_ai.usage.cache_read.input_tokens", 60),
        ("fanjoin.purpose", "plan"),
    }
    assert task.attributes.items() >= {
        ("gen_ai.operation.name", "execute_tool"),
        ("gen_ai.tool.name", "nap"),
        ("gen_ai.tool.call.id", result.tasks[0].path),
    }
    assert {span.status.status_code for span in host.spans()} == {StatusCode.UNSET}
    assert host.total("gen_ai.client.token.usage", kind="input") == (2, 200)
    assert host.total("gen_ai.client.operation.duration") == (2, 2)
    assert host.total("gen_ai.invoke_agent.duration") == (1, 3)


async def test_queue_wait_and_what_is_in_flight(host):
    limited = tool(nap, limits=Limits(concurrency=2))
    running = asyncio.create_task(
        host.kernel(Compiler(), planning("\n".join(f"{n}. nap(10)" for n in range(1, 6))), limited).run("?")
    )
    await asyncio.sleep(5)
    assert host.gauges() == [1, 2, 3]
    await running
    assert (host.gauges(), host.total("fanjoin.calls.queue_wait", tool="nap")) == ([0, 0, 0], (5, 40))
    assert [span.attributes["fanjoin.queue_wait"] for span in host.spans("execute_tool")] == [
        0,
        0,
        10,
        10,
        20,
    ]


async def test_a_throttled_call_waits_and_is_not_in_flight(host):
    running = asyncio.create_task(host.kernel(ask, Scripted([Throttled(retry_after=10)], "a")).run("?"))
    await asyncio.sleep(5)
    assert host.gauges() == [1, 0, 1]
    await running
    assert host.spans("chat")[0].attributes["fanjoin.queue_wait"] >= 10


@pytest.mark.parametrize("before_the_fault", [[], ["a"]])
async def test_one_span_covers_all_the_tries_of_a_call(host, before_the_fault):
    spare = Scripted(["b", Usage(output_tokens=5)])
    spare.name = "spare"
    result = await host.kernel(ask, Scripted([*before_the_fault, OSError()], fallbacks=[spare])).run("?")
    (span,) = host.spans("chat")
    assert (span.name, span.attributes["fanjoin.attempts"], span.status.is_ok) == ("chat spare", 2, True)
    assert host.total("gen_ai.client.token.usage", kind="output") == (1, result.usage.output_tokens)
    assert host.gauges() == [0, 0, 0]


async def leaky(word: str):
    raise KeyError("SECRET error")


async def echo(word: str):
    return "SECRET result \ud800"


@pytest.mark.parametrize("content", [False, True])
async def test_content_is_recorded_only_on_request(host, content):
    model = Scripted('1. echo("SECRET argument")\n2. leaky("")\n3. SECRET_name()', [OSError("SECRET outage")])
    await host.kernel(Compiler(), model, echo, leaky, content=content, instructions="SECRET rule").run(
        "SECRET ask"
    )
    secrets = [f"SECRET {each}" for each in ("argument", "result", "error", "outage", "rule", "ask")]
    assert [each in host.everything() for each in ("SECRET", *secrets)] == [content] * 7
    assert "\\ud800" not in host.everything()
    failed = {span.name: span.attributes["error.type"] for span in host.spans() if not span.status.is_ok}
    assert failed == dict.fromkeys(
        ("execute_tool leaky", f"chat {model.name}", "invoke_agent Compiler"), "failed"
    )
    (event,) = host.spans("invoke_agent")[0].events
    assert (event.name, event.attributes["fanjoin.state"]) == ("fanjoin.not_started", "rejected")


async def test_messages_have_the_conventions_shape(host):
    model = Scripted([ToolCall("nap", '{"seconds": 2}', id="c1")], "x" * 100_000)
    await host.kernel(ReAct(), model, nap, content=True).run("How long?")
    last = host.spans("chat")[-1].attributes
    assert json.loads(last["gen_ai.input.messages"])[-3:] == [
        {"role": "user", "parts": [{"type": "text", "content": "How long?"}]},
        {
            "role": "assistant",
            "parts": [{"type": "tool_call", "id": "c1", "name": "nap", "arguments": {"seconds": 2}}],
        },
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "2.0"}]},
    ]
    (answer,) = json.loads(last["gen_ai.output.messages"])
    assert (answer["finish_reason"], len(answer["parts"][0]["content"])) == ("stop", 32_000)


async def test_a_cancelled_run_ends_its_spans_and_is_no_error(host):
    limited = tool(nap, limits=Limits(concurrency=1))
    async with host.kernel(Compiler(), Scripted(["1. nap(9)\n2. nap(9)\n", 9]), limited).stream("?"):
        await asyncio.sleep(1)
        assert host.gauges() == [1, 2, 1]
    states = [
        span.attributes.get("fanjoin.state") or span.attributes["fanjoin.status"] for span in host.spans()
    ]
    assert (states, host.gauges()) == (["cancelled"] * 3, [0, 0, 0])
    assert all(span.status.is_ok for span in host.spans())


async def test_a_spent_budget_and_a_planner_s_bug_are_errors(host):
    async def buggy(run, question):
        raise KeyError("SECRET")

    await host.kernel(ask, Scripted([9, "a"]), budget=Budget(seconds=1)).run("?")
    with pytest.raises(KeyError):
        await host.kernel(buggy, Scripted()).run("?")
    assert [span.attributes["error.type"] for span in host.spans("invoke_agent")] == ["exhausted", "KeyError"]
    assert ("SECRET" in host.everything(), host.gauges()) == (False, [0, 0, 0])


async def test_a_shared_read_has_a_span_and_is_measured_once(host):
    await host.kernel(Compiler(), planning("1. nap(3)\n2. nap(3)"), tool(nap, effect="read")).run("?")
    assert [span.attributes["fanjoin.attempts"] for span in host.spans("execute_tool")] == [1, 0]
    assert host.total("gen_ai.execute_tool.duration") == (1, 3)


async def test_metrics_do_not_depend_on_sampling():
    host = Host(sampler=ALWAYS_OFF)
    await host.kernel(Compiler(), planning("1. nap(3)"), nap, content=True).run("?")
    assert (host.spans(), host.total("gen_ai.execute_tool.duration"), host.gauges()) == (
        [],
        (1, 3),
        [0, 0, 0],
    )


async def test_without_an_sdk_nothing_happens():
    result = await Kernel(Compiler(), model=planning("1. nap()"), tools=[nap], telemetry=OpenTelemetry()).run(
        "?"
    )
    assert result.answer == "done"


def test_a_missing_api_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(ImportError, match=r'the "otel" extra, fanjoin\[otel\]'):
        OpenTelemetry()


async def test_a_resumed_run_spans_and_counts_only_what_it_does_itself(host):
    gated = tool(nap, name="send", effect="write", approval=True)
    helper = as_tool(
        lambda run, _: run.call("send", {"seconds": 5}), name="helper", description="", tools=[gated]
    )
    usage = Usage(input_tokens=10)
    model = Scripted(['1. nap(each([2, 3]))\n2. helper("?")', usage], ["Finish(done)", usage])
    kernel = host.kernel(Compiler(), model, nap, helper)
    paused = await kernel.run("?")
    assert (paused.status, host.gauges()) == ("paused", [0, 0, 0])
    await asyncio.sleep(1000)
    await kernel.resume(paused.run_id, approve=[paused.pending[0].id])
    await kernel.resume(paused.run_id)
    runs = host.spans("invoke_agent")
    assert [span.attributes["fanjoin.status"] for span in runs[:2]] == ["paused", "finished"]
    assert {span.attributes["fanjoin.run_id"] for span in runs} == {paused.run_id}
    assert sum(span.attributes["gen_ai.usage.input_tokens"] for span in runs) == 20
    assert [len(host.spans(name)) for name in ("chat", "execute_tool nap", "execute_tool send")] == [2, 3, 1]
    assert host.total("gen_ai.client.token.usage", kind="input") == (2, 20)
    assert host.total("gen_ai.execute_tool.duration", tool="nap") == (2, 5)
    assert host.total("fanjoin.calls.queue_wait", tool="send") == (1, 0)
    assert [event.attributes["fanjoin.state"] for event in runs[0].events] == ["pending"]
    assert (host.gauges(), all(span.status.is_ok for span in host.spans())) == ([0, 0, 0], True)


@real_time
async def test_a_call_that_is_asked_again_after_a_resume_counts_its_tokens_once(host, tmp_path):
    model = Scripted([Usage(input_tokens=10), OSError()], ["a", Usage(input_tokens=30)], retries=0)
    async with host.kernel(ask, model, journal=SQLiteJournal(tmp_path / "runs.db")) as kernel:
        result = await kernel.resume((await kernel.run("?")).run_id)
    assert (result.answer, result.usage.input_tokens) == ("a", 40)
    assert [span.attributes["gen_ai.usage.input_tokens"] for span in host.spans("chat")] == [10, 30]
    assert (host.total("gen_ai.client.token.usage", kind="input"), host.gauges()) == ((2, 40), [0, 0, 0])


async def guessing(host, planner, *tools, show=False, **options):
    kernel = host.kernel(planner, Clerk(), *(tools or Orders().tools()), **options)
    return await kernel.run(QUESTION, prefetcher=await taught(show=show))


def guess_outcomes(host):
    """As the counter has them, which the run's span must agree with. Nothing may be left under way."""
    counted = Counter()
    for point in host.points("fanjoin.guesses"):
        counted[point.attributes["fanjoin.outcome"]] += point.value
    (run,) = host.spans("invoke_agent")
    on_span = {name: count for name, count in run.attributes.items() if name.startswith("fanjoin.guesses.")}
    assert on_span == {f"fanjoin.guesses.{outcome}": count for outcome, count in counted.items()}
    assert (len(host.spans("guess ")), host.gauges()) == (counted.total(), [0, 0, 0])
    return counted


@pytest.mark.parametrize(("show", "outcome"), [(False, "used"), (True, "shown")])
async def test_a_guess_has_a_span_that_its_task_names_and_the_tool_is_measured_once(host, show, outcome):
    async def parcel(code: str):
        with host.span("query"):
            return await Orders().parcel(code)

    await guessing(host, ReAct(), Orders().tools()[0], tool(parcel, effect="read", prefetch=True), show=show)
    assert guess_outcomes(host) == {outcome: 2}
    assert host.lineages()["invoke_agent ReAct > guess parcel > query"] == 1
    assert [each.attributes["fanjoin.served_by"] for each in host.spans("execute_tool")] == [
        each.attributes["fanjoin.path"] for each in host.spans("guess ")
    ]
    assert host.total("gen_ai.execute_tool.duration") == (2, 2)
    assert all(point.attributes["fanjoin.guess"] for point in host.points("gen_ai.execute_tool.duration"))
    assert "-500" not in host.everything()


async def test_a_guess_that_the_run_s_end_cuts_short_is_unused(host):
    await guessing(host, calling(("order", {"id": "A-500"}), after=1.5))
    assert guess_outcomes(host) == {"used": 1, "unused": 1}
    assert [each.attributes["fanjoin.state"] for each in host.spans("guess ")] == ["done", "cancelled"]


async def test_the_guesses_of_a_cancelled_run_are_counted(host):
    await taught()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(guessing(host, ReAct()), 1.5)
    assert guess_outcomes(host) == {"unused": 2}


async def test_the_guesses_of_a_run_that_pauses_are_counted(host):
    order, parcel, cancel = Orders().tools()
    planner = calling(("cancel", {"id": "A-500"}), after=1.5)
    result = await guessing(host, planner, order, parcel, tool(cancel, approval=True))
    assert (result.status, guess_outcomes(host)) == ("paused", {"unused": 2})


async def test_a_guess_that_fails_is_no_error_and_one_that_is_refused_is_not_counted(host):
    async def parcel(code: str):
        raise LookupError(code)

    order = Orders().tools()[0]
    await guessing(host, calling(), order, tool(parcel, effect="read", prefetch=True))
    await guessing(refusing := Host(), calling(), tool(order, guard=lambda args, _: False))
    assert (guess_outcomes(host), guess_outcomes(refusing)) == ({"unused": 2}, {})
    assert host.spans("guess parcel")[0].attributes["error.type"] == "failed"
    assert {span.status.status_code for span in host.spans()} == {StatusCode.UNSET}


async def test_guesses_are_counted_when_no_span_is_sampled():
    await guessing(host := Host(sampler=ALWAYS_OFF), ReAct())
    assert [point.value for point in host.points("fanjoin.guesses", outcome="used")] == [1, 1]


async def test_an_opening_s_tasks_are_spans_before_the_first_model_call(host):
    await host.kernel(Compiler(opening=OPENING), model := Clerk(), *Orders().tools()).run(QUESTION)
    names = ["execute_tool order", "execute_tool parcel", f"chat {model.name}"]
    assert list(host.lineages())[:-1] == [f"invoke_agent Compiler > {name}" for name in names]
    assert guess_outcomes(host) == {}


async def test_priority_and_tenant_label_a_run_and_its_metrics_keep_only_so_many_tenants(host):
    kernel = host.kernel(ReAct(), Scripted(*["Hello."] * 103))
    for number in range(103):
        await kernel.run("?", priority=2, tenant=f"t{number}")
    last = host.spans("invoke_agent")[-1].attributes
    assert (last["fanjoin.priority"], last["fanjoin.tenant"]) == (2, "t102")
    for name in (
        "gen_ai.invoke_agent.duration",
        "fanjoin.calls.queue_wait",
        "gen_ai.client.operation.duration",
    ):
        counts = {point.attributes["fanjoin.tenant"]: point.count for point in host.points(name, priority=2)}
        assert counts == {f"t{number}": 1 for number in range(100)} | {"other": 3}
    assert host.gauges() == [0, 0, 0]


@pytest.mark.parametrize(
    ("adapter", "reason"), [(OpenAIChat, "stop"), (OpenAIResponses, "completed"), (Anthropic, "end_turn")]
)
async def test_a_model_s_span_names_the_response_and_the_server(adapter, reason, host):
    wire = Wire(error(503, "busy"), written(adapter, "ok"))
    async with host.kernel(ask, wire.model(adapter, base_url="https://llm.invalid/v1", retries=1)) as kernel:
        await kernel.run("?")
    (span,) = host.spans("chat")
    said = [span.attributes[f"gen_ai.response.{name}"] for name in ("id", "model", "finish_reasons")]
    assert said == ["r", "m-2026", (reason,)]
    assert (span.attributes["server.address"], span.attributes["server.port"]) == ("llm.invalid", 443)
