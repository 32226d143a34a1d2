"""`fanjoin worker`: work on the runs of a Temporal task queue."""

import asyncio
import logging
import os
import signal
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fanjoin import Kernel
from fanjoin.adapters.temporal.protocol import TASK_QUEUE
from fanjoin.adapters.temporal.worker import GRACE_SECONDS, MAX_RUNS, temporal_worker
from fanjoin.cli.options import journals, toolkits
from fanjoin.cli.terminal import display
from fanjoin.cli.terminal.exits import BAD_INPUT, NOT_FINISHED, stop

if TYPE_CHECKING:
    from temporalio.worker import Worker

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Unreachable(Exception):
    """A failure to connect to Temporal, or to work with it."""


def worker(
    source: Annotated[
        str,
        typer.Argument(
            metavar="AGENT",
            show_default=False,
            help="A .py file or a module that has a `kernel`, and perhaps `options(run_id)`.",
        ),
    ],
    address: Annotated[
        str,
        typer.Option(metavar="HOST:PORT", envvar="TEMPORAL_ADDRESS", show_default=False, help="Temporal's."),
    ],
    journal: Annotated[
        str | None,
        typer.Option(
            metavar="PATH|URL",
            show_default=journals.VARIABLE,
            help="For a kernel that has no journal: a SQLite file, or a Postgres or Redis URL.",
        ),
    ] = None,
    namespace: Annotated[str, typer.Option(envvar="TEMPORAL_NAMESPACE")] = "default",
    task_queue: str = TASK_QUEUE,
    max_runs: Annotated[int, typer.Option(min=1, help="The most runs that it takes at once.")] = MAX_RUNS,
    grace_seconds: Annotated[
        float, typer.Option(min=0, help="How long runs may go on after Ctrl-C or SIGTERM.")
    ] = GRACE_SECONDS,
) -> None:
    """Work on the runs that are submitted through Temporal, until stopped."""
    try:
        from temporalio.client import Client
    except ImportError as error:
        stop(f'a worker needs the "temporal" extra, fanjoin[temporal] ({error})', BAD_INPUT)
    kernel, options = _load(source)
    _give_journal(kernel, journal, source)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")

    async def serve() -> None:
        async with kernel:
            await journals.check(kernel.journal)  # or a broken one would use up the attempts of runs
            key = os.environ.get("TEMPORAL_API_KEY") or None
            try:
                client = await Client.connect(address, namespace=namespace, api_key=key, tls=bool(key))
                settings: dict[str, Any] = {"max_runs": max_runs, "grace_seconds": grace_seconds}
                await _until_stopped(
                    temporal_worker(client, kernel, task_queue=task_queue, options=options, **settings)
                )
            except (RuntimeError, ValueError) as error:  # all that the SDK's core raises
                raise _Unreachable(error) from error

    with journals.errors_as_exits():
        try:
            asyncio.run(serve())
        except _Unreachable as error:
            stop(f"cannot work with Temporal at {address}: {error}", NOT_FINISHED)


def _load(source: str) -> tuple[Kernel, Any]:
    try:
        with toolkits.loading("the agent", source) as module:
            kernel, options = getattr(module, "kernel", None), getattr(module, "options", None)
    except toolkits.BadToolkit as error:
        stop(str(error), BAD_INPUT)
    if not isinstance(kernel, Kernel):
        stop(f"{source} must define kernel = Kernel(...)", BAD_INPUT)
    if options is not None and not callable(options):
        stop(f"`options` in {source} must be a function of a run's id", BAD_INPUT)
    return kernel, options


def _give_journal(kernel: Kernel, place: str | None, source: str) -> None:
    """The agent's own journal comes before the environment's, but must not contradict the option."""
    if kernel.journal is None:
        if not (place := place or os.environ.get(journals.VARIABLE)):
            stop(f"give --journal, or {source} must define kernel = Kernel(..., journal=...)", BAD_INPUT)
        kernel._use_journal(journals.choose(place))
    elif place and repr(journals.choose(place)) != repr(kernel.journal):
        stop(f"--journal is not the {type(kernel.journal).__name__} that {source} has already", BAD_INPUT)


async def _until_stopped(worker: "Worker") -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    def begin_to_stop(*_: object) -> None:
        loop.call_soon_threadsafe(stopping.set)
        for each in _STOP_SIGNALS:
            # A second signal ends the process at once, which is safe for the journal.
            signal.signal(each, signal.SIG_DFL)

    for each in _STOP_SIGNALS:
        signal.signal(each, begin_to_stop)
    async with worker:
        display.tell(f"working on the task queue {worker.task_queue!r}")
        await stopping.wait()
        display.tell("stopping")
