"""Comparisons with the conditions that they were made under, worded for a terminal or a page."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fanjoin.bench.comparison.estimates import NEVER
from fanjoin.bench.comparison.results import WITH_PREFETCHER, Comparison, Speedup, Summary
from fanjoin.kernel.values.previews import shorten

REPORT_VERSION = 1

_MOST_REASONS = 3
_MAX_REASON_CHARS = 200

HEADINGS = (
    *("Planner", "Failed", "p50", "p95", "1st token", "Calls", "Tokens in", "Out", "Cost", "Right"),
    "Tool faults",
)

_ASSUMED = {
    "first_token": "the first token after a median of {first_token:g} s (sigma {first_token_sigma:g})",
    "tokens_per_second": "{tokens_per_second:g} tokens a second, of {chars_per_token} characters",
    "answer_tokens": "answers of {answer_tokens} tokens and thoughts of {thought_tokens}",
    "tool_time": "tools that take a median of {tool_time:g} s (sigma {tool_sigma:g})",
}


class Section(NamedTuple):
    """The comparison on one workload or file of questions."""

    name: str
    description: str
    comparison: Comparison


@dataclass(frozen=True, kw_only=True)
class Report:
    """The output of `fanjoin compare`: its sections, and the conditions of measurement."""

    model: str | None
    """`None` if it was simulated."""
    assumptions: dict[str, float]
    """The parameters of whatever was simulated."""
    sections: list[Section] = field(default_factory=list)

    @property
    def json(self) -> dict[str, Any]:
        return {
            "version": REPORT_VERSION,
            "simulated": bool(self.assumptions),
            "model": self.model or "simulated",
            "assumptions": self.assumptions,
            "workloads": [
                {"name": name, "description": description, **comparison.report}
                for name, description, comparison in self.sections
            ],
        }

    @property
    def conditions(self) -> str:
        if not self.assumptions:
            return f"Measured on {self.model}."
        assumed = "; ".join(text for name, text in _ASSUMED.items() if name in self.assumptions)
        what = (
            f"Measured on {self.model}, with simulated tools" if self.model else "Simulated model and tools"
        )
        return f"{what}. Assumed: {assumed.format(**self.assumptions)}."

    @property
    def notes(self) -> Iterator[str]:
        summaries = [each for section in self.sections for each in section.comparison.planners.values()]
        yield (
            "1st token is the median time until the answer begins. Model calls, tokens and cost are a run's "
            "mean. A speed-up is the median over the questions, with its confidence interval. Tool "
            "faults are the tool calls that failed or were rejected, out of those of all runs."
        )
        if any(trial.turn > 1 for section in self.sections for trial in section.comparison.trials):
            yield "Each turn of a conversation is a run, but a speed-up compares whole conversations."
        if prefetch := next((each.prefetch for each in summaries if each.prefetch), False):
            mode = "shows likely reads to" if prefetch == "show" else "hides its guesses from"
            yield (
                f"A planner marked {WITH_PREFETCHER} has a prefetcher of its own, which {mode} the model. "
                "It starts each set of questions and each repeat untrained, and learns as it goes, so the "
                "figures include its cold start."
            )
        if any(each.failed for each in summaries):
            yield "A run that failed counts as wrong, and as slower than any that finished."
        if any(each.tokens_estimated for each in summaries):
            yield "~ marks tokens that were in part counted from the text, as the provider reported none."
        if any(each.cost is None and each.input_tokens for each in summaries):
            yield "For the cost, give --price."


def summary_row(name: str, summary: Summary) -> list[str]:
    about = "~" * summary.tokens_estimated
    return [
        name,
        f"{summary.failed}/{summary.runs}",
        *map(seconds, (summary.p50, summary.p95, summary.first_token_p50)),
        f"{summary.model_calls:.1f}",
        f"{about}{summary.input_tokens:,.0f}",
        f"{about}{summary.output_tokens:,.0f}",
        "unknown" if summary.cost is None else f"{about}{summary.cost:.6f}",
        "-" if summary.accuracy is None else _percent(summary.accuracy),
        f"{summary.failed_calls + summary.rejected_calls}/{summary.tool_calls}",
    ]


def guesses(comparison: Comparison) -> Iterator[str]:
    """What each prefetcher started, and what that cost the tools."""
    for name, each in comparison.planners.items():
        if each.prefetch and not each.guesses_started:
            yield f"Guesses under {name}: none. It needs more questions that lead to the same kind of read."
        elif each.prefetch:
            made = each.tool_calls + each.guesses_unused
            shown = f" ({each.guesses_shown} shown)" * (each.prefetch == "show")
            yield (
                f"Guesses under {name}: {each.guesses_started} started, {each.guesses_used} used{shown}, "
                f"{each.guesses_unused} unused. Extra tool calls: {each.extra_tool_calls} "
                f"({made}, against {made - each.extra_tool_calls} without a prefetcher)"
            )


def faults(comparison: Comparison) -> Iterator[str]:
    """Why runs failed, why tool calls did, and which marks are in doubt."""
    for name, summary in comparison.planners.items():
        for reason, count in _commonest(summary.failures):
            yield f"{count} failed under {name}: {reason}"
    for name, summary in comparison.planners.items():
        if summary.call_faults:
            reasons = "; ".join(f"{reason} ({count})" for reason, count in _commonest(summary.call_faults))
            yield (
                f"Tool calls under {name}: {summary.failed_calls} failed and {summary.rejected_calls} "
                f"rejected, of {summary.tool_calls}. {reasons}"
            )
    if unclear := comparison.ambiguities:
        more = f"; and {len(unclear) - _MOST_REASONS} more, which --json lists" * (
            len(unclear) > _MOST_REASONS
        )
        yield (
            f"Ambiguous numbers, marked right in either reading: {'; '.join(unclear[:_MOST_REASONS])}{more}. "
            "To settle an expected one, write it like 1234, 1.234e0 or -5."
        )


def seconds(time: float) -> str:
    return "failed" if time == NEVER else f"{time:.2f} s"


def times(speedup: Speedup) -> str:
    """Such as "2.10x (95%: 1.98 to 2.31)"."""
    if speedup.median is None:
        return "unknown (no question finished under both)"
    if speedup.meaningless:
        return "meaningless (too many runs had only failed or rejected tool calls)"
    if speedup.median == NEVER:
        cause = f"{speedup.over} failed too often" if speedup.failed else f"{speedup.planner} took no time"
        return f"unknown ({cause})"
    failed = f"; {speedup.failed} with a failure" * bool(speedup.failed)
    failed += f"; {speedup.with_call_faults} with tool faults" * bool(speedup.with_call_faults)
    if speedup.high is None:
        return f"{speedup.median:.2f}x (one question, so no interval{failed})"
    high = "or more" if speedup.high == NEVER else f"to {speedup.high:.2f}"
    return f"{speedup.median:.2f}x ({speedup.confidence:.0%}: {speedup.low:.2f} {high}{failed})"


def _commonest(reasons: dict[str, int]) -> list[tuple[str, int]]:
    return [(shorten(reason, _MAX_REASON_CHARS), count) for reason, count in reasons.items()][:_MOST_REASONS]


def _percent(share: float) -> str:
    return f"{share:.1%}".replace(".0%", "%")
