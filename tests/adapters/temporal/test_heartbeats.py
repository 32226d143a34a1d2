import asyncio

import pytest

from fanjoin import Kernel
from fanjoin.adapters import TemporalRuns
from fanjoin.kernel.journal.memory import MemoryJournal
from support.models import Scripted


@pytest.mark.parametrize(("seconds", "beats"), [(9, []), (35, [10, 20, 30])])
async def test_by_default_a_run_sends_a_heartbeat_every_ten_seconds(seconds, beats):
    from temporalio.testing import ActivityEnvironment

    from fanjoin.adapters.temporal.activity import RunActivity

    class Client:
        async def start_workflow(self, _name, job, **_):
            self.job = job

    async def planner(run, question):
        return await asyncio.sleep(seconds, "done")

    client, journal, environment, sent = Client(), MemoryJournal(1), ActivityEnvironment(), []
    loop = asyncio.get_running_loop()
    start = loop.time()
    environment.on_heartbeat = lambda: sent.append(loop.time() - start)
    await TemporalRuns(client, journal).submit("?")
    async with Kernel(planner, model=Scripted(), journal=journal) as kernel:
        assert await environment.run(RunActivity(kernel, journal, None).work, client.job) == "finished"
    assert sent == pytest.approx(beats)
