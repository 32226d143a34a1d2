"""Running a statement on Postgres, on the journal's own connections or on those of the caller's pool.

Each statement is sent in a pipeline with its BEGIN and COMMIT. So it takes one round trip, the server does
not wait for the client while it holds a lock, and nothing stays in the session, as PgBouncer requires.
It goes through psycopg's libpq layer, which is the same for sync and async connections, and on which a
connection's autocommit, row factory and adapters have no bearing.
"""

import asyncio
import os
import re
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from selectors import EVENT_READ, EVENT_WRITE, DefaultSelector
from typing import Any, TypeAlias

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import DiagnosticField, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGconn, PGresult
from psycopg_pool import AsyncConnectionPool, ConnectionPool, PoolClosed

from fanjoin.adapters.stores.server import ServerFailure

Pool: TypeAlias = ConnectionPool[Any] | AsyncConnectionPool[Any]
Rows = list[tuple[Any, ...]]

_BYTES_A_SECOND = 1_000_000
# These hold for the one transaction, whatever the defaults of the server, the role or the pool.
_BEGIN = b"BEGIN ISOLATION LEVEL READ COMMITTED"
_SETTINGS = b"""SELECT set_config('statement_timeout', $1, true),
CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"""
# The SQLSTATEs of a lost connection, a deadlock, too many clients, a lock's timeout, a shutdown or a
# statement's timeout, and a primary that has become a replica.
_TRANSIENT = ("08", "40", "53300", "55P03", "57", "25006")
# libpq gives no SQLSTATE for a failure to connect.
_LOGIN_REFUSED = re.compile(
    "authentication failed|no password|does not exist|pg_hba|permission denied|certificate|SSL was required"
)


class PostgresFailure(ServerFailure):
    """An error from Postgres, with its SQLSTATE if it has one."""

    def __init__(self, message: str, *, transient: bool, state: str) -> None:
        super().__init__(message, transient=transient)
        self.state = state


class Connections(ABC):
    """A source of connections, on which a transaction may take `seconds`."""

    loop: asyncio.AbstractEventLoop
    """The loop from which the journal was last used."""

    def __init__(self, address: str, seconds: float) -> None:
        self.address, self._seconds = address, seconds

    @abstractmethod
    def _connection(self) -> AbstractContextManager[psycopg.BaseConnection[Any]]: ...

    @abstractmethod
    def close(self) -> None: ...

    def run(self, statement: str, values: Sequence[Any], size: int = 0) -> Rows:
        """Commit it, with `values` bound to $1, $2 and so on, and give its rows. Raises `PostgresFailure`.

        The time allowed grows with `size`, the bytes that it writes or reads.
        """
        seconds = self._seconds + size // _BYTES_A_SECOND
        deadline, outcome = time.monotonic() + seconds, Future[list[PGresult]]()

        def transact() -> None:
            try:
                with self._connection() as connection:
                    results = _transact(connection.pgconn, statement, values, deadline)
                outcome.set_result(results)
            except Exception as error:
                outcome.set_exception(error)

        # Neither a name lookup nor a pool's check of a connection has a timeout, so another thread waits.
        threading.Thread(target=transact, name="fanjoin-postgres", daemon=True).start()
        try:
            results = outcome.result(seconds)
        except TimeoutError:
            raise self._failure(f"no answer in {seconds:g} s", transient=True) from None
        except Exception as error:
            refused = isinstance(error, PoolClosed) or _LOGIN_REFUSED.search(str(error))
            transient = isinstance(error, psycopg.OperationalError | OSError) and not refused
            raise self._failure(str(error), transient=transient) from None
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                state = (result.error_field(DiagnosticField.SQLSTATE) or b"").decode()
                # The rest of a server's message may quote a row, and so the run.
                message = result.error_field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message
                transient = not state or state.startswith(_TRANSIENT)
                raise self._failure(message.decode(errors="replace"), transient=transient, state=state)
        *_, result, _commit, _sync = results
        (loader := Transformer()).set_pgresult(result)
        return loader.load_rows(0, result.ntuples, tuple)

    def _failure(self, detail: str, *, transient: bool, state: str = "") -> PostgresFailure:
        if transient:
            self.close()  # the idle connections lead to the same server
        detail = " ".join(detail.split())
        message = f"Postgres at {self.address} {'is unavailable' if transient else 'refused'} ({detail})"
        return PostgresFailure(message, transient=transient, state=state)


def _transact(libpq: PGconn, statement: str, values: Sequence[Any], deadline: float) -> list[PGresult]:
    dumper = Transformer()
    # Binary needs no escaping, but has no form for an empty list of unknown type.
    dumped = dumper.dump_sequence(values, [PyFormat.BINARY if each else PyFormat.TEXT for each in values])
    # The server gives up a little sooner than we do, so that it leaves nothing waiting for a lock.
    if (milliseconds := int((deadline - time.monotonic()) * 900)) <= 0:
        raise TimeoutError
    try:
        libpq.enter_pipeline_mode()
        libpq.send_query_params(_BEGIN, None)
        libpq.send_query_params(_SETTINGS, [b"%d" % milliseconds])
        for each in statement.encode().split(b";"):  # only creating the tables takes several
            libpq.send_query_params(each, dumped, dumper.types, dumper.formats)
        libpq.send_query_params(b"COMMIT", None)
        libpq.pipeline_sync()
        results = _results(libpq, deadline)
        libpq.exit_pipeline_mode()
    except BaseException:
        libpq.finish()  # nobody can use a connection that is in the middle of a pipeline
        raise
    if libpq.transaction_status == TransactionStatus.INERROR:
        libpq.exec_(b"ROLLBACK")
    return results


def _results(libpq: PGconn, deadline: float) -> list[PGresult]:
    """Send what is left of a pipeline, and read up to its end."""
    results: list[PGresult] = []
    with DefaultSelector() as selector:
        selector.register(socket := libpq.socket, EVENT_READ)
        while not results or results[-1].status != ExecStatus.PIPELINE_SYNC:
            if time.monotonic() > deadline:
                raise TimeoutError
            is_sending = libpq.flush()
            libpq.consume_input()
            if libpq.is_busy():
                selector.modify(socket, EVENT_READ | EVENT_WRITE if is_sending else EVENT_READ)
                selector.select(0.1)
            elif result := libpq.get_result():
                results.append(result)
    return results


class Own(Connections):
    """Connections that are opened when needed, and kept. The journal's threads bound their number.

    psycopg_pool would connect in the background, and so report a wrong password as a timeout. Nor can its
    pools be used after a fork, or opened again once closed.
    """

    def __init__(self, options: dict[str, Any], seconds: float) -> None:
        host = ":".join(options[name] for name in ("host", "port") if name in options)
        super().__init__(f"postgresql://{host}/{options.get('dbname', '')}", seconds)
        # A host that is silent leaves time for the next one in the URL.
        defaults = {"connect_timeout": max(int(seconds / 2), 2), "fallback_application_name": "fanjoin"}
        self._options: dict[str, Any] = defaults | options
        # By process, since a forked child must neither use its parent's connections nor close them.
        self._idle: dict[int, deque[psycopg.Connection[Any]]] = defaultdict(deque)
        weakref.finalize(self, _close_all, self._idle)

    @contextmanager
    def _connection(self) -> Iterator[psycopg.Connection[Any]]:
        idle = self._idle[os.getpid()]
        try:
            connection = idle.pop()
        except IndexError:
            connection = psycopg.connect(**self._options)
        try:
            yield connection
        finally:
            if not connection.closed:
                idle.append(connection)

    def close(self) -> None:
        _close_all(self._idle)


def _close_all(idle: dict[int, deque[psycopg.Connection[Any]]]) -> None:
    with suppress(IndexError):
        while True:
            idle[os.getpid()].pop().close()


class Borrowed(Connections):
    """The connections of the caller's pool, each taken for one transaction."""

    def __init__(self, pool: Pool, seconds: float) -> None:
        if not isinstance(pool, ConnectionPool | AsyncConnectionPool):
            kind = type(pool).__name__
            raise TypeError(f"pool must be psycopg_pool's ConnectionPool or AsyncConnectionPool, not {kind}")
        super().__init__(f"pool {pool.name}", seconds)
        self._pool = pool

    @contextmanager
    def _connection(self) -> Iterator[psycopg.BaseConnection[Any]]:
        connection = self._result_of(self._pool.getconn(self._seconds * 0.9))
        try:
            yield connection
        finally:
            self._result_of(self._pool.putconn(connection))

    def _result_of(self, call: Any) -> Any:
        if isinstance(self._pool, AsyncConnectionPool):
            return asyncio.run_coroutine_threadsafe(call, self.loop).result()
        return call

    def close(self) -> None:
        """The pool is the caller's to close."""
