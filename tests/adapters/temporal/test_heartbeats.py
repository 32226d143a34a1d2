import asyncio

import pytest

from fanjoin import Kernel
from fanjoin.adapters import TemporalRuns
from fanjoin.kernel.journal.memory import MemoryJournal
from support.models import Scripted


@pytest.mark.parametrize(("seconds", "beats"), [(9, []), (35, [10, 20, 30]), (45, [10, 20, 30, 37, 40])])
async def test_a_run_sends_a_heartbeat_every_ten_seconds_and_when_it_is_cancelled(seconds, beats):
    from temporalio.api.history.v1 import HistoryEvent
    from temporalio.service import RPCError, RPCStatusCode
    from temporalio.testing import ActivityEnvironment

    from fanjoin.adapters.temporal.activity import RunActivity

    class Client:
        async def start_workflow(self, _name, job, **_):
            self.job = job

        def get_workflow_handle(self, *_, **__):
            return self

        async def fetch_history_events(self, **_):
            if loop.time() == start:
                raise RPCError("busy", RPCStatusCode.RESOURCE_EXHAUSTED, b"")
            yield HistoryEvent(workflow_execution_signaled_event_attributes={})
            await asyncio.sleep(start + 37 - loop.time())
            yield HistoryEvent(activity_task_cancel_requested_event_attributes={})
            await asyncio.Event().wait()

    async def planner(run, question):
        return await asyncio.sleep(seconds, "done")

    client, journal, environment, sent = Client(), MemoryJournal(1), ActivityEnvironment(), []
    loop = asyncio.get_running_loop()
    start = loop.time()
    environment.on_heartbeat = lambda: sent.append(loop.time() - start)
    await TemporalRuns(client, journal).submit("?")
    async with Kernel(planner, model=Scripted(), journal=journal) as kernel:
        work = RunActivity(client, kernel, journal, None).work
        assert await environment.run(work, client.job) == "finished"
    assert sent == pytest.approx(beats)
