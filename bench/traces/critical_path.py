"""The chain of waits and work that set a run's length."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from fanjoin.bench.traces.causes import steps_of
from fanjoin.bench.traces.spans import Span, last_of
from fanjoin.kernel.records import ModelCall, Task

Phase = Literal["first-token", "planning", "inputs", "limit", "running", "other"]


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
    return sorted(_back_through(root, 0, root.ended), key=lambda segment: segment.begin)


def _back_through(parent: Span, begin: float, moment: float) -> Iterator[Segment]:
    causes: dict[Span, Span | None] = {}
    cause = None
    for step in steps_of(parent):  # one that waited for nothing new has the cause of the one before
        causes[step.span] = cause = step.writer or (last_of(step.after) if step.after else cause)

    span = causes.pop(parent)
    while span is not None and span in causes:
        ended = max(min(span.ended, moment), begin)
        yield from phases(parent, ended, moment)
        cause, freed = causes.pop(span), span.released
        if span.needs and (need := last_of(span.needs)).ended > freed:
            cause, freed = need, need.ended
        moment = max(min(freed, ended), begin)
        if span.line and moment < span.planned:  # its line had yet to work out that it is needed
            yield from phases(span.line, moment, min(span.planned, ended))
        yield from _back_through(span, moment, ended) if span.children else phases(span, moment, ended)
        span = cause
    yield from phases(parent, begin, moment)
