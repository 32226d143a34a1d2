"""Sending a transaction to Postgres, on the journal's own connections or on those of the caller's pool.

A transaction is one message, which the server runs and commits by itself. So it takes one round trip, a
client that stalls holds no lock, and nothing is prepared or set in the session, as PgBouncer requires.
It goes through psycopg's libpq layer, which is the same for sync and async connections, and on which a
connection's autocommit, row factory and cursor class have no bearing.
"""

import asyncio
import math
import os
import re
import socket
import threading
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from types import SimpleNamespace
from typing import Any, TypeAlias
from urllib.parse import parse_qs

import psycopg
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import DiagnosticField, ExecStatus
from psycopg.pq.abc import PGresult
from psycopg.sql import SQL, Composable
from psycopg_pool import AsyncConnectionPool, ConnectionPool, PoolClosed

from fanjoin.adapters.stores.server import ServerFailure

Pool: TypeAlias = ConnectionPool[Any] | AsyncConnectionPool[Any]
Rows = list[tuple[Any, ...]]

_BYTES_A_SECOND = 1_000_000
# These hold for the one transaction, whatever the defaults of the server, the role or the pool.
_SETTINGS = """
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL statement_timeout = {};
SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off';
"""
# The SQLSTATEs of a lost connection, a deadlock, too many clients, a lock's timeout, a shutdown or a
# statement's timeout, and a primary that has become a replica.
_TRANSIENT = ("08", "40", "53300", "55P03", "57", "25006")
# libpq gives no SQLSTATE for a failure to connect.
_LOGIN_REFUSED = re.compile("authentication failed|no password|does not exist|pg_hba|permission denied")
_BAD_URL = (
    "the URL must be postgresql://[user[:password]@]host[:port][/database][?libpq's options],"
    " with special characters in the password percent-encoded"
)


class PostgresFailure(ServerFailure):
    """An error from Postgres, with its SQLSTATE if it has one."""

    def __init__(self, message: str, *, transient: bool, state: str) -> None:
        super().__init__(message, transient=transient)
        self.state = state


def parse_url(url: str) -> tuple[dict[str, Any], str | None]:
    """libpq's options, and the schema if the URL has one. No error quotes the URL."""
    base, _, query = url.partition("?")
    schema = parse_qs(query, keep_blank_values=True).get("schema", [None])[-1]
    query = "&".join(each for each in query.split("&") if not each.startswith("schema="))
    # A stray "@", "/" or "?" would have a part of the password taken for the host, which errors show.
    if re.fullmatch(r"postgres(ql)?://([^@/?\0]*@)?[^@\0]*", url):
        with suppress(psycopg.Error, UnicodeError):
            options = conninfo_to_dict(f"{base}?{query}")
            if re.fullmatch(r"[\d,]*", str(options.get("port", ""))):
                return options, schema
    raise ValueError(_BAD_URL)


class Connections(ABC):
    """A source of connections, on which a transaction may take `seconds`."""

    loop: asyncio.AbstractEventLoop
    """The loop from which the journal was last used."""

    def __init__(self, address: str, seconds: float, password: str | None = None) -> None:
        self.address, self._seconds, self._password = address, seconds, password

    @abstractmethod
    def _connection(self) -> AbstractContextManager[psycopg.BaseConnection[Any]]: ...

    @abstractmethod
    def close(self) -> None: ...

    def run(self, statements: Composable, size: int = 0) -> Rows:
        """Run them as one transaction, and give the rows of the last. Raises `PostgresFailure`.

        The time allowed grows with `size`, the bytes that they write or read.
        """
        seconds = self._seconds + size // _BYTES_A_SECOND
        # The server gives up a little sooner than we do, so that it leaves nothing waiting for a lock.
        exchange = _Exchange(SQL(_SETTINGS).format(math.ceil(seconds * 900)) + statements)
        # Neither libpq nor a pool's check of a connection has a timeout, so another thread waits in them.
        threading.Thread(target=self._send, args=[exchange], name="fanjoin-postgres", daemon=True).start()
        try:
            result = exchange.result.result(seconds)
        except TimeoutError:
            exchange.abandon()
            raise self._failure(f"no answer in {seconds:g} s", transient=True) from None
        except Exception as error:
            refused = isinstance(error, PoolClosed) or _LOGIN_REFUSED.search(str(error))
            transient = isinstance(error, psycopg.OperationalError | OSError) and not refused
            raise self._failure(str(error), transient=transient) from None
        if result.status == ExecStatus.FATAL_ERROR:
            state = (result.error_field(DiagnosticField.SQLSTATE) or b"").decode()
            # The rest of a server's message may quote the statement, and so the run.
            message = result.error_field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message
            transient = not state or state.startswith(_TRANSIENT)
            raise self._failure(message.decode(errors="replace"), transient=transient, state=state)
        (loader := Transformer()).set_pgresult(result)
        return loader.load_rows(0, result.ntuples, tuple)

    def _send(self, exchange: "_Exchange") -> None:
        try:
            with self._connection() as connection:
                result = exchange.send(connection)
        except Exception as error:
            exchange.result.set_exception(error)
        else:
            exchange.result.set_result(result)

    def _failure(self, detail: str, *, transient: bool, state: str = "") -> PostgresFailure:
        if transient:
            self.close()  # the idle connections lead to the same server
        detail = " ".join((detail.replace(self._password, "***") if self._password else detail).split())
        message = f"Postgres at {self.address} {'is unavailable' if transient else 'refused'} ({detail})"
        return PostgresFailure(message, transient=transient, state=state)


class _Exchange:
    """One message and its result, which another thread can abandon by shutting the socket."""

    def __init__(self, message: Composable) -> None:
        self.result: Future[PGresult] = Future()
        self._message, self._lock = message, threading.Lock()
        self._socket: socket.socket | None = None
        self._is_abandoned = False

    def send(self, connection: psycopg.BaseConnection[Any]) -> PGresult:
        # psycopg's own adapters quote the values, and not any that the pool's owner has registered.
        context = Transformer(SimpleNamespace(connection=connection, adapters=psycopg.adapters))
        message, libpq = self._message.as_bytes(context), connection.pgconn
        with self._lock:
            if self._is_abandoned:
                raise TimeoutError
            self._socket = socket.fromfd(libpq.socket, socket.AF_INET, socket.SOCK_STREAM)
        try:
            return libpq.exec_(message)
        finally:
            with self._lock:
                self._socket.close()
                if self._is_abandoned:
                    libpq.finish()

    def abandon(self) -> None:
        with self._lock, suppress(OSError):
            self._is_abandoned = True
            if self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)


class Own(Connections):
    """Connections that are opened when needed, and kept. The journal's threads bound their number.

    psycopg_pool would connect in the background, and so report a wrong password as a timeout.
    """

    def __init__(self, options: dict[str, Any], seconds: float) -> None:
        host = ":".join(options[name] for name in ("host", "port") if name in options)
        super().__init__(f"postgresql://{host}/{options.get('dbname', '')}", seconds, options.get("password"))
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
        except BaseException:
            connection.close()
            raise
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
