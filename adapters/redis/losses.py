"""How the journal finds out that Redis has lost what it acknowledged.

A loss is certain when Redis lacks an entry that this process has seen. So each call on a run names the last
one seen. If it is missing, and pruning does not explain that, the run is marked as lost for every process.

A loss is possible when the server is not the one that last wrote the run. So each write records the server's
id, which `INFO` gives. Where that is withheld, the id is a marker: the digest of a random script, loaded
once. Redis 7 neither saves nor replicates its script cache, so the marker is gone after a restart.
"""

from collections import OrderedDict
from contextlib import suppress

from fanjoin.kernel.journal.store import JournalError

_REMEMBERED_RUNS = 10_000

_IF_LOST = "Check which of its calls took effect, and use a new id. Pruning unfinished runs frees this one"
_MAY_BE_LOST = "may have lost its last entries, so resuming it could repeat a side effect"
_NOT_SYNCED = (
    "CONFIG does not show that it synced every write (appendonly yes, appendfsync always,"
    " no-appendfsync-on-rewrite no)"
)
_IF_KEPT = "If nothing was lost, pass trust_restarts=True"

EXPLANATIONS = {
    b"lost": f"is lost: Redis no longer holds all that was written, as after a restart or flush. {_IF_LOST}",
    b"vanished": f"is lost: it was evicted or deleted. {_IF_LOST}",
    b"restarted": f"{_MAY_BE_LOST}: Redis has restarted since, and {_NOT_SYNCED}. {_IF_KEPT}",
    b"failed over": f"{_MAY_BE_LOST}: a replica has taken over since, and may have lagged. {_IF_KEPT}",
    b"unidentified": (
        f"{_MAY_BE_LOST}: without INFO, it is not known whether Redis has restarted since, and {_NOT_SYNCED}."
        f" {_IF_KEPT}. For later runs, allow INFO"
    ),
}
"""What to say of a run, by the script's verdict."""


class RunLost(JournalError):
    """The error of a run that Redis has lost, or may have.

    A plain `JournalError` is taken for an outage, and retried. Retrying cannot mend this one.
    """


class LastSeen:
    """The last entry seen of each of the runs used most recently."""

    def __init__(self) -> None:
        self._runs = OrderedDict[str, tuple[float, int, int]]()

    def record(self, run_id: str, updated: float, number: int, checksum: int) -> None:
        seen = (updated, number, checksum)
        self._runs[run_id] = max(seen, self._runs.get(run_id, seen))  # a slow read may end after a write
        with suppress(KeyError):  # another thread has just dropped it
            self._runs.move_to_end(run_id)
        if len(self._runs) > _REMEMBERED_RUNS:
            self._runs.popitem(last=False)

    def as_argument(self, run_id: str) -> str:
        return " ".join(map(str, self._runs.get(run_id, ())))
