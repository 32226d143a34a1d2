"""Going through the jobs behind a progress bar, and keeping what they give even if they are cut short."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fanjoin.bench.comparison.calls import calls_of
from fanjoin.bench.comparison.report import Report, Section
from fanjoin.bench.comparison.results import Comparison, Prefetch, Trial
from fanjoin.bench.comparison.running import compare, entrants_of
from fanjoin.cli.compare.jobs import Job
from fanjoin.cli.compare.output import save_trace
from fanjoin.cli.terminal import display
from fanjoin.cli.terminal.waterfall import one_line
from fanjoin.kernel.models.model import Model
from fanjoin.kernel.models.price import Price
from fanjoin.kernel.run import Planner


class CompareProgress:
    """The driver of a comparison, which runs the jobs, shows progress and fills in the report."""

    def __init__(
        self,
        report: Report,
        jobs: Sequence[Job],
        planners: Mapping[str, Planner],
        *,
        prefetch: Prefetch,
        repeats: int,
        price: Price | None,
        traces: Path | None,
    ) -> None:
        self._report, self._jobs, self._planners = report, jobs, planners
        self._repeats, self._price, self._traces = repeats, price, traces
        self._prefetch, self._runs_of_question = prefetch, len(entrants_of(planners, prefetch))
        self._failed = 0
        self._has_call_faults = False
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        runs = sum(len(job.questions) for job in jobs) * self._runs_of_question * repeats
        self._bar = self._progress.add_task("starting", total=runs)

    async def run(self, serving: AbstractAsyncContextManager[Model | None], **options: Any) -> None:
        """Adds a section to the report for each job. `options` are for `compare`."""
        async with serving as real_model:
            with self._progress:
                for job in self._jobs:
                    model = real_model or job.simulated_model
                    assert model is not None
                    model.price = self._price or model.price
                    await self._run_job(job, model, options)

    async def _run_job(self, job: Job, model: Model, options: dict[str, Any]) -> None:
        trials: list[Trial] = []

        def record(trial: Trial) -> None:
            trials.append(trial)
            if self._traces is not None:
                save_trace(self._traces, job.name, trial)
            self._advance(job, trial)

        try:
            await compare(
                job.questions,
                model=model,
                tools=job.toolkit.tools,
                planners=self._planners,
                prefetch=self._prefetch,
                repeats=self._repeats,
                context=job.context,
                on_trial=record,
                **options,
            )
        finally:
            if paired := trials[: len(trials) - len(trials) % self._runs_of_question]:
                self._report.sections.append(Section(job.name, job.description, Comparison.of(paired)))

    def _advance(self, job: Job, trial: Trial) -> None:
        self._failed += not trial.finished
        if self._failed == 1 and not trial.finished:  # a wrong key should not take an hour to find out
            display.tell(
                f"a first run has failed ({trial.planner}), and the rest go on: {trial.result.reason}"
            )
        faults = [call for call in calls_of(trial.result.tasks) if call.is_fault]
        if faults and not self._has_call_faults:
            self._has_call_faults = True
            display.tell(f"a first tool call went wrong ({trial.planner}), and the runs go on: {faults[0]}")
        label = one_line(job.name) + f", {self._failed} failed" * bool(self._failed)
        self._progress.update(self._bar, description=label, advance=1)
