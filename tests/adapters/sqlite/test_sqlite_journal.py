"""What is the file's own: bad files, damage, privacy and commits."""

import asyncio
import os
import shutil
import sqlite3
import sys
import threading
from contextlib import closing
from datetime import timedelta

import pytest

from fanjoin import JournalError, RunBusy, UnknownRun
from fanjoin.adapters import SQLiteJournal
from fanjoin.adapters.sqlite import file
from support import real_time
from support.command import execute

NEW = ("Why?", "first")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(file, "LOCK_SECONDS", 0.1)


async def fill(path, *entries):
    journal = SQLiteJournal(path)
    lease = await journal.claim("a", create=NEW)
    await lease.append(entries or ["second", "third"], "paused")
    await lease.release()
    await journal.aclose()


def connect(path):
    return closing(sqlite3.connect(path, isolation_level=None))


def sql(path, script):
    with connect(path) as db:
        db.executescript(script)


def folder(path):
    return {each.name: each.read_bytes() for each in path.parent.iterdir()}


def overwrite(path, offset, data):
    whole = path.read_bytes()
    path.write_bytes(whole[:offset] + data + whole[offset + len(data) :])


def foreign(path):
    path.unlink()
    sql(path, "CREATE TABLE runs (distance); PRAGMA user_version = 1")


SPOILED = {
    "text": (lambda path: path.write_text("notes\n" * 500), "not a fanjoin journal"),
    "one byte": (lambda path: path.write_text("\n"), "not a fanjoin journal"),
    "foreign": (foreign, "another program's database"),
    "newer": (lambda path: sql(path, "PRAGMA user_version = 2"), "format 2, newer"),
    "cut short": (lambda path: os.truncate(path, 9000), "corrupt"),
    "overwritten": (lambda path: overwrite(path, 3 * 4096, b"\xff" * 4096), "corrupt"),
}


@pytest.mark.parametrize("case", SPOILED)
async def test_a_bad_file_is_named_and_left_as_it_was(path, case):
    spoil, message = SPOILED[case]
    await fill(path)
    spoil(path)
    before, journal = folder(path), SQLiteJournal(path)
    for attempt in (
        journal.read("a"),
        journal.claim("a"),
        journal.claim("b", create=NEW),
        journal.runs(),
        journal.prune(older_than=timedelta(0), unfinished=True),
    ):
        with pytest.raises(JournalError, match=f"runs.db.*{message}"):
            await attempt
    await journal.aclose()
    assert folder(path) == before


async def test_a_foreign_database_s_log_is_not_folded_into_it(path, tmp_path_factory):
    with connect(source := tmp_path_factory.mktemp("live") / path.name) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE theirs (x)")
        shutil.copytree(source.parent, path.parent, dirs_exist_ok=True)
    before = folder(path)
    with pytest.raises(JournalError, match="another program's"):
        await SQLiteJournal(path).claim("a", create=NEW)
    assert [folder(path)[name] == before[name] for name in ("runs.db", "runs.db-wal")] == [True, True]


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM entries WHERE number = 1",
        "DELETE FROM entries WHERE number = 2",
        "DELETE FROM entries",
        "DELETE FROM runs",
        "UPDATE entries SET entry = 'secund' WHERE number = 1",
        "UPDATE entries SET entry = CAST(x'ff' AS TEXT) WHERE number = 1",
        "UPDATE entries SET number = 9 WHERE number = 1",
        "UPDATE runs SET length = 2",
    ],
)
async def test_damage_to_a_run_is_noticed_and_spares_the_others(path, damage):
    await fill(path)
    sql(path, damage)
    journal = SQLiteJournal(path)
    *errors, lease = await asyncio.gather(
        journal.read("a"),
        journal.claim("a", create=NEW),
        journal.claim("b", create=NEW),
        return_exceptions=True,
    )
    await lease.release()
    assert [(type(error), "is damaged" in str(error)) for error in errors] == [(JournalError, True)] * 2


async def test_only_a_new_run_creates_the_file(path):
    journal = SQLiteJournal(path)
    assert (await journal.runs(), await journal.prune(older_than=timedelta(0))) == ([], 0)
    for attempt in (journal.read, journal.claim):
        with pytest.raises(UnknownRun):
            await attempt("a")
    assert folder(path) == {}


async def test_a_missing_folder_and_a_folder_in_the_file_s_place(tmp_path):
    for path, message in ((tmp_path / "absent/runs.db", "folder does not exist"), (tmp_path, "no SQLite")):
        for attempt in (SQLiteJournal(path).runs(), SQLiteJournal(path).claim("a", create=NEW)):
            with pytest.raises(JournalError, match=message):
                await attempt
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("path", ["", ":memory:", "redis://:secret@127.0.0.1"])
def test_what_is_no_path(path):
    with pytest.raises(ValueError, match=r"^a SQLiteJournal needs the path of a file[a-zA-Z, ]+$"):
        SQLiteJournal(path)


async def test_the_files_are_private_and_closing_leaves_one(path):
    journal, threads = SQLiteJournal(path), set(threading.enumerate())
    lease = await journal.claim("a", create=NEW)
    assert [each.stat().st_mode & 0o777 for each in path.parent.iterdir()] == [0o600] * 4
    await lease.release()
    await journal.aclose()
    assert (list(folder(path)), set(threading.enumerate()) - threads) == (["runs.db"], set())


async def test_pruned_text_is_gone_from_the_file(path):
    await fill(path, "confidential" * 1000)
    journal = SQLiteJournal(path)
    await journal.prune(older_than=timedelta(0), unfinished=True)
    await journal.aclose()
    assert b"confidential" not in b"".join(folder(path).values())


async def test_a_read_only_journal_can_be_read_but_not_written(path, monkeypatch):
    await fill(path)
    path.chmod(0o400)
    if os.access(path, os.W_OK):  # root may write anyway
        monkeypatch.setattr(os, "access", lambda asked, _: asked != path)
    before, journal = folder(path), SQLiteJournal(path)
    with pytest.raises(JournalError, match="read-only"):
        await journal.claim("a")
    assert (await journal.read("a"), folder(path)) == (["first", "second", "third"], before)


@pytest.mark.usefixtures("impatient")
async def test_a_locked_journal_fails_and_then_works_again(path):
    journal = SQLiteJournal(path)
    kept, given_back = [await journal.claim(name, create=NEW) for name in "ab"]
    with connect(path) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(JournalError, match="is locked"):
            await kept.append(["lost"], "running")
        await given_back.release()
    await kept.append(["second"], "running")
    await (await SQLiteJournal(path).claim("b")).release()
    await kept.release()
    assert await journal.read("a") == ["first", "second"]


@real_time
async def test_the_loop_goes_on_while_writes_wait_and_they_share_a_commit(path):
    journal = SQLiteJournal(path)
    leases = await asyncio.gather(*(journal.claim(str(number), create=NEW) for number in range(50)))
    statements = []
    await journal._worker.read(lambda db: db.set_trace_callback(statements.append))
    with connect(path) as other:
        other.execute("BEGIN EXCLUSIVE")
        writing = asyncio.gather(*(lease.append(["second"], "finished") for lease in leases))
        await asyncio.sleep(0.05)
        assert not writing.done()
    await writing
    assert 1 <= statements.count("COMMIT") <= 2
    assert await journal._worker.read(lambda db: db.execute("PRAGMA synchronous").fetchone()) == (2,)
    await asyncio.gather(*(lease.release() for lease in leases))


@pytest.mark.slow
@real_time
async def test_a_write_that_the_disk_has_no_room_for_stores_nothing(path):
    await fill(path)
    before = folder(path)
    script = f"""
import asyncio, resource
from {SQLiteJournal.__module__} import SQLiteJournal
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
asyncio.run(SQLiteJournal({str(path)!r}).claim("b", create=("?", "x" * 200_000)))"""
    error = (await execute(sys.executable, "-B", "-c", script)).err.splitlines()[-1]
    assert ("JournalError" in error, "disk may be full" in error) == (True, True)
    assert (folder(path)["runs.db"], len(await SQLiteJournal(path).runs())) == (before["runs.db"], 1)


async def test_a_full_database_stores_none_of_an_append(path):
    journal = SQLiteJournal(path)
    lease = await journal.claim("a", create=NEW)
    await journal._worker.read(lambda db: db.execute("PRAGMA max_page_count = 8").fetchone())
    with pytest.raises(JournalError, match="disk is full"):
        await lease.append(["small", "x" * 100_000], "finished")
    await lease.append(["second"], "paused")
    await lease.release()
    assert await journal.read("a") == ["first", "second"]


async def test_writes_to_a_deleted_journal_fail(path):
    lease = await SQLiteJournal(path).claim("a", create=NEW)
    path.unlink()
    with pytest.raises(JournalError, match="is gone"):
        await lease.append(["second"], "running")
    await lease.release()
    assert not path.exists()


@real_time
async def test_copying_the_open_file_loses_no_later_write(path):
    lease = await SQLiteJournal(path).claim("a", create=NEW)
    path.read_bytes()  # that drops this process's lock on it, so the next program to leave deletes the log
    counting = f"""
import contextlib, sqlite3
with contextlib.closing(sqlite3.connect({str(path)!r})) as db:
    print(*db.execute("SELECT count(*) FROM entries").fetchone())"""
    assert (await execute(sys.executable, "-c", counting)).out == "1\n"
    await lease.append(["second"], "running")
    assert (await execute(sys.executable, "-c", counting)).out == "2\n"
    await lease.release()


async def test_an_owner_that_was_taken_for_dead_is_fenced_off(path):
    old = await SQLiteJournal(path).claim("a", create=NEW)
    next(path.parent.glob("*-owner-*")).unlink()
    new = await SQLiteJournal(path).claim("a")
    with pytest.raises(RunBusy):
        await old.append(["old"], "finished")
    await old.release()
    await new.append(["new"], "finished")
    await new.release()
    assert await SQLiteJournal(path).read("a") == ["first", "new"]


async def test_a_link_leads_to_the_same_leases_and_pruning_clears_dead_owners(path):
    lease = await SQLiteJournal(path).claim("a", create=NEW)
    (link := path.with_name("link.db")).symlink_to(path)
    (dead := path.with_name(f"runs.db-owner-{'0' * 16}")).touch()
    await SQLiteJournal(link).prune(older_than=timedelta(0))
    with pytest.raises(RunBusy):
        await SQLiteJournal(link).claim("a")
    await lease.release()
    assert not dead.exists()
