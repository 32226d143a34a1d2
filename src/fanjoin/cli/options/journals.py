"""The choices of `--journal`, and how a journal's errors end a command."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import typer

from fanjoin import JournalError, RunBusy, UnknownRun
from fanjoin.adapters.postgres.journal import PostgresJournal
from fanjoin.adapters.redis.journal import RedisJournal
from fanjoin.adapters.sqlite.journal import SQLiteJournal
from fanjoin.cli.terminal.exits import BAD_INPUT, BUSY, INTERRUPTED, JOURNAL_FAILED, stop
from fanjoin.kernel.journal.store import Journal

VARIABLE = "FANJOIN_JOURNAL"
OPTION = typer.Option(
    "--journal",
    metavar="PATH|URL",
    envvar=VARIABLE,
    show_default=False,
    help="Where runs are kept: a SQLite file, or a Postgres or Redis URL.",
)

_SERVERS: dict[str, Callable[[str], Journal]] = {
    **dict.fromkeys(("redis", "rediss", "unix"), RedisJournal),
    **dict.fromkeys(("postgresql", "postgres"), PostgresJournal),
}


def choose(place: str) -> Journal:
    scheme, is_url, _ = place.partition("://")
    scheme = scheme.strip().partition("+")[0]  # SQLAlchemy's URLs name a driver too
    if is_url and scheme not in _SERVERS:
        stop(f"--journal: the URL must be {' or '.join(f'{each}://' for each in _SERVERS)}", BAD_INPUT)
    try:
        return _SERVERS[scheme](place) if is_url else SQLiteJournal(place)
    except (ValueError, ImportError) as error:
        stop(f"--journal: {error}", BAD_INPUT)


async def check(journal: Journal | None) -> None:
    """Raise `JournalError` now if it is broken, and not once for every run."""
    if journal is not None:
        with suppress(UnknownRun):
            await journal.read("")


@contextmanager
def errors_as_exits() -> Iterator[None]:
    try:
        yield
    except UnknownRun as error:
        stop(str(error), BAD_INPUT)
    except RunBusy as error:
        stop(str(error), BUSY)
    except JournalError as error:
        stop(str(error), JOURNAL_FAILED)
    except KeyboardInterrupt:
        stop("interrupted", INTERRUPTED)
