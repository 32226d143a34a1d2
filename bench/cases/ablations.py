"""What each part of the compiler adds on the simulated workloads, in virtual time."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from fanjoin.bench.cases.support.load import Table
from fanjoin.bench.comparison.report import times
from fanjoin.bench.comparison.results import Speedup, Summary, Trial
from fanjoin.bench.comparison.running import compare
from fanjoin.bench.simulation.provider import Latency
from fanjoin.bench.simulation.solver import Habits
from fanjoin.bench.simulation.virtual_time import in_virtual_time
from fanjoin.bench.simulation.workload import Workload
from fanjoin.planners.compiler.compiler import Compiler

QUESTIONS = 300

_ALL_AT_THE_END = Latency(tokens_per_chunk=10_000)


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The features that are switched on for one measurement."""

    streaming: bool = True
    hedge: bool = False
    habits: Habits | None = None


class Ablation(NamedTuple):
    """Two setups that differ in one feature, and the workloads to compare them on."""

    without: Setup
    with_it: Setup
    workloads: tuple[str, ...]


_USUAL, _REPLANS = Setup(), Habits(each=False)

ABLATIONS = {
    "Streaming": Ablation(
        Setup(streaming=False), _USUAL, ("two-lookups", "eight-lookups", "arithmetic", "chain")
    ),
    "`finish`": Ablation(_USUAL, Setup(habits=Habits(finish=True)), ("arithmetic", "chain")),
    "One-call replans": Ablation(
        Setup(habits=replace(_REPLANS, one_call_replans=False)), Setup(habits=_REPLANS), ("fan-out",)
    ),
    "`each`, over a replan": Ablation(Setup(habits=_REPLANS), _USUAL, ("fan-out",)),
    "Hedging": Ablation(_USUAL, Setup(hedge=True), ("eight-lookups", "chain")),
}


@cache
def measure(name: str, setup: Setup, questions: int = QUESTIONS) -> list[Trial]:
    latency = Latency() if setup.streaming else _ALL_AT_THE_END
    work = Workload(name, size=questions, latency=latency, habits=setup.habits, hedge=setup.hedge)
    model = work.provider.model(hedge=setup.hedge)
    running = compare(work.questions, model=model, tools=work.tools, planners={"compiler": Compiler()})
    return in_virtual_time(running).trials


def report() -> Table:
    table = [["Part", "Workload", "p50", "p95", "Requests", "Speed-up"]]
    for part, (without, with_it, workloads) in ABLATIONS.items():
        for name in workloads:
            before, after = measure(name, without), measure(name, with_it)
            was, now = Summary.of(before), Summary.of(after)
            table.append(
                [
                    part,
                    name,
                    f"{was.p50:.2f} to {now.p50:.2f} s",
                    f"{was.p95:.2f} to {now.p95:.2f} s",
                    f"{_requests(before):.1f} to {_requests(after):.1f}",
                    times(Speedup.of(after, over=before)),
                ]
            )
    return table


def _requests(trials: list[Trial]) -> float:
    """To the model and the tools, for a run, with hedges."""
    tasks = [call for trial in trials for task in trial.result.tasks for call in task.items or [task]]
    asked = sum(call["attempts"] for trial in trials for call in trial.result.trace["model_calls"])
    return float(asked + sum(task.attempts for task in tasks)) / len(trials)
