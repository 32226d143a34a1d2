"""`temporal_worker`: a worker that runs a task queue's runs on a kernel."""

from datetime import timedelta
from typing import TYPE_CHECKING

from fanjoin.adapters.temporal.protocol import TASK_QUEUE, Options
from fanjoin.dispatch.checks import require_amount, require_count, require_instance
from fanjoin.kernel.kernel import Kernel

if TYPE_CHECKING:
    from temporalio.client import Client
    from temporalio.worker import Worker

MAX_RUNS, GRACE_SECONDS = 100, 30


def temporal_worker(
    client: "Client",
    kernel: Kernel,
    *,
    task_queue: str = TASK_QUEUE,
    options: Options | None = None,
    max_runs: int = MAX_RUNS,
    grace_seconds: float = GRACE_SECONDS,
) -> "Worker":
    """Temporal's own worker, for `async with` or `await worker.run()`. Stop it before closing the kernel.

    Args:
        kernel: With the journal that the runs were submitted to.
        options: `options(run_id)` gives what `kernel.resume` takes again, such as `{"context": ...}`.
        max_runs: The most runs that it takes at once. Paused ones do not count.
        grace_seconds: How long it lets runs go on when it is stopped. Then they pass to another worker.
    """
    try:
        from temporalio.worker import Worker

        from fanjoin.adapters.temporal.activity import RunActivity
        from fanjoin.adapters.temporal.workflow import RunWorkflow
    except ImportError as error:
        raise ImportError(f'this needs the "temporal" extra, fanjoin[temporal] ({error})') from error
    require_instance("kernel", kernel, Kernel)
    require_count("max_runs", max_runs, least=1)
    require_amount("grace_seconds", grace_seconds)
    if kernel.journal is None:
        raise ValueError("a worker's kernel needs a journal=, and the one that its runs are submitted to")
    if options is not None and not callable(options):
        raise TypeError("options must be a function of a run's id")
    return Worker(
        client,
        task_queue=task_queue,
        workflows=[RunWorkflow],
        activities=[RunActivity(client, kernel, kernel.journal, options).work],
        max_concurrent_activities=max_runs,
        graceful_shutdown_timeout=timedelta(seconds=grace_seconds),
        # The activity paces its own heartbeats. The SDK would hold them back until close to their timeout.
        max_heartbeat_throttle_interval=timedelta(seconds=0.5),
        # A workflow that a dead worker had cached waits this long for it. Histories are cheap to replay.
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
    )
