"""What is Postgres's own: its schema and roles, pools, outages and passwords."""

import asyncio
import itertools
import json
import logging
import os
import signal
import socket
import sys
import time
import traceback
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from datetime import timedelta

import psycopg
import pytest
from psycopg.rows import dict_row
from psycopg.types.json import JsonbDumper
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from fanjoin import JournalError, Kernel, RunBusy, TaskFailed, UnknownRun, tool
from fanjoin.adapters import PostgresJournal
from fanjoin.adapters.postgres.url import parse_url
from support import real_time
from support.command import FANJOIN, execute
from support.models import Scripted
from support.provider import provider
from support.relay import relay
from support.servers import PgBouncer, postgres_server

pytestmark = real_time
slow = pytest.mark.slow

NEW = ("Why?", "first")
FILLED = ["first", "second", "third"]


@pytest.fixture
def url(postgres, schema):
    return f"{postgres.url}?schema={schema}"


@pytest.fixture
def sql(postgres, schema):
    """Runs statements as the superuser, in the test's schema."""
    with psycopg.connect(postgres.url, autocommit=True, options=f"-c search_path={schema}") as connection:
        yield connection.execute


async def fill(journal, run_id="a"):
    lease = await journal.claim(run_id, create=NEW)
    await lease.append(FILLED[1:], "paused")
    await lease.release()


async def use_fully(journal):
    async with aclosing(journal):
        await fill(journal, text := "nul\0 日本 \ud83d \\ '")
        assert [(run.run_id, run.status) for run in await journal.runs()] == [(text, "paused")]
        assert await journal.read(text) == FILLED
        assert await journal.prune(older_than=timedelta(0), unfinished=True) == 1


def login(postgres, sql, name):
    sql(f"CREATE ROLE {name} LOGIN PASSWORD 'hunter/2'")
    return f"postgresql://{name}:hunter%2F2@{postgres.address}/postgres"


async def test_only_a_first_run_creates_the_tables(url, sql, schema):
    journal = PostgresJournal(url)
    assert (await journal.runs(), await journal.prune(older_than=timedelta(0))) == ([], 0)
    for attempt in (journal.read, journal.claim):
        with pytest.raises(UnknownRun):
            await attempt("a")
    assert sql("SELECT to_regnamespace(%s)", [schema]).fetchone() == (None,)
    await fill(journal)
    assert await PostgresJournal(url, schema="other").runs() == []


async def test_the_tables_can_be_read_with_sql(url, sql):
    await (await PostgresJournal(url).claim("order-17", create=("Why?", '{"kind":"begun"}'))).release()
    read = "SELECT run_id, question, entry::json->>'kind' FROM runs JOIN entries USING (key)"
    assert sql(read).fetchall() == [(b"order-17", b"Why?", b"begun")]


@slow
@pytest.mark.parametrize("encoding", ["UTF8", "LATIN1", "EUC_JP"])
async def test_a_database_of_any_encoding(postgres, sql, schema, encoding):
    sql(f"CREATE DATABASE {schema} ENCODING '{encoding}' TEMPLATE template0")
    await use_fully(PostgresJournal(f"{postgres.url.rpartition('/')[0]}/{schema}", schema="My-app"))


@slow
async def test_many_journals_create_the_tables_at_once(postgres, schema):
    for attempt in range(5):
        journals = [PostgresJournal(postgres.url, schema=f"{schema}_{attempt}") for _ in range(12)]
        await asyncio.gather(*(fill(journal, str(number)) for number, journal in enumerate(journals)))
        assert len(await journals[0].runs()) == 12
        await asyncio.gather(*(journal.aclose() for journal in journals))


@slow
async def test_a_role_needs_no_right_to_create_once_the_tables_exist(postgres, url, sql, schema):
    journal = PostgresJournal(login(postgres, sql, schema), schema=schema)
    with pytest.raises(JournalError, match=r"cannot be created.*permission denied"):
        await fill(journal)
    await use_fully(PostgresJournal(url))
    sql(f"GRANT USAGE ON SCHEMA {schema} TO {schema}")
    sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {schema}")
    await use_fully(journal)


@slow
async def test_a_role_can_fill_an_empty_schema_that_it_owns(postgres, sql, schema):
    own = login(postgres, sql, schema)
    sql(f"CREATE SCHEMA AUTHORIZATION {schema}")
    await use_fully(PostgresJournal(own, schema=schema))


@slow
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("DELETE FROM entries WHERE number = 2", "is damaged"),
        ("DELETE FROM entries", "is damaged"),
        ("UPDATE entries SET entry = 'secund' WHERE number = 1", "is damaged"),
        ("UPDATE format SET version = 2", "format 2, newer"),
        ("DELETE FROM format", "not a fanjoin journal"),
        ("DROP TABLE entries", "does not exist"),
    ],
)
async def test_damaged_foreign_and_newer_data(url, sql, damage, message):
    await fill(journal := PostgresJournal(url))
    sql(damage)
    for attempt in (journal.read("a"), journal.claim("a", create=NEW)):
        with pytest.raises(JournalError, match=message):
            await attempt


async def test_an_expired_lease_serves_until_another_owner_claims_the_run(url, sql):
    journal = PostgresJournal(url)
    old, other = [await journal.claim(run_id, create=NEW) for run_id in "ab"]
    sql("UPDATE runs SET expires = now()")
    await old.append(["second"], "running")
    sql("UPDATE runs SET expires = now()")
    new = await PostgresJournal(url).claim("a")
    late, kept = await asyncio.gather(
        old.append(["late"], "finished"), other.append(["kept"], "finished"), return_exceptions=True
    )
    await old.release()
    await new.append(["third"], "finished")
    await asyncio.gather(new.release(), other.release())
    assert (type(late), kept, await journal.read("a")) == (RunBusy, None, FILLED)


@slow
async def test_this_machine_s_clock_does_not_matter(url, monkeypatch):
    lease = await PostgresJournal(url).claim("a", create=NEW)
    await fill(journal := PostgresJournal(url), "b")
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 86_400)
    with pytest.raises(RunBusy):
        await journal.claim("a")
    assert await journal.prune(older_than=timedelta(hours=1), unfinished=True) == 0
    await lease.release()


@slow
async def test_writes_that_wait_together_share_a_commit_and_are_fenced_apart(url, sql):
    journal = PostgresJournal(url)
    leases = [await journal.claim(str(number), create=NEW) for number in range(60)]
    sql("UPDATE runs SET lease = 'another' WHERE run_id = '30'")
    sql("BEGIN; LOCK runs")
    writes = [lease.append([str(number)], "finished") for number, lease in enumerate(leases)]
    writing = asyncio.gather(*writes, return_exceptions=True)
    await asyncio.sleep(0.2)
    sql("COMMIT")
    assert [number for number, error in enumerate(await writing) if error] == [30]
    await asyncio.gather(*(lease.release() for lease in leases))
    assert [await journal.read(run_id) for run_id in ("30", "31")] == [["first"], ["first", "31"]]
    assert sql("SELECT count(DISTINCT xmin::text) FROM entries WHERE number = 1").fetchone()[0] <= 5


@slow
async def test_owners_that_keep_losing_their_leases_store_exactly_what_was_acknowledged(url, sql):
    await fill(PostgresJournal(url))
    acknowledged, losses = dict(enumerate(FILLED)), []

    async def own(name):
        async with aclosing(PostgresJournal(url)) as journal:
            while len(losses) < 30:
                with suppress(RunBusy):
                    lease = await journal.claim("a")
                    with pytest.raises(RunBusy):
                        await write_on(lease, name)
                    losses.append(name)
                    await lease.release()

    async def write_on(lease, name):
        for number in itertools.count(len(lease.entries)):
            await lease.append([name], "running")
            assert number not in acknowledged
            acknowledged[number] = name
            await asyncio.to_thread(sql, "UPDATE runs SET expires = now()")
            if len(losses) >= 30:
                raise RunBusy

    await asyncio.gather(*map(own, "xyz"))
    assert dict(enumerate(await PostgresJournal(url).read("a"))) == acknowledged


@slow
async def test_a_run_that_has_lost_acknowledged_entries_cannot_be_resumed(url, sql):
    lease = await PostgresJournal(url).claim("a", create=NEW)
    await lease.append(["second"], "running")
    sql("DELETE FROM entries WHERE number = 1; UPDATE runs SET length = 1, last_write = ''")
    with pytest.raises(JournalError, match="replica that lagged"):
        await lease.append(["third"], "running")
    await lease.release()
    with pytest.raises(JournalError, match="1 entries were found, and 2 are on record"):
        await PostgresJournal(url).claim("a")


@slow
@pytest.mark.parametrize("is_silent", [False, True])
@pytest.mark.parametrize("step", [b"CREATE TABLE", b"WITH new", b"WITH accepted", b"SET lease = ''"])
async def test_a_commit_whose_reply_is_lost_is_stored_once(postgres, url, schema, step, is_silent):
    with relay(postgres) as between:
        between.lose, between.is_silent = step, is_silent
        await fill(PostgresJournal(between.url, schema=schema, timeout=3))
    await (lease := await PostgresJournal(url).claim("a")).release()
    assert (between.lose, lease.entries) == (None, FILLED)


@slow
async def test_a_commit_is_synced_whatever_the_defaults(postgres, url, sql, schema):
    await fill(PostgresJournal(url))
    sql("ALTER TABLE entries ADD synced text DEFAULT current_setting('synchronous_commit')")
    defaults = (
        "-c synchronous_commit=off -c default_transaction_isolation=serializable -c bytea_output=escape"
    )
    defaults += " -c DateStyle=German -c standard_conforming_strings=off -c client_encoding=LATIN1"
    journal = PostgresJournal(f"{url}&options={defaults.replace('=', '%3D').replace(' ', '%20')}")
    await fill(journal, "b")
    assert sql("SELECT DISTINCT synced FROM entries").fetchall() == [(b"on",)]
    await journal.prune(older_than=timedelta(0), unfinished=True)
    await use_fully(journal)


@asynccontextmanager
async def own_pool(url, is_async, **options):
    """Of one connection, which it gives too."""
    if is_async:
        async with AsyncConnectionPool(url, min_size=1, open=False, **options) as pool:
            await pool.putconn(connection := await pool.getconn())
            yield pool, connection
    else:
        with ConnectionPool(url, min_size=1, open=False, **options) as pool:
            pool.putconn(connection := pool.getconn())
            yield pool, connection


SESSION = b"""SELECT pg_backend_pid(), (SELECT count(*) FROM pg_prepared_statements),
    (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'),
    (SELECT string_agg(setting, ' ' ORDER BY name) FROM pg_settings WHERE name <> 'application_name')"""


def session_state(connection):
    result = connection.pgconn.exec_(SESSION)
    return [result.get_value(0, column) for column in range(4)]


@pytest.mark.parametrize("autocommit", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("is_async", [False, True])
async def test_the_caller_s_pool_is_left_open_and_as_it_was(postgres, schema, is_async, autocommit):
    cursor = psycopg.AsyncRawCursor if is_async else psycopg.RawCursor
    settings = {"autocommit": autocommit, "row_factory": dict_row, "cursor_factory": cursor}
    async with own_pool(postgres.url, is_async, kwargs=settings | {"prepare_threshold": 0}) as (pool, own):
        own.adapters.register_dumper(list, JsonbDumper)
        before = session_state(own)
        await use_fully(PostgresJournal(pool=pool, schema=schema))
        assert (pool.closed, pool.get_stats()["pool_available"], session_state(own)) == (False, 1, before)
        assert {name: getattr(own, name) for name in settings} == settings
    with pytest.raises(JournalError, match=r"refused.*closed"):
        await PostgresJournal(pool=pool).runs()


@slow
@pytest.mark.parametrize("is_async", [False, True])
async def test_leases_are_renewed_through_the_caller_s_pool(postgres, url, schema, is_async):
    async with own_pool(postgres.url, is_async) as (pool, _):
        lease = await PostgresJournal(pool=pool, schema=schema, lease_seconds=1).claim("a", create=NEW)
        await asyncio.sleep(1.5)
        with pytest.raises(RunBusy):
            await PostgresJournal(url).claim("a")
        await lease.release()


@slow
async def test_pgbouncer_s_sessions_are_left_as_they_were(postgres, schema):
    with (
        PgBouncer(postgres) as bouncer,
        psycopg.connect(bouncer.url) as one,
        psycopg.connect(bouncer.url) as two,
    ):

        def sessions():
            with one.transaction(), two.transaction():
                return sorted(map(session_state, (one, two)))

        before, journal = sessions(), PostgresJournal(bouncer.url, schema=schema)
        await asyncio.gather(*(fill(journal, str(number)) for number in range(40)))
        assert (len(await journal.runs()), sessions()) == (40, before)


@contextmanager
def suspended(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@slow
@pytest.mark.parametrize("is_checked", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_session_that_hangs_does_not_hang_the_journal(postgres, schema, is_async, is_checked):
    check = (AsyncConnectionPool if is_async else ConnectionPool).check_connection if is_checked else None
    async with own_pool(postgres.url, is_async, check=check) as (pool, own):
        await fill(journal := PostgresJournal(pool=pool, schema=schema, timeout=2))
        with suspended(own.info.backend_pid):
            if is_checked:  # the pool itself waits on its only connection
                with pytest.raises(JournalError, match="is unavailable"):
                    await journal.read("a")
            else:
                assert await journal.read("a") == FILLED
        assert await journal.read("a") == FILLED


@slow
async def test_a_large_entry_is_given_more_time(url, sql):
    lease = await (journal := PostgresJournal(url, timeout=2)).claim("a", create=NEW)
    sql("ALTER TABLE entries ADD CHECK (pg_sleep(1.5) IS NOT NULL) NOT VALID")
    await lease.append([large := "x" * 10_000_000], "finished")
    await lease.release()
    assert await journal.read("a") == ["first", large]


@slow
async def test_a_server_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        journal = PostgresJournal(f"postgresql://127.0.0.1:{silent.getsockname()[1]}/db", timeout=0.4)
        with pytest.raises(JournalError, match=r"/db is unavailable \(no answer in 0.2 s"):
            await journal.claim("a", create=NEW)


@slow
async def test_a_locked_table_fails_a_write_and_leaves_no_session_waiting(url, sql):
    lease = await PostgresJournal(url, timeout=2).claim("a", create=NEW)
    sql("BEGIN; LOCK runs")
    with pytest.raises(JournalError, match="is unavailable"):
        await lease.append(["second"], "running")
    await asyncio.sleep(1)
    assert sql("SELECT count(*) FROM pg_locks WHERE NOT granted").fetchone() == (0,)
    sql("COMMIT")
    await lease.release()


@slow
async def test_a_failed_write_leaves_no_entry_in_the_server_s_log(postgres, url, sql, schema):
    lease = await PostgresJournal(url).claim("a", create=NEW)
    sql("DROP TABLE entries")
    with pytest.raises(JournalError, match="does not exist"):
        await lease.append(["card 4111"], "running")
    await lease.release()
    log = postgres.log.read_bytes()
    assert f'UPDATE "{schema}".runs AS run'.encode() in log
    assert b"card 4111" not in log
    assert b"card 4111".hex().encode() not in log


@slow
@pytest.mark.parametrize("is_brief", [True, False])
async def test_a_restart_in_the_middle_of_a_run(is_brief):
    paid, restarts = [], []

    @tool(effect="write")
    async def pay(amount: int):
        paid.append(amount)
        if amount == 2:
            await asyncio.to_thread(server.kill)
            if is_brief:
                restarts.append(asyncio.create_task(asyncio.to_thread(server.start)))

    async def planner(run, _):
        for amount in (1, 2, 3):
            with suppress(TaskFailed):
                await run.call(pay, {"amount": amount})
        return "paid"

    with postgres_server() as server:
        journal = PostgresJournal(server.url, timeout=60 if is_brief else 3, lease_seconds=600)
        async with Kernel(planner, model=Scripted(""), tools=[pay], journal=journal) as kernel:
            if not is_brief:
                with pytest.raises(
                    JournalError, match=f"Postgres at postgresql://{server.address}/postgres is"
                ):
                    await kernel.run("Pay.", run_id="a")
                server.start()
                (doubted,) = (await kernel.run("Pay.", run_id="a")).pending
                assert (doubted.reason, doubted.args, paid) == ("unknown", {"amount": 2}, [1, 2])
                await kernel.resume("a", deny=[doubted.id])
            result = await kernel.run("Pay.", run_id="a")
        await asyncio.gather(*restarts)
    assert (result.answer, paid) == ("paid", [1, 2, 3])


@slow
@pytest.mark.parametrize(
    "form", ["postgres://{0}:{1}@{2}/postgres", "postgresql://{0}@{2}/postgres?password={1}"]
)
async def test_a_password_works_and_is_never_shown(postgres, sql, schema, form, caplog):
    caplog.set_level(logging.DEBUG)
    login(postgres, sql, schema)
    right, wrong = (form.format(schema, word, postgres.address) for word in ("hunter%2F2", "hunter3"))
    assert await PostgresJournal(right, schema=schema).runs() == []
    with pytest.raises(JournalError, match=r"refused.*password authentication failed") as caught:
        await PostgresJournal(wrong).runs()
    assert "hunter" not in repr(
        [PostgresJournal(right), *traceback.format_exception(caught.value), caplog.text]
    )


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("postgresql+psycopg://me:a%40b@db/app", {"user": "me", "password": "a@b"}),
        ("postgresql+asyncpg://db/app?ssl=verify-full", {"sslmode": "verify-full"}),
        ("postgres://db/app?ssl=true\n", {"sslmode": "require"}),
        ("postgresql://db/app?user=me@team.iam", {"user": "me@team.iam"}),
        ("postgresql:///app?host=/run/postgresql", {"host": "/run/postgresql"}),
        ("postgresql://%2Frun%2Fpostgresql/app", {"host": "/run/postgresql"}),
    ],
)
def test_urls_as_other_programs_write_them(url, options):
    assert parse_url(url) == ({"host": "db", "dbname": "app"} | options, None)


async def test_a_server_without_tls_is_refused_and_not_retried(url):
    with pytest.raises(JournalError, match=r"/postgres refused.*SSL was required"):
        await PostgresJournal(f"{url}&sslmode=require").runs()


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter/2@127.0.0.1",
        "postgresql://me:1/hunter@127.0.0.1",
        "postgresql://me:a@hunter@127.0.0.1",
        "postgresql://me:hunter%zz@127.0.0.1",
        "postgresql://me:hunter",
        "postgresql://127.0.0.1?password=a@hunter",
        "postgresql://me:1/a?hunter=2@127.0.0.1",
        "postgresql://127.0.0.1/db?password=a&hunter=2",
        "mysql://me:hunter@127.0.0.1",
        "password=hunter",
    ],
)
def test_a_bad_url_is_not_repeated(url):
    with pytest.raises(ValueError, match="percent-encoded") as caught:
        PostgresJournal(url)
    assert "hunter" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": None}, "either a URL"),
        ({"pool": object()}, "either a URL"),
        ({"url": None, "pool": object()}, "must be psycopg_pool's"),
        ({"schema": "a" * 64}, "schema must"),
        ({"url": "postgres://127.0.0.1?schema="}, "schema must"),
        ({"url": "postgres://me:hunter@127.0.0.1/db?pgbouncer=true"}, 'the option "pgbouncer", which'),
        ({"timeout": 0}, "timeout"),
        ({"lease_seconds": 0.01}, "lease_seconds"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PostgresJournal(**{"url": "postgres://127.0.0.1", **options})


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "fanjoin.adapters.postgres.connections", raising=False)
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(ImportError, match=r"fanjoin\[postgres\]"):
        PostgresJournal("postgresql://127.0.0.1")


@slow
@pytest.mark.parametrize("scheme", ["postgres", "postgresql+asyncpg"])
async def test_the_command_line_pauses_lists_and_resumes_a_run(postgres, url, scheme):
    kept = ("--journal", url.replace("postgresql", scheme))
    async with provider('1. calculate("6 * 7")\n2. finish($1)') as (model, _):
        options = (*kept, "--model", "openai:m", "--base-url", model, "--ask", "calculate")
        code, out, err = await execute(*FANJOIN, "run", "Go?", "--run-id", "r", *options)
        assert (code, postgres.password in out + err) == (3, False)
        shown = json.loads((await execute(*FANJOIN, "runs", "r", "--json", *kept)).out)
        code, out, _ = await execute(
            *FANJOIN, "resume", "r", "--approve", shown["pending"][0]["id"], *options
        )
    assert (code, out.splitlines()[-1]) == (0, "42")
