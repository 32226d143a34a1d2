"""The seam between the kernel and a store of runs.

A store keeps, for each run, a list of entries that only grows. Each is a line of JSON, which the store
never reads. Only the holder of a run's lease can add to it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any


class JournalError(Exception):
    """The failure of a journal that cannot be read or written, or does not fit the run."""


class UnknownRun(JournalError, LookupError):
    """The error of asking for an id under which no run is stored."""


class RunBusy(JournalError):
    """The error of a run that another owner has, or has taken over."""


@dataclass(frozen=True, kw_only=True)
class StoredRun:
    """A run as a journal lists it."""

    run_id: str
    question: str
    status: str
    """A result's status; or "running"; or "interrupted", if it was running and has no owner now."""
    created: datetime
    updated: datetime


class Lease(ABC):
    """Sole ownership of one run. The store keeps it alive until it is released, or its process dies."""

    entries: Sequence[str]
    """What the run held when the lease was taken."""
    kept: list[Any] | None = None
    """Leave it `None`. The kernel's own journal in memory holds here the values that JSON cannot."""

    @abstractmethod
    async def append(self, entries: Sequence[str], status: str) -> None:
        """Store all the entries and the status, or nothing. When this returns, they survive a crash.

        The kernel makes one such call at a time, and never cancels it.

        Raises:
            RunBusy: The lease has passed to another owner.
            JournalError: The store failed.
        """

    @abstractmethod
    async def release(self) -> None:
        """Never raises: a lease that cannot be given back expires. Releasing a lost lease does nothing."""


class Journal(ABC):
    """A store of runs. No method may block the event loop, and its own failures are `JournalError`s."""

    @abstractmethod
    async def read(self, run_id: str) -> Sequence[str]:
        """A run's entries, without taking its lease or changing them. Raises `UnknownRun`."""

    @abstractmethod
    async def claim(self, run_id: str, *, create: tuple[str, str] | None = None) -> Lease:
        """Take a run's lease, which changes neither its status nor when it was updated.

        Args:
            create: The question and the first entry, for storing the run as "running" if it is new.

        Raises:
            UnknownRun: It is new, and there is nothing to `create` it from.
            RunBusy: It has a live owner.
        """

    @abstractmethod
    async def runs(self, *, status: str | None = None) -> list[StoredRun]:
        """The stored runs, the most recently updated first."""

    @abstractmethod
    async def prune(self, *, older_than: timedelta, unfinished: bool = False) -> int:
        """Delete the runs not updated for that long, and give their number. A run with an owner stays.

        Paused and interrupted runs stay too, unless `unfinished` is set.
        """

    @abstractmethod
    async def aclose(self) -> None:
        """Close what the journal has open. It can be used again afterwards."""
