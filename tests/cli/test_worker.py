"""Where `fanjoin worker` gets its journal."""

import asyncio
import os
from contextlib import aclosing

import pytest

from fanjoin.adapters import PostgresJournal, TemporalRuns
from support import real_time
from support.command import FANJOIN, execute, outcome_of, start
from support.temporal import temporal_server

pytestmark = [real_time, pytest.mark.slow]

AGENT = """
from fanjoin import Kernel
from fanjoin.adapters import FunctionModel, SQLiteJournal

async def shout(run, question):
    return question.upper()

kernel = Kernel(shout, model=FunctionModel(print), journal={})
"""


async def test_a_worker_takes_a_postgres_url(postgres, schema, tmp_path):
    from temporalio.client import Client

    (tmp_path / "agent.py").write_text(AGENT.format(None))
    url = f"{postgres.url}?schema={schema}"
    with temporal_server() as temporal:
        worker = await start(
            *FANJOIN, "worker", "agent.py", "--address", temporal.address, "--journal", url, cwd=tmp_path
        )
        try:
            async with asyncio.timeout(120), aclosing(PostgresJournal(url)) as journal:
                runs = TemporalRuns(await Client.connect(temporal.address), journal)
                state = await runs.wait(await runs.submit("hello"))
        finally:
            worker.kill()
            await outcome_of(worker)
    assert state.answer == "HELLO"


@pytest.mark.parametrize(
    ("own", "option", "variable", "code", "cause"),
    [
        (None, (), "", 2, "give --journal"),
        (None, (), "other.txt", 4, "other.txt"),
        (None, ("--journal", "agent.py"), "other.txt", 4, "agent.py"),
        ("SQLiteJournal('agent.py')", (), "other.txt", 4, "agent.py"),
        ("SQLiteJournal('agent.py')", ("--journal", "agent.py"), "", 4, "agent.py"),
        ("SQLiteJournal('agent.py')", ("--journal", "other.txt"), "", 2, "has already"),
    ],
)
async def test_which_journal_a_worker_uses(tmp_path, own, option, variable, code, cause):
    """Neither file is a journal, so the error tells which was opened."""
    for name in ("agent.py", "other.txt"):
        (tmp_path / name).write_text(AGENT.format(own))
    words = ("worker", "agent.py", "--address", "127.0.0.1:1", *option)
    ended, _, err = await execute(
        *FANJOIN, *words, cwd=tmp_path, env=os.environ | {"FANJOIN_JOURNAL": variable}
    )
    assert (ended, cause in err) == (code, True), err
