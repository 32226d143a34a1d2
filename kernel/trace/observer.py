"""The seam for telemetry: a view of a run's events that the host supplies."""

from contextlib import AbstractContextManager
from typing import Protocol

from fanjoin.kernel.models.model import Request
from fanjoin.kernel.records import ModelCall
from fanjoin.kernel.trace.events import Event


class Watch(Protocol):
    """An observer's view of one run. Nothing here may block or raise."""

    def take(self, event: Event) -> None:
        """Called as each event happens. Its record goes on changing, so copy what must be kept."""

    def asked(self, call: ModelCall, request: Request) -> None:
        """Called as each try of a model call begins to wait for its limits. Never for a replayed one."""

    def within(self, path: str) -> AbstractContextManager[object]:
        """Entered around a tool's own code or a request to a model, in the asyncio task that runs it."""

    def close(self, error: BaseException | None) -> None:
        """Called last. `error` is what ended the run, if it was cancelled or raised and so has no result."""


class Observer(Protocol):
    """A source of telemetry, for `Kernel(telemetry=...)`.

    If it has a method `labelled(priority, tenant)`, each run is watched by the observer that this gives.
    """

    def watch(self, run_id: str, planner: str, question: str) -> Watch:
        """Called as a run starts or resumes, in its caller's context. So is `close`, in the same task."""
