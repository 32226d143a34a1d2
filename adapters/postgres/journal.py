"""`PostgresJournal`: runs as rows in Postgres."""

import asyncio
import re
from typing import TYPE_CHECKING, Any

from fanjoin.adapters.stores.server import ServerJournal, Session, require_lease
from fanjoin.dispatch.checks import require_instance, require_seconds

if TYPE_CHECKING:
    from fanjoin.adapters.postgres.connections import Pool
else:
    Pool = Any  # so that the signature can be inspected without psycopg

_LONGEST_TIMEOUT = 86_400


class PostgresJournal(ServerJournal):
    """A journal that many machines share. The first run creates its tables.

    Args:
        url: `postgresql://`, with libpq's options, or SQLAlchemy's form. It opens up to five connections.
        pool: Instead of a URL, your `ConnectionPool` or `AsyncConnectionPool` from psycopg_pool. Opening and
            closing it are left to you. An async one cannot renew leases while its event loop is blocked.
        schema: Where its tables are, `"fanjoin"` unless the URL has `?schema=`. Journals in different
            schemas are apart.
        lease_seconds: How long after its owner's death a run can be resumed.
        timeout: For how many seconds an operation is retried. Each try may take half of that, and a
            second more for each megabyte.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        pool: Pool | None = None,
        schema: str | None = None,
        lease_seconds: float = 15,
        timeout: float = 10,
    ) -> None:
        try:
            from fanjoin.adapters.postgres.connections import Borrowed, Connections, Own
            from fanjoin.adapters.postgres.store import Store
            from fanjoin.adapters.postgres.url import parse_url
        except ImportError as error:
            raise ImportError(f'this needs the "postgres" extra, fanjoin[postgres] ({error})') from error
        require_lease(lease_seconds)
        require_seconds("timeout", timeout)
        if not 0 < timeout <= _LONGEST_TIMEOUT:
            raise ValueError(f"timeout must be more than 0 and at most a day, not {timeout!r}")
        self._connections: Connections
        if isinstance(url, str) and pool is None:
            options, in_url = parse_url(url)
            schema = in_url if schema is None else schema
            self._connections = Own(options, timeout / 2)
        elif url is None and pool is not None:
            self._connections = Borrowed(pool, timeout / 2)
        else:
            raise TypeError("give a PostgresJournal either a URL, as a string, or pool=")
        self._schema = "fanjoin" if schema is None else schema
        require_instance("schema", self._schema, str)
        if not re.fullmatch(r"[\w-]{1,63}", self._schema, re.ASCII):  # Postgres would cut a longer name short
            raise ValueError('schema must be 1 to 63 ASCII letters, digits, "_" or "-"')
        super().__init__(Store(self._connections, self._schema, lease_seconds, timeout))

    def __repr__(self) -> str:
        return f"PostgresJournal({self._connections.address!r}, schema={self._schema!r})"

    def _current_session(self) -> Session:
        self._connections.loop = asyncio.get_running_loop()
        return super()._current_session()
