"""What the journals share: the format's number, checksums of entries, and their errors."""

import zlib
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from fanjoin.dispatch.checks import require_instance
from fanjoin.kernel.journal.store import JournalError, RunBusy, StoredRun, UnknownRun

FORMAT = 1
UNFINISHED = ("running", "paused")


def encoded(text: str) -> bytes:
    """Encode any Python text, even half of a surrogate pair, which a model may well write."""
    return text.encode(errors="surrogatepass")


def decoded(data: bytes) -> str:
    try:
        return data.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        return data.decode(errors="replace")  # the checksum then reports the damage


def checksum(run_id: str, number: int, entry: str) -> int:
    """A checksum that covers the entry's run and number too, so that one that has moved is noticed."""
    return zlib.crc32(encoded(f"{run_id}\n{number}\n{entry}"))


def verified(place: str, run_id: str, length: object, found: Sequence[tuple[str, int | None]]) -> list[str]:
    """The entries, if there are as many as were written and each has its checksum."""
    damaged = f"run {run_id!r} in {place} is damaged"
    if len(found) != length:
        raise JournalError(f"{damaged}: {len(found)} entries were found, and {length} are on record")
    for number, (entry, check) in enumerate(found):
        if check != checksum(run_id, number, entry):
            raise JournalError(f"{damaged}: entry {number} is not what was written")
    return [entry for entry, _ in found]


def listed(run_id: str, question: str, status: str, created: Any, updated: Any, owned: bool) -> StoredRun:
    try:
        created, updated = (datetime.fromtimestamp(float(each), UTC) for each in (created, updated))
    except (TypeError, ValueError, OverflowError):
        raise JournalError(
            f"run {run_id!r} is damaged, evicted or deleted: its times cannot be read"
        ) from None
    return StoredRun(
        run_id=run_id,
        question=question,
        status="interrupted" if status == "running" and not owned else status,
        created=created,
        updated=updated,
    )


def age_in_seconds(older_than: timedelta) -> float:
    require_instance("older_than", older_than, timedelta)
    if older_than < timedelta(0):
        raise ValueError(f"older_than must not be negative, and is {older_than}")
    return older_than.total_seconds()


def unknown(place: str, run_id: str) -> UnknownRun:
    return UnknownRun(f"there is no run {run_id!r} in {place}")


def busy(run_id: str) -> RunBusy:
    return RunBusy(f"run {run_id!r} is being worked on by another owner")


def lost(run_id: str) -> RunBusy:
    return RunBusy(f"the lease on run {run_id!r} was lost: the run has another owner now, or is gone")


def newer(place: str, found: object) -> JournalError:
    return JournalError(
        f"{place} has format {found}, newer than the format {FORMAT} that this fanjoin reads; upgrade fanjoin"
    )
