"""The chain of waits and work that set a run's length."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from fanjoin.bench.traces.causes import steps_of
from fanjoin.bench.traces.spans import CLOCK_TOLERANCE, Span, last_of
from fanjoin.kernel.prefetch.showing import is_shown
from fanjoin.kernel.records import ModelCall, Task

Phase = Literal["first-token", "planning", "inputs", "limit", "running", "other"]
"""A "limit" is any wait but for inputs: quotas, guards, granted approvals, `max_runs` and backoffs.

A trace has only the sum of a call's backoffs, so they are put before its work.
"""


@dataclass(frozen=True, slots=True)
class Segment:
    """A stretch of time that one span spent in one phase."""

    span: Span
    phase: Phase
    begin: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.begin


def phases(span: Span, begin: float = 0, end: float = float("inf")) -> list[Segment]:
    """What the span did between two moments. A trace does not say when backoffs fell, so they come first."""
    working = span.started + span.queued
    parts: list[tuple[Phase, float, float]] = [
        ("inputs", span.planned, span.ready),
        ("limit", span.ready, working),
    ]
    if isinstance(span.record, ModelCall):
        parts += ("first-token", working, span.first_token), ("planning", span.first_token, span.ended)
    else:
        parts.append(("running" if isinstance(span.record, Task) else "other", working, span.ended))
    cut = (Segment(span, phase, max(first, begin), min(last, end)) for phase, first, last in parts)
    return [segment for segment in cut if segment.seconds > 0]


def critical_path(root: Span) -> list[Segment]:
    """In order, and without a gap from the run's beginning to its end."""
    path, later = _in_order(_back_through(root, 0, root.ended)), list[Segment]()
    guesses = [each for each in root.guesses if not each.cut_short]
    # Where the path waited for a guess, it leaves the planner's steps for whatever set that guess off.
    while awaited := [each for each in guesses if _waits_for(path, each)]:
        span: Span | None = last_of(awaited)
        moment = max(each.ended for each in awaited)
        later += (replace(each, begin=max(each.begin, moment)) for each in path if each.end > moment)
        while span is not None and span in guesses:
            guesses.remove(span)
            later += (*phases(span), *phases(root, span.ended, moment))
            moment = span.planned
            span = _source_of(span, [*filter(_is_own_call, root.walk()), *guesses])
        path = _in_order(_back_through(root, 0, moment, span.path) if span else phases(root, 0, moment))
    return _in_order([*path, *later])


def _in_order(segments: Iterable[Segment]) -> list[Segment]:
    return sorted(segments, key=lambda segment: segment.begin)


def _is_own_call(span: Span) -> bool:
    """A read that was shown only repeats its guess."""
    return isinstance(span.record, Task) and span.ran and not span.items and not is_shown(span.record)


def _source_of(guess: Span, calls: Iterable[Span]) -> Span | None:
    """The call whose result suggested it, if any. A trace does not say, so it is one that had just ended."""
    ended = [each for each in calls if 0 <= guess.planned - each.ended <= CLOCK_TOLERANCE]
    return last_of(ended) if ended else None


def _waits_for(path: list[Segment], guess: Span) -> bool:
    """Whether its end ended a task that took it, or a pause before a model call, as with `show=True`."""
    index = bisect_left(path, guess.ended, key=lambda segment: segment.end)
    if index == len(path) or path[index].begin >= guess.ended:
        return False
    if path[index].phase != "other":
        return path[index].span.guess is guess
    call = next((each for each in path[index:] if each.phase != "other"), None)
    if call is None or not isinstance(call.span.record, ModelCall):
        return False
    return call.begin - guess.ended <= CLOCK_TOLERANCE


def _back_through(parent: Span, begin: float, moment: float, goal: str = "") -> Iterator[Segment]:
    """From the span with the path `goal`, if that is within `parent`, or else from its end."""
    causes: dict[Span, Span | None] = {}
    cause = None
    for step in steps_of(parent):  # one that waited for nothing new has the cause of the one before
        causes[step.span] = cause = step.writer or (last_of(step.after) if step.after else cause)

    last = causes.pop(parent)
    span = next((each for each in parent.members if f"{goal}/".startswith(f"{each.path}/")), last)
    while span is not None and span in causes:
        ended = max(min(span.ended, moment), begin)
        yield from phases(parent, ended, moment)
        cause, freed = causes.pop(span), span.released
        if span.needs and (need := last_of(span.needs)).ended > freed:
            cause, freed = need, need.ended
        moment = max(min(freed, ended), begin)
        if span.line and moment < span.planned:  # its line had yet to work out that it is needed
            yield from phases(span.line, moment, min(span.planned, ended))
        yield from _back_through(span, moment, ended, goal) if span.children else phases(span, moment, ended)
        span = cause
    yield from phases(parent, begin, moment)
