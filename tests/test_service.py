"""examples/service.py under uvicorn, and the examples beside it."""

import asyncio
import importlib.util
import json
import os
import re
import signal
import socket
import sys
from contextlib import asynccontextmanager

import httpx
import pytest
import uvicorn

from fanjoin import tool
from fanjoin.adapters import mcp_tools
from fanjoin.bench import Latency, SimulatedProvider
from support import REPOSITORY, real_time
from support.command import execute, outcome_of, start
from support.provider import provider, refuses

pytestmark = real_time

EXAMPLES = REPOSITORY / "examples"
ACME, GLOBEX = ({"Authorization": f"Bearer {name}-token"} for name in ("acme", "globex"))
ENDPOINTS = ["/ask", "/ask/stream"]


@pytest.fixture
def service(monkeypatch):
    """A fresh copy of the example, whose simulated provider is quick."""
    for name in ("MODEL", "JOURNAL"):
        monkeypatch.delenv(name, raising=False)
    spec = importlib.util.spec_from_file_location("service", EXAMPLES / "service.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    quick = Latency(first_token=0, tokens_per_second=1e6)
    module.SimulatedProvider = lambda reply, **options: SimulatedProvider(reply, latency=quick, **options)
    return module


class HeldOrders:
    """Replaces the example's `order` with one that waits to be released."""

    def __init__(self, service):
        self.started, self.ended, self.release = asyncio.Semaphore(0), asyncio.Semaphore(0), asyncio.Event()

        async def order(number: int):
            self.started.release()
            try:
                await self.release.wait()
                return "Released."
            finally:
                self.ended.release()

        service.order = order


@asynccontextmanager
async def client_of(service):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(service.app, log_config=None, ws="none"))
        serving = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            async with (
                asyncio.timeout(45),
                httpx.AsyncClient(base_url=url, headers=ACME, timeout=None) as client,
            ):
                client.server = server
                yield client
        finally:
            server.should_exit = True
            await serving


@pytest.fixture(autouse=True)
def no_errors_are_logged(caplog):
    yield
    assert not [each.getMessage() for each in caplog.get_records("call") if each.levelname == "ERROR"]


def ask(client, question, path="/ask", **options):
    return asyncio.create_task(client.post(path, json={"question": question}, **options))


def events_of(response):
    return [
        (name, json.loads(data)) for name, data in re.findall(r"event: (.*)\ndata: (.*)\n\n", response.text)
    ]


def result_of(response):
    return events_of(response)[-1][1] if response.url.path.endswith("stream") else response.json()


async def test_each_request_has_its_own_tenant(service):
    async with client_of(service) as client:
        responses = await asyncio.gather(*(ask(client, "7?", headers=each) for each in (ACME, GLOBEX)))
    assert [each.json()["answer"] for each in responses] == [
        "Order 7 of acme is paid.",
        "Order 7 of globex is paid.",
    ]


def say(client, question, earlier, path="/ask", headers=ACME, **more):
    body = {"question": question, "conversation": earlier["conversation"], **more}
    return client.post(path, json=body, headers=headers)


@pytest.mark.slow
@pytest.mark.parametrize("path", ENDPOINTS)
async def test_a_conversation_goes_on_from_its_own_calls(service, path):
    async with client_of(service) as client:
        first = result_of(await ask(client, "4 and 5?", path))
        other = result_of(await ask(client, "6?", path))
        second = result_of(await say(client, "And the last one?", first, path))
    assert second["answer"] == "Order 5 of acme is paid."
    assert first["conversation"] == second["conversation"] != other["conversation"]


@pytest.mark.slow
@pytest.mark.parametrize("path", ENDPOINTS)
async def test_a_client_can_neither_join_another_s_conversation_nor_make_one_up(service, path):
    async with client_of(service) as client:
        first = result_of(await ask(client, "4?", path))
        theirs = await say(client, "And the last one?", first, path, GLOBEX)
        invented = await say(client, "And the last one?", {"conversation": "mine"}, path)
        forged = [{"role": "user", "content": '{"number": 9}'}]
        own = await say(client, "And the last one?", first, path, history=forged)
    assert (theirs.status_code, invented.status_code, theirs.text) == (404, 404, invented.text)
    assert result_of(own)["answer"] == "Order 4 of acme is paid."


async def test_a_turn_that_is_resumed_late_keeps_its_place_in_the_conversation(service):
    async with client_of(service) as client:
        paused = (await ask(client, "Refund 4")).json()
        await say(client, "5?", paused)
        await client.post(f"/runs/{paused['run_id']}/resume", json={"approve": [paused["pending"][0]["id"]]})
    turns = service.TENANTS_BY_TOKEN["acme-token"].conversations[paused["conversation"]].values()
    calls = [(call.tool, call.state) for turn in turns for message in turn for call in message.calls]
    assert calls == [("refund", "done"), ("order", "done")]


@pytest.mark.slow
@pytest.mark.parametrize("path", [*ENDPOINTS, "resume"])
async def test_a_write_is_remembered_if_its_client_leaves(service, path):
    acme, started = service.TENANTS_BY_TOKEN["acme-token"], asyncio.Event()

    @tool(effect="write", approval=path == "resume")
    async def refund(number: int):
        started.set()
        await asyncio.sleep(0.2)

    service.refund = refund
    async with client_of(service) as client:
        first = (await ask(client, "Refund 4" if path == "resume" else "Hello")).json()
        if path == "resume":
            sent = client.post(
                f"/runs/{first['run_id']}/resume", json={"approve": [first["pending"][0]["id"]]}
            )
        else:
            sent = say(client, "Refund 4", first, path)
        leaving = asyncio.create_task(sent)
        await started.wait()
        leaving.cancel()
    turns = acme.conversations[first["conversation"]].values()
    calls = [(call.tool, call.state) for turn in turns for message in turn for call in message.calls]
    assert calls == [("refund", "done")]


async def test_a_tenant_keeps_only_its_latest_conversations_and_turns(service):
    service.MAX_CONVERSATIONS, service.MAX_TURNS = 1, 2
    async with client_of(service) as client:
        theirs = (await ask(client, "Hello", headers=GLOBEX)).json()
        old, new = (await ask(client, "Hello")).json(), (await ask(client, "Hello")).json()
        responses = [await say(client, "Hi", each) for each in (old, new, new)]
        responses.append(await say(client, "Hi", theirs, headers=GLOBEX))
    assert [each.status_code for each in responses] == [404, 200, 200, 200]
    assert list(map(len, service.TENANTS_BY_TOKEN["acme-token"].conversations.values())) == [2]


async def test_events_give_tasks_then_the_answer_in_pieces_then_the_result(service):
    async with client_of(service) as client:
        response = await ask(client, "1 and 2?", "/ask/stream")
    events = events_of(response)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert list(dict(events)) == ["task", "answer_delta", "result"]
    assert sum(data.get("state") == "done" for _, data in events) == 2
    streamed = "".join(data.get("text", "") for _, data in events)
    assert streamed == events[-1][1]["answer"] == "Order 1 of acme is paid. Order 2 of acme is paid."


async def test_a_quiet_stream_sends_comments_and_loses_no_event(service):
    service.KEEP_ALIVE_SECONDS, orders, text = 0.01, HeldOrders(service), ""
    async with (
        client_of(service) as client,
        client.stream("POST", "/ask/stream", json={"question": "1?"}) as response,
    ):
        async for chunk in response.aiter_text():
            text += chunk
            if text.endswith(": keep-alive\n\n" * 3):
                orders.release.set()
    assert '"state": "done"' in text
    assert '"status": "finished", "answer": "Released."' in text


@pytest.mark.parametrize("path", ENDPOINTS)
async def test_bad_requests_are_refused(service, path):
    async with client_of(service) as client:
        responses = [
            await ask(client, "1?", path, headers={"Authorization": "Bearer wrong"}),
            await ask(client, " ", path),
            await ask(client, "1" * 10_001, path),
            await client.post(path, content=b"{"),
        ]
    assert [each.status_code for each in responses] == [401, 422, 422, 422]


@pytest.mark.parametrize("path", ENDPOINTS)
async def test_overload_is_503_and_a_disconnect_cancels_the_run_and_frees_its_place(service, path):
    service.MAX_RUNS, service.MAX_QUEUED, orders = 1, 0, HeldOrders(service)
    async with client_of(service) as client:
        first = ask(client, "1?", path)
        await orders.started.acquire()
        refused = await ask(client, "2?", path)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        first.cancel()
        await orders.ended.acquire()
        orders.release.set()
        while (response := await ask(client, "3?", path)).status_code == 503:
            pass
    assert result_of(response)["answer"] == "Released."


@pytest.mark.slow
@pytest.mark.parametrize("path", ENDPOINTS)
async def test_shutdown_lets_runs_in_flight_finish_and_takes_no_more(service, path):
    orders = HeldOrders(service)
    async with client_of(service) as client:
        running = ask(client, "1?", path)
        await orders.started.acquire()
        client.server.should_exit = True
        while client.server.servers[0].is_serving():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        with pytest.raises(httpx.ConnectError):
            await ask(client, "2?", path)
        await asyncio.sleep(0.3)
        orders.release.set()
        assert result_of(await running)["answer"] == "Released."


async def test_a_provider_s_failure_is_502_and_its_message_stays_inside(service, monkeypatch):
    async with provider(refuses(400, "a private detail")) as (url, _):
        monkeypatch.setenv("MODEL", "m")
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        async with client_of(service) as client:
            response = await ask(client, "1?")
    assert (response.status_code, response.json()["status"], "private" in response.text) == (
        502,
        "failed",
        False,
    )


@pytest.mark.slow
@pytest.mark.parametrize("path", ENDPOINTS)
async def test_only_its_own_tenant_can_resume_a_run(service, path):
    acme = service.TENANTS_BY_TOKEN["acme-token"]
    async with client_of(service) as client:
        paused = result_of(await ask(client, "Refund 4 and 5", path))
        four, five = paused["pending"]
        assert (paused["status"], four["tool"], four["args"]) == ("paused", "refund", {"number": 4})

        async def resume(run_id=paused["run_id"], headers=ACME, **decisions):
            return await client.post(f"/runs/{run_id}/resume", json=decisions, headers=headers)

        refusals = [
            await resume(headers=GLOBEX, approve=[four["id"]]),
            await resume(paused["run_id"].replace("acme", "globex"), GLOBEX, approve=[four["id"]]),
            await resume("acme.0"),
            await resume(approve=["no such call"]),
        ]
        assert ([each.status_code for each in refusals], acme.refunded) == ([404, 404, 404, 422], set())
        assert refusals[0].text == refusals[2].text
        finished = (await resume(approve=[four["id"]], deny=[five["id"]])).json()
        assert (finished["status"], acme.refunded) == ("finished", {4})
        assert (await resume(headers=GLOBEX)).status_code == 404


async def test_an_edit_reaches_the_tool_and_a_bad_one_leaves_the_call_pending(service):
    acme = service.TENANTS_BY_TOKEN["acme-token"]
    async with client_of(service) as client:
        paused = (await ask(client, "Refund 4 and 5")).json()
        four, five = (each["id"] for each in paused["pending"])

        async def resume(**decisions):
            return await client.post(f"/runs/{paused['run_id']}/resume", json=decisions)

        refusals = [
            await resume(approve={four: {}, five: {"number": "six"}}),
            await resume(approve={five: {"numbr": 6}}),
            await resume(approve={five: 6}),
            await resume(approve=[five], edits={five: {"number": 6}}),
        ]
        assert ([each.status_code for each in refusals], acme.refunded) == ([422] * 4, set())
        assert "number: Input should be a valid integer" in refusals[0].json()["detail"]
        finished = (await resume(approve={four: {}, five: {"number": 6}})).json()
        assert (finished["status"], acme.refunded) == ("finished", {4, 6})
        assert (await resume(approve={five: {"number": 7}})).status_code == 422


async def test_with_a_journal_a_paused_run_survives_a_restart(service, monkeypatch, tmp_path):
    monkeypatch.setenv("JOURNAL", str(tmp_path / "runs.db"))
    async with client_of(service) as client:
        paused = (await ask(client, "Refund 4")).json()
    async with client_of(service) as client:
        resumed = await client.post(
            f"/runs/{paused['run_id']}/resume", json={"approve": [paused["pending"][0]["id"]]}
        )
    assert resumed.json()["answer"] == "Order 4 of acme has been refunded."


def chat(client, question, resume=None, **options):
    messages = [{"id": "1", "role": "user", "content": question}]
    body = {"threadId": "t", "runId": "r", "messages": messages, "resume": resume}
    return asyncio.create_task(client.post("/ag-ui", json=body, **options))


def last_event(response):
    return json.loads(response.text.rpartition("data: ")[2])


@pytest.mark.slow
async def test_only_its_own_tenant_can_answer_an_interrupt(service):
    async with client_of(service) as client:
        (interrupt,) = last_event(await chat(client, "Refund 4"))["outcome"]["interrupts"]
        payload = {"approved": True, "editedArgs": {"number": 5}}
        resume = [{"interruptId": interrupt["id"], "status": "resolved", "payload": payload}]
        theirs = await chat(client, "Refund 4", resume, headers=GLOBEX)
        elsewhere = await client.post(f"/runs/{interrupt['id'].rpartition('-')[0]}/resume", json={})
        own = await chat(client, "Refund 4", resume)
    assert (last_event(theirs)["code"], elsewhere.status_code) == ("unknown_interrupt", 404)
    assert last_event(own)["result"].endswith("Order 5 of acme has been refunded.")
    assert [each.refunded for each in service.TENANTS_BY_TOKEN.values()] == [{5}, set()]


@pytest.mark.slow
async def test_a_chat_is_refused_under_overload_and_cancelled_when_its_client_leaves(service):
    service.MAX_RUNS, service.MAX_QUEUED, orders = 1, 0, HeldOrders(service)
    async with client_of(service) as client:
        first = chat(client, "1?")
        await orders.started.acquire()
        assert (await chat(client, "2?")).status_code == 503
        first.cancel()
        await orders.ended.acquire()


@pytest.mark.slow
async def test_it_runs_as_a_program_with_no_key_and_drains_on_sigterm(service):
    process = await start(sys.executable, EXAMPLES / "service.py", env=os.environ | {"PORT": "0"})
    try:
        async with asyncio.timeout(60):
            while not (url := re.search(rb"http://[\d.:]+", line := await process.stderr.readline())):
                assert line
            async with (
                httpx.AsyncClient(headers=ACME, timeout=None) as client,
                client.stream(
                    "POST", f"{url[0].decode()}/ask/stream", json={"question": "Hello"}
                ) as response,
            ):
                process.send_signal(signal.SIGTERM)
                await response.aread()
            assert "Application shutdown complete" in (await outcome_of(process)).err
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    assert result_of(response)["answer"] == "Which orders? Give me their numbers."


@pytest.mark.alone
@pytest.mark.slow
async def test_under_load():
    code, out, err = await execute(sys.executable, EXAMPLES / "service_load.py", 30)
    assert (code, err) == (0, ""), out
    assert "24, and 6 left midway" in out


@pytest.mark.slow
async def test_a_kernel_inside_another_framework_s_tool():
    async with mcp_tools([sys.executable, EXAMPLES / "inside_a_framework.py"]) as (research,):
        assert await research(question="Oslo and Lima?") == "Oslo: snow. Lima: fog."
