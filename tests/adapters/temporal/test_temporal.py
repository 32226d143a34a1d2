"""Against a real Temporal server, judged by what the tools saw."""

import asyncio
import os
import re
import signal
import socket
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from temporalio.client import Client, WorkflowHistory, WorkflowUpdateFailedError
from temporalio.worker import Replayer

from fanjoin import Attachment, Budget, Compiler, Kernel, Message, ToolContext, UnknownRun, tool
from fanjoin.adapters import FunctionModel, OpenTelemetry, SQLiteJournal, TemporalRuns, temporal_worker
from fanjoin.adapters.redis.losses import RunLost
from fanjoin.adapters.temporal.workflow import RunWorkflow
from support import REPOSITORY, real_time
from support.command import FANJOIN, execute, outcome_of, start
from support.provider import provider
from support.temporal import temporal_server

pytestmark = real_time


@dataclass
class Receipt:
    to: str


@pytest.fixture(scope="module")
def address():
    with temporal_server() as server:
        yield server.address


class Office:
    """The question lists its calls: "hold" waits until it is released, and any other word is sent to."""

    def __init__(self, client, journal, queue):
        self.client, self.journal, self.queue = client, journal, queue
        self.runs = TemporalRuns(client, journal, task_queue=queue, failover_seconds=30)
        self.seen, self.holding, self.release = [], asyncio.Event(), asyncio.Event()

    async def send(self, to: str, ctx: ToolContext) -> Receipt:
        self.seen.append((to, ctx.context) if ctx.context else to)
        return Receipt(to)

    async def hold(self):
        self.holding.set()
        try:
            await self.release.wait()
        except asyncio.CancelledError:
            self.seen.append("cancelled")
            raise

    async def solve(self, run, question):
        async with run.plan() as plan:
            for word in question.split():
                plan.add(*(("hold", {}) if word == "hold" else ("send", {"to": word})))
        return [task.error or task.value for task in plan.tasks]

    @asynccontextmanager
    async def worker(self, planner=None, options=None, **settings):
        async def echo(request):
            yield "ok"

        tools = [tool(self.send, approval=True), self.hold]
        kernel = Kernel(
            planner or self, model=FunctionModel(echo), tools=tools, journal=self.journal, **settings
        )
        serving = temporal_worker(
            self.client, kernel, task_queue=self.queue, options=options, grace_seconds=0
        )
        async with asyncio.timeout(120), kernel, serving:
            yield

    def handle(self, run_id):
        return self.client.get_workflow_handle(f"fanjoin:{run_id}")

    async def history(self, run_id):
        return b"".join(
            each.SerializeToString() for each in (await self.handle(run_id).fetch_history()).events
        )


@pytest.fixture
async def office(address, tmp_path):
    journal = SQLiteJournal(tmp_path / "runs.db")
    yield Office(await Client.connect(address), journal, tmp_path.name)
    await journal.aclose()


def ids(state):
    return [each.id for each in state.pending]


async def test_decisions_come_in_any_order_and_only_ids_travel(office):
    runs = office.runs
    run_id = await runs.submit("secret-ann secret-bob secret-cy", history=[Message("user", "secret")])
    assert (await runs.state(run_id)).status == "queued"
    async with office.worker(options=lambda id: {"context": id}):
        ann, bob, cy = ids(state := await runs.wait(run_id))
        assert (state.status, state.pending[0].args) == ("paused", {"to": "secret-ann"})
        await runs.decide(run_id, approve=[cy])
        assert ids(await runs.wait(run_id)) == [ann, bob]
    await asyncio.gather(runs.decide(run_id, deny={bob: "away"}), runs.decide(run_id, approve=[ann, cy]))
    async with office.worker(options=lambda id: {"context": id}):
        state = await runs.wait(run_id)
    assert state.answer == [Receipt("secret-ann"), "approval was denied: away", Receipt("secret-cy")]
    assert office.seen == [("secret-cy", run_id), ("secret-ann", run_id)]
    history = await office.history(run_id)
    assert (cy.encode() in history, b"secret" in history) == (True, False)
    await runs.decide(run_id, approve=[ann])
    await runs.cancel(run_id)
    assert await runs.state(run_id) == state
    with pytest.raises(ValueError, match="the other way"):
        await runs.decide(run_id, deny=[ann])


async def test_attachments_reach_the_worker_through_the_journal(office):
    class Look:
        async def around_model(self, request, context, call):
            office.seen.extend(each.data for message in request.messages for each in message.attachments)
            async for part in call(request):
                yield part

    run_id = await office.runs.submit("?", attachments=[Attachment(b"secret", media_type="image/png")])
    async with office.worker(Compiler(), hooks=[Look()]):
        assert ((await office.runs.wait(run_id)).status, set(office.seen)) == ("finished", {b"secret"})
    assert b"image/png" not in await office.history(run_id)


async def test_a_decision_that_comes_while_the_run_works_is_kept(office):
    async with office.worker():
        run_id = await office.runs.submit("ann hold")
        await office.holding.wait()
        state = await office.runs.state(run_id)
        assert (state.status, [each.tool for each in state.pending]) == ("running", ["send"])
        await office.runs.decide(run_id, approve=ids(state))
        office.release.set()
        assert ((await office.runs.wait(run_id)).status, office.seen) == ("finished", ["ann"])


async def test_wrong_ids_and_malformed_signals_change_nothing(office):
    runs = office.runs
    async with office.worker():
        mine, other = [await runs.submit("ann") for _ in range(2)]
        (own,), (foreign,) = [ids(await runs.wait(each)) for each in (mine, other)]
        with pytest.raises(ValueError, match="has no pending call"):
            await runs.decide(mine, approve=[foreign])
        flood = dict.fromkeys(map(str, range(300)), True)
        for args in ([{foreign: True}], [], [own, 1], [{own: 1}], [None]):
            await office.handle(mine).signal("decide", args=args)
        assert (ids(await runs.wait(mine)), ids(await runs.wait(other)), office.seen) == (
            [own],
            [foreign],
            [],
        )
        await office.handle(mine).signal("decide", args=[flood | {own: True}, {own: False}])
        assert ((await runs.wait(mine)).status, office.seen) == ("finished", ["ann"])


async def test_an_edit_reaches_the_tool_and_a_bad_one_leaves_the_call_pending(office):
    runs = office.runs
    async with office.worker():
        run_id = await runs.submit("ann bob")
        ann, bob = ids(await runs.wait(run_id))
        for edit, why in [
            ({"to": [1]}, "to: Input should be a valid string"),
            ({"too": "cy"}, "cannot be approved with those changes"),
            ({"to": b"cy"}, "JSON's types"),
            ({"to": "c" * 250_000}, "at most 250,000"),
            ("cy", "arguments by name"),
        ]:
            with pytest.raises(ValueError, match=why):
                await runs.decide(run_id, approve={ann: edit}, deny=[bob])
        assert (ids(await runs.wait(run_id)), office.seen) == ([ann, bob], [])
        for _ in range(2):
            await runs.decide(run_id, approve={ann: {"to": "cy"}})
        for contradiction in ({"approve": [ann]}, {"approve": {ann: {"to": "di"}}}, {"deny": [ann]}):
            with pytest.raises(ValueError, match="already"):
                await runs.decide(run_id, **contradiction)
        await runs.decide(run_id, approve={bob: {"to": "di"}})
        state = await runs.wait(run_id)
    assert (state.answer, office.seen) == ([Receipt("cy"), Receipt("di")], ["cy", "di"])
    assert state.edits == {ann: {"to": "cy"}, bob: {"to": "di"}}
    await Replayer(workflows=[RunWorkflow]).replay_workflow(await office.handle(run_id).fetch_history())


async def edit_in_flight(office, run_id, edits):
    """Start deciding, and return once the workflow has the edits."""
    before = (await office.history(run_id)).count(b"edited")
    deciding = asyncio.create_task(office.runs.decide(run_id, approve=edits))
    while (await office.history(run_id)).count(b"edited") == before:  # noqa: ASYNC110 - the server has it
        await asyncio.sleep(0.02)
    return deciding


@pytest.mark.slow
async def test_the_first_decision_stands_and_an_edit_that_came_later_is_refused(office):
    runs = office.runs
    async with office.worker():
        run_id = await runs.submit("ann bob hold")
        await office.holding.wait()
        ann, bob = ids(await runs.state(run_id))
        await runs.decide(run_id, approve=[ann])
        late = await edit_in_flight(office, run_id, {ann: {"to": "edited-ann"}})
        first = await edit_in_flight(office, run_id, {bob: {"to": "edited-bob"}})
        second = await edit_in_flight(office, run_id, {bob: {"to": "edited-again"}})
        await runs.decide(run_id, approve=[bob])
        office.release.set()
        await first
        for refused in (late, second):
            with pytest.raises(ValueError, match="with other arguments"):
                await refused
        assert ((await runs.wait(run_id)).status, sorted(office.seen)) == ("finished", ["ann", "edited-bob"])


@pytest.mark.slow
async def test_an_edit_that_no_worker_takes_is_reported(office):
    runs = office.runs
    async with office.worker():
        run_id = await runs.submit("ann hold")
        await office.holding.wait()
        edits = {ids(await runs.state(run_id))[0]: {"to": "edited"}}
        for malformed in ([], [1, 2], [{}, {"a": 1}], [{}, {"a": {"to": "c" * 250_000}}]):
            with pytest.raises(WorkflowUpdateFailedError):
                await office.handle(run_id).execute_update("edit", args=malformed)
        deciding = await edit_in_flight(office, run_id, edits)
        await runs.cancel(run_id)
        for attempt in (deciding, runs.decide(run_id, approve=edits)):
            with pytest.raises(ValueError, match="submit it again"):
                await attempt
    assert office.seen == ["cancelled"]


async def test_a_workflow_of_the_first_release_replays():
    """It was sent an edit as a signal, which it ignored, and then an approval and a denial."""
    recorded = (Path(__file__).parent / "first_release_history.json").read_text(encoding="utf-8")
    await Replayer(workflows=[RunWorkflow]).replay_workflow(WorkflowHistory.from_json("fanjoin:r", recorded))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ContextMissing", "RunLost"])
async def test_what_no_retry_can_mend_fails_the_run_at_once(office, monkeypatch, kind):
    async def lost(*_, **__):
        raise RunLost("it is gone")

    async with office.worker(options=lambda id: {"context": id}):
        state = await office.runs.wait(run_id := await office.runs.submit("ann"))
    attempts, options = [], {"context": run_id} if kind == "RunLost" else {}
    monkeypatch.setattr(office.journal, "claim", lost)
    async with office.worker(options=lambda id: attempts.append(id) or options):
        await office.runs.decide(run_id, approve=ids(state))
        state = await office.runs.wait(run_id)
    assert (state.status, f"raised {kind}" in state.reason, attempts) == ("failed", True, [run_id])


@pytest.mark.slow
async def test_cancellation_reaches_the_tools(office):
    runs = office.runs
    async with office.worker():
        working, paused = await runs.submit("hold"), await runs.submit("ann")
        await office.holding.wait()
        waiting = ids(await runs.wait(paused))
        for run_id in (working, paused):
            await runs.cancel(run_id)
            assert (await runs.wait(run_id)).status == "cancelled"
        assert office.seen == ["cancelled"]
        with pytest.raises(ValueError, match="submit it again"):
            await runs.decide(paused, approve=waiting)
        await runs.decide(await runs.submit("ann", run_id=paused), approve=waiting)
        assert (await runs.wait(paused)).answer == [Receipt("ann")]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["cancel", "terminate"])
async def test_a_run_is_stopped_without_waiting_for_its_next_heartbeat(office, how):
    async def planner(run, question):
        try:
            await office.hold()
        finally:
            stopped.set()

    stopped = asyncio.Event()
    runs = TemporalRuns(office.client, office.journal, task_queue=office.queue, failover_seconds=3600)
    async with office.worker(planner):
        run_id = await runs.submit("?")
        await office.holding.wait()
        await (runs.cancel(run_id) if how == "cancel" else office.handle(run_id).terminate())
        await asyncio.wait_for(stopped.wait(), 20)
        assert (await runs.wait(run_id)).status == "cancelled"


@pytest.mark.slow
async def test_a_stopped_worker_hands_its_run_over(office):
    async with office.worker():
        run_id = await office.runs.submit("hold")
        await office.holding.wait()
    office.release.set()
    async with office.worker():
        state = await office.runs.wait(run_id)
        assert [(each.tool, each.reason) for each in state.pending] == [("hold", "unknown")]
        with pytest.raises(ValueError, match="only as it was"):
            await office.runs.decide(run_id, approve={ids(state)[0]: {"seconds": 1}})
        await office.runs.decide(run_id, approve=ids(state))
        assert (await office.runs.wait(run_id)).status == "finished"


@pytest.mark.slow
async def test_another_owner_is_waited_for_in_one_attempt(office):
    run_id = await office.runs.submit("ann")
    lease, taken = await office.journal.claim(run_id), asyncio.Event()
    async with office.worker(options=lambda _: taken.set() or {}):
        await taken.wait()
        await asyncio.sleep(1)
        await lease.release()
        assert (await office.runs.wait(run_id)).status == "paused"
    assert b"RunBusy" not in await office.history(run_id)


async def test_a_run_takes_the_settings_of_the_worker_s_kernel(office):
    async def twice(run, question):
        run.keep([run.instructions, run.history[0].text, await run.ask(question)])
        await run.ask(question)

    run_id = await office.runs.submit("?", history=[{"role": "user", "content": "Hello"}])
    async with office.worker(twice, instructions="Be brief.", budget=Budget(model_calls=1)):
        state = await office.runs.wait(run_id)
    assert (state.status, state.partial) == ("exhausted", ["Be brief.", "Hello", "ok"])


@pytest.mark.slow
async def test_a_planner_s_bug_fails_the_run_and_its_message_stays_on_the_worker(office, caplog):
    async def buggy(run, question):
        raise KeyError(question)

    async with office.worker(buggy):
        state = await office.runs.wait(await office.runs.submit("secret"))
    assert (state.status, "raised KeyError" in state.reason, "secret" in caplog.text) == (
        "failed",
        True,
        True,
    )
    assert b"secret" not in await office.history(state.run_id)


async def test_bad_input(office):
    runs = office.runs
    for call in (runs.state, runs.wait, runs.cancel, runs.decide):
        with pytest.raises(UnknownRun):
            await call("nothing")
    run_id = await runs.submit("ann")
    assert await runs.submit("ann", run_id=run_id) == run_id
    with pytest.raises(ValueError, match="another question"):
        await runs.submit("bob", run_id=run_id)
    with pytest.raises(ValueError, match="run_id must be"):
        await runs.submit("ann", run_id="")
    with pytest.raises(ValueError, match="needs a journal"):
        temporal_worker(office.client, Kernel(office, model=FunctionModel(lambda _: None)))


@pytest.mark.slow
async def test_the_manual_s_programs(address, tmp_path):
    page = (REPOSITORY / "docs" / "service.md").read_text(encoding="utf-8").partition("## Temporal")[2]
    agent, program = re.findall(r"```python\n(.*?)```", page.replace("127.0.0.1:7233", address), re.DOTALL)[
        :2
    ]
    (tmp_path / "agent.py").write_text(agent)
    async with provider("1. refund(17)\n2. join()", "Final Answer: Refunded.") as (url, _):
        options = {"cwd": tmp_path, "env": os.environ | {"OPENAI_BASE_URL": url}}
        worker = await start(*FANJOIN, "worker", "agent.py", "--address", address, **options)
        try:
            async with asyncio.timeout(120):
                outcome = await execute(sys.executable, "-c", program, **options)
                worker.send_signal(signal.SIGTERM)
                code, out, _ = await outcome_of(worker)
        finally:
            if worker.returncode is None:
                worker.kill()
                await worker.wait()
    assert (outcome[:2], code, out) == ((0, "Refunded.\n"), 0, "acme refunds 17\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("journal", "code", "cause"),
    [
        ("None", 2, "must define kernel = Kernel(..., journal=...)"),
        ("SQLiteJournal('agent.py')", 4, "not a fanjoin journal"),
        ("SQLiteJournal('runs.db')", 1, "cannot work with Temporal at 127.0.0.1"),
    ],
)
async def test_a_worker_that_cannot_start_says_why_in_one_line(tmp_path, journal, code, cause):
    (tmp_path / "agent.py").write_text(
        "from fanjoin import *\nfrom fanjoin.adapters import *\n"
        f"kernel = Kernel(Compiler(), model=FunctionModel(print), journal={journal})"
    )
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{deaf.getsockname()[1]}"
        ended, _, err = await execute(*FANJOIN, "worker", "agent.py", "--address", nobody, cwd=tmp_path)
    assert (ended, err.count("\n"), cause in err) == (code, 1, True), err


async def test_priority_and_tenant_reach_the_kernel_and_temporal_sees_no_tenant_s_name(office):
    run_id = await office.runs.submit("", priority=7, tenant="acme")
    started = (
        (await office.handle(run_id).fetch_history()).events[0].workflow_execution_started_event_attributes
    )
    assert (started.priority.priority_key, bool(started.priority.fairness_key)) == (1, True)
    seen = []

    class Telemetry(OpenTelemetry):
        def labelled(self, priority, tenant):
            seen.append((priority, tenant))
            return self

    async with office.worker(telemetry=Telemetry()):
        assert (await office.runs.wait(run_id)).status == "finished"
    assert seen == [(7, "acme")]
    assert b"acme" not in await office.history(run_id)
