from datetime import timedelta

import pytest

from fanjoin import UnknownRun
from fanjoin.kernel.journal import memory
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


async def pause(journal, run_id, chars, status="paused"):
    lease = await journal.claim(run_id, create=("?", ""))
    await lease.append(["x" * chars], status)
    await lease.release()


async def held(journal):
    return sorted(run.run_id for run in await journal.runs())


async def test_one_large_run_evicts_nobody_and_stays(monkeypatch, caplog):
    monkeypatch.setattr(memory, "MAX_CHARS", 100)
    journal = MemoryJournal(10)
    for run_id, chars in (("a", 40), ("large", 500), ("b", 40)):
        await pause(journal, run_id, chars)
    assert (await held(journal), caplog.text) == (["a", "b", "large"], "")


async def test_of_two_large_runs_the_earlier_is_forgotten_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(memory, "MAX_CHARS", 100)
    journal = MemoryJournal(10)
    for run_id, chars in (("a", 40), ("large", 500), ("b", 40), ("larger", 600)):
        await pause(journal, run_id, chars)
    assert await held(journal) == ["a", "b", "larger"]
    assert "the run 'large' is forgotten" in caplog.text


async def test_finished_runs_are_forgotten_first_and_in_silence(monkeypatch, caplog):
    monkeypatch.setattr(memory, "MAX_CHARS", 100)
    journal = MemoryJournal(10)
    for run_id, status in (("a", "paused"), ("b", "finished"), ("c", "paused")):
        await pause(journal, run_id, 60, status)
    assert (await held(journal), caplog.text) == (["a", "c"], "")
