"""What a comparison found. Times are seconds, and infinite where they rest on a run that failed."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, pairwise
from typing import Any, Literal, Self

from fanjoin.bench.comparison.calls import Call, calls_of
from fanjoin.bench.comparison.estimates import NEVER, interval_of_median, median_ratio, percentile, ratio
from fanjoin.bench.questions.marking import ambiguities
from fanjoin.bench.questions.question import Question
from fanjoin.kernel.prefetch.showing import is_shown
from fanjoin.kernel.trace.result import Result
from fanjoin.kernel.values.convert import to_text

Prefetch = bool | Literal["show"]
"""Whether there is a prefetcher, and whether it has `show=True`."""

WITH_PREFETCHER = "+prefetch"
"""Ends the name of a planner that runs with one."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One question through one planner."""

    planner: str
    prefetch: Prefetch = False
    number: int
    """The question's number, from 1."""
    turn: int = 1
    """Its place in its conversation, from 1."""
    repeat: int
    question: Question
    result: Result
    first_token: float
    """When the final answer began to stream."""
    right: bool | None
    """`None` if the right answer is not known."""

    @property
    def finished(self) -> bool:
        return self.result.status == "finished"

    @property
    def seconds(self) -> float:
        return self.result.seconds if self.finished else NEVER


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The statistics of one planner. Calls, tokens and cost are the means of all its runs."""

    runs: int
    failed: int
    p50: float
    p95: float
    first_token_p50: float
    model_calls: float
    input_tokens: float
    output_tokens: float
    tokens_estimated: bool
    cost: float | None
    accuracy: float | None
    failures: dict[str, int]
    """How often each reason ended a run."""
    tool_calls: int = 0
    """In all its runs together, with those that failed or were rejected."""
    failed_calls: int = 0
    rejected_calls: int = 0
    call_faults: dict[str, int] = field(default_factory=dict)
    """How often a tool call failed or was rejected for each reason."""
    prefetch: Prefetch = False
    guesses_started: int = 0
    guesses_used: int = 0
    guesses_shown: int = 0
    """These are among the used."""
    guesses_unused: int = 0
    """These are not among the `tool_calls`."""
    extra_tool_calls: int = 0
    """How many more calls the tools got than without a prefetcher, unused guesses included."""

    @classmethod
    def of(cls, trials: Sequence[Trial]) -> Self:
        usages = [trial.result.usage for trial in trials]
        marks = [trial.right for trial in trials if trial.right is not None]
        failures = Counter(
            trial.result.reason or trial.result.status for trial in trials if not trial.finished
        )
        return cls(
            runs=len(trials),
            failed=failures.total(),
            p50=percentile((trial.seconds for trial in trials), 50),
            p95=percentile((trial.seconds for trial in trials), 95),
            first_token_p50=percentile((trial.first_token for trial in trials), 50),
            model_calls=statistics.fmean(usage.model_calls for usage in usages),
            input_tokens=statistics.fmean(usage.input_tokens for usage in usages),
            output_tokens=statistics.fmean(usage.output_tokens for usage in usages),
            tokens_estimated=any(usage.estimated for usage in usages),
            cost=_mean_cost(trials),
            accuracy=statistics.fmean(marks) if marks else None,
            failures=dict(failures.most_common()),
            prefetch=trials[0].prefetch,
            **_call_counts(trials),
        )


@dataclass(frozen=True, kw_only=True)
class Speedup:
    """The ratio by which `planner` is faster than `over` on the median question, with an interval.

    The turns of a conversation depend on each other, so it counts as one question, by their total time.
    """

    planner: str
    over: str
    questions: int
    failed: int
    """Pairs of runs of which one failed, or both."""
    median: float | None = None
    """`None` if the two never finished the same question."""
    low: float | None = None
    high: float | None = None
    confidence: float | None = None
    with_call_faults: int = 0
    """Pairs of runs in which a tool call failed or was rejected."""
    meaningless: bool = False
    """Whether a planner's calls all went wrong in at least half of the pairs that called tools."""

    @classmethod
    def of(cls, trials: Sequence[Trial], *, over: Sequence[Trial]) -> Self:
        pairs = list(zip(_conversations(over), _conversations(trials), strict=True))
        # The repeats of a question are alike, so together they are one observation.
        repeats = defaultdict(list)
        for before, after in pairs:
            repeats[after[0].number].append(ratio(_seconds(before), _seconds(after)))
        ratios = [median_ratio(each) for each in repeats.values()]
        failed = sum(not all(trial.finished for trial in before + after) for before, after in pairs)
        estimate = {}
        if failed < len(pairs):
            interval = interval_of_median(ratios)
            estimate = {"median": median_ratio(ratios), **(interval._asdict() if interval else {})}
        calls = [(_calls(before), _calls(after)) for before, after in pairs]
        stumped = sum(any(map(_came_to_nothing, pair)) for pair in calls)
        return cls(
            planner=trials[0].planner,
            over=over[0].planner,
            questions=len(ratios),
            failed=failed,
            with_call_faults=sum(any(call.is_fault for call in before + after) for before, after in calls),
            meaningless=stumped > 0 and 2 * stumped >= sum(map(any, calls)),
            **estimate,
        )


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `compare`: a summary of each planner, the speed-ups, and every run."""

    planners: dict[str, Summary]
    speedups: list[Speedup]
    """Of each planner over each before it, unless only that one has a prefetcher. Those with one are last."""
    trials: list[Trial] = field(repr=False)
    """In the order in which they ran."""

    @classmethod
    def of(cls, trials: Sequence[Trial]) -> Self:
        """Every planner must have had the same questions, in the same order."""
        by_planner = defaultdict(list)
        for trial in trials:
            by_planner[trial.planner].append(trial)
        summaries = {name: Summary.of(own) for name, own in by_planner.items()}
        for name, summary in summaries.items():
            if summary.prefetch and (plain := summaries.get(name.removesuffix(WITH_PREFETCHER))):
                extra = summary.tool_calls + summary.guesses_unused - plain.tool_calls
                summaries[name] = replace(summary, extra_tool_calls=extra)
        runs = list(by_planner.values())
        pairs = list(combinations((own for own in runs if not own[0].prefetch), 2))
        pairs += [(other, own) for at, own in enumerate(runs) if own[0].prefetch for other in runs[:at]]
        speedups = [Speedup.of(own, over=other) for other, own in pairs]
        return cls(planners=summaries, speedups=speedups, trials=list(trials))

    @property
    def ambiguities(self) -> list[str]:
        """The numbers, such as 1.234, that marking could read in two ways. Each names its question."""
        found = {
            (trial.number, phrase): None
            for trial in self.trials
            for phrase in ambiguities(trial.question, trial.result.answer if trial.right else None)
        }
        return [f"question {number}: {phrase}" for number, phrase in found]

    @property
    def report(self) -> dict[str, Any]:
        """All but the traces, in JSON's types. What is infinite is `None`."""
        return {
            "planners": {name: _finite(summary) for name, summary in self.planners.items()},
            "speedups": [_finite(speedup) for speedup in self.speedups],
            "runs": [_run_json(trial) for trial in self.trials],
            "ambiguities": self.ambiguities,
        }


def _conversations(trials: Sequence[Trial]) -> list[list[Trial]]:
    starts = [place for place, trial in enumerate(trials) if trial.turn == 1 or place == 0]
    return [list(trials[start:end]) for start, end in pairwise([*starts, len(trials)])]


def _seconds(trials: Sequence[Trial]) -> float:
    return sum(trial.seconds for trial in trials)


def _calls(trials: Sequence[Trial]) -> list[Call]:
    return [call for trial in trials for call in calls_of(trial.result.tasks)]


def _came_to_nothing(calls: Sequence[Call]) -> bool:
    return any(call.is_fault for call in calls) and not any(call.outcome == "done" for call in calls)


def _call_counts(trials: Sequence[Trial]) -> dict[str, Any]:
    calls = _calls(trials)
    guesses = [guess for trial in trials for guess in trial.result.trace.get("guesses", ())]
    unused = sum(guess["used_by"] is None for guess in guesses)
    return {
        "tool_calls": len(calls),
        "failed_calls": sum(call.outcome == "failed" for call in calls),
        "rejected_calls": sum(call.outcome == "rejected" for call in calls),
        "call_faults": dict(Counter(str(call) for call in calls if call.is_fault).most_common()),
        "guesses_started": len(guesses),
        "guesses_used": len(guesses) - unused,
        "guesses_shown": sum(is_shown(task) for trial in trials for task in trial.result.tasks),
        "guesses_unused": unused,
    }


def _mean_cost(trials: Sequence[Trial]) -> float | None:
    """A run's mean cost, summed by call: one refused call would leave its run's own total unknown."""
    usages = [call["usage"] for trial in trials for call in trial.result.trace["model_calls"]]
    costs = [usage["cost"] for usage in usages if usage["input_tokens"] or usage["output_tokens"]]
    return math.fsum(costs) / len(trials) if costs and None not in costs else None


def _finite(record: Summary | Speedup) -> dict[str, Any]:
    return {name: None if value == NEVER else value for name, value in vars(record).items()}


def _run_json(trial: Trial) -> dict[str, Any]:
    result = trial.result
    return {
        "planner": trial.planner,
        "number": trial.number,
        "turn": trial.turn,
        "repeat": trial.repeat,
        "question": trial.question.text,
        "status": result.status,
        "reason": result.reason,
        "seconds": result.seconds if trial.finished else None,
        "first_token": trial.first_token if trial.finished else None,
        "answer": to_text(result.answer) if trial.finished else None,
        "expected": trial.question.answer,
        "right": trial.right,
        "usage": result.trace["usage"],
        **_call_counts([trial]),
    }
