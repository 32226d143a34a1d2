from datetime import timedelta

import pytest

from fanjoin import UnknownRun
from fanjoin.kernel.journal.memory import MemoryJournal


async def test_it_keeps_the_contract_of_a_journal():
    journal = MemoryJournal(10)
    for status in ("paused", "finished", "running"):
        lease = await journal.claim(status, create=("?", "first"))
        await lease.append(["second"], status)
        if status != "running":
            await lease.release()
    assert await journal.read("paused") == ("first", "second")
    assert [run.run_id for run in await journal.runs(status="paused")] == ["paused"]
    everything = timedelta(seconds=-1)
    assert await journal.prune(older_than=timedelta(days=1), unfinished=True) == 0
    assert await journal.prune(older_than=everything) == 1
    assert await journal.prune(older_than=everything, unfinished=True) == 1
    assert [run.run_id for run in await journal.runs()] == ["running"]
    with pytest.raises(UnknownRun):
        await journal.claim("paused")
