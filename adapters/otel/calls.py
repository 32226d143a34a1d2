"""A run's tasks and model calls, followed from ready to ended.

A span's parent is the span that is current where its call starts, and a call's span is current in its own
code. So the spans of planners, tools and HTTP clients nest with ours.
"""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer

from fanjoin.adapters.otel import attributes
from fanjoin.adapters.otel.attributes import Attributes, Record
from fanjoin.adapters.otel.instruments import Instruments
from fanjoin.kernel.models.model import Request
from fanjoin.kernel.prefetch.showing import is_shown
from fanjoin.kernel.records import GuessedRead, ModelCall, Task, Usage


@dataclass(slots=True)
class _Call:
    """A task or model call that has not ended, with its span and how the gauges count it."""

    record: Record
    request: Request | None = None
    span: Span | None = None
    running_attempts: int = 0
    counted_as_waiting: Attributes | None = None
    failed_at: int | None = None
    before_resuming: ModelCall | None = None


class Calls:
    """The spans and gauges of one run's tasks and model calls."""

    def __init__(self, tracer: Tracer, instruments: Instruments, run_span: Span, *, content: bool) -> None:
        self._tracer, self._instruments, self._run_span, self._content = (
            tracer,
            instruments,
            run_span,
            content,
        )
        self._open: dict[str, _Call] = {}
        self._guesses: dict[str, GuessedRead] = {}
        """Those that have started and are not yet counted. No event tells that one has been used."""
        self.usages: list[Usage] = []
        self.guess_outcomes = Counter[str]()

    def changed(self, record: Record) -> None:
        call = self._call_of(record)
        if record.replayed:
            self._forget(call)
            return
        if isinstance(record, GuessedRead) and record.started is not None:
            self._guesses[record.path] = record
        self._start_span(call)
        self._count_waiting(call)
        if isinstance(record, ModelCall) and record.state == "failed":
            call.failed_at = time.time_ns()  # its planner may yet start it again, within the same span
        elif record.state != "pending":
            self._end(call)

    def asked(self, record: ModelCall, request: Request) -> None:
        call = self._call_of(record)
        if call.request is None and record.started is not None:
            call.before_resuming = replace(record)
        call.request, call.failed_at = request, None
        self._count_waiting(call)

    @contextmanager
    def within(self, path: str) -> Iterator[None]:
        if (call := self._open.get(path)) is None:  # the run is being suspended, and reports no more
            yield
            return
        labels = self._instruments.labels_of(call.record)
        self._start_span(call)
        self._count_work(call, 1, labels)
        outer = context.attach(trace.set_span_in_context(call.span or self._run_span))
        try:
            yield
        finally:
            context.detach(outer)
            self._count_work(call, -1, labels)

    def end_all(self) -> None:
        for call in reversed(list(self._open.values())):
            if isinstance(call.record, Task):  # a pause has stopped it, which is not its outcome
                call.record = replace(call.record, state="pending", error=None, ended=None)
            self._end(call)
        for guess in list(self._guesses.values()):
            self._count_guess(guess, "unused" if guess.used_by is None else "used")

    def _call_of(self, record: Record) -> _Call:
        call = self._open.get(record.path) or self._open.setdefault(record.path, _Call(record))
        call.record = record
        return call

    def _start_span(self, call: _Call) -> None:
        if call.record.started is not None:
            self._span_of(call)

    def _span_of(self, call: _Call) -> Span:
        if call.span is None:
            record = call.record
            kind = SpanKind.INTERNAL if isinstance(record, Task) else SpanKind.CLIENT
            name, labels = attributes.span_name(record), attributes.labels(record)
            call.span = self._tracer.start_span(name, self._parent_of(record), kind, labels)
        return call.span

    def _parent_of(self, record: Record) -> Context | None:
        """The span of an item's line, the run's for a guess, or else `None` for the current span.

        A line runs no code of its own, so its span is never the current one. In a long loop, the first
        items start before their line counts as started.
        """
        if isinstance(record, GuessedRead):
            return trace.set_span_in_context(self._run_span)
        path, _, key = record.path.rpartition("/")
        if key[:1].isdigit() and (line := self._open.get(path)):
            return trace.set_span_in_context(self._span_of(line))
        return None

    def _count_work(self, call: _Call, change: int, labels: Attributes) -> None:
        call.running_attempts += change
        self._instruments.working.add(change, labels)
        self._count_waiting(call)

    def _count_waiting(self, call: _Call) -> None:
        record = call.record
        waits = (
            record.path in self._open
            and record.state == "pending"
            and record.ready is not None
            and not (call.running_attempts or attributes.is_delegated(record))
        )
        if waits and call.counted_as_waiting is None:
            call.counted_as_waiting = self._instruments.labels_of(record)
            call.counted_as_waiting.pop("gen_ai.provider.name", None)  # not known until the first request
            self._instruments.waiting.add(1, call.counted_as_waiting)
        elif not waits and call.counted_as_waiting is not None:
            self._instruments.waiting.add(-1, call.counted_as_waiting)
            call.counted_as_waiting = None

    def _guess_behind(self, task: Task) -> GuessedRead | None:
        for guess in self._guesses.values():
            if guess.used_by == task.path:
                return guess
        return None

    def _count_guess(self, guess: GuessedRead, outcome: str) -> None:
        del self._guesses[guess.path]
        self.guess_outcomes[outcome] += 1
        self._instruments.count_guess(guess, outcome)

    def _forget(self, call: _Call) -> None:
        del self._open[call.record.path]
        self._count_waiting(call)

    def _end(self, call: _Call) -> None:
        self._forget(call)
        record, span = call.record, call.span
        if isinstance(record, ModelCall) and span is not None:
            record = _since(call.before_resuming, record)
            self.usages.append(record.usage)
        if isinstance(record, Task) and (guess := self._guess_behind(record)):
            # The tool ran once, and that has been measured as the guess.
            self._count_guess(guess, "shown" if is_shown(record) else "used")
            if span is not None:
                span.set_attribute("fanjoin.served_by", guess.path)
        else:
            self._instruments.measure(record)
        if not (span or self._run_span).is_recording():
            return
        facts = attributes.facts(record, call.request)
        reason = attributes.text_of(record.error) if self._content and record.error else None
        if span is None:
            if reason:
                facts["fanjoin.error"] = reason
            self._run_span.add_event("fanjoin.not_started", facts, call.failed_at)
            return
        span.update_name(attributes.span_name(record))  # a fallback may have taken over
        span.set_attributes(facts)
        if self._content:
            span.set_attributes(attributes.content(record, call.request))
        if "error.type" in facts and not isinstance(record, GuessedRead):  # a wrong guess harms no run
            span.set_status(StatusCode.ERROR, reason)
        span.end(call.failed_at)


def _since(earlier: ModelCall | None, call: ModelCall) -> ModelCall:
    """The call without the attempts and usage from before a resume, which were reported then."""
    if earlier is None:
        return call
    counts = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens")
    added = {name: getattr(call.usage, name) - getattr(earlier.usage, name) for name in counts}
    cost = call.usage.cost and call.usage.cost - (earlier.usage.cost or 0)
    return replace(
        call, attempts=call.attempts - earlier.attempts, usage=replace(call.usage, cost=cost, **added)
    )
