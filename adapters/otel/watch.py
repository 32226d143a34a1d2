"""One run's events, as spans and metrics."""

import asyncio
from contextlib import AbstractContextManager

from opentelemetry import context, trace
from opentelemetry.trace import StatusCode, Tracer

from fanjoin.adapters.otel import attributes
from fanjoin.adapters.otel.attributes import Attributes
from fanjoin.adapters.otel.calls import Calls
from fanjoin.adapters.otel.instruments import Instruments
from fanjoin.kernel.errors import describe
from fanjoin.kernel.models.model import Message, Request
from fanjoin.kernel.records import ModelCall, total_usage
from fanjoin.kernel.trace.events import Event, ModelCallEvent, ResultEvent, TaskEvent
from fanjoin.kernel.trace.result import Result


class RunWatch:
    """The observer of one run. Until it is closed, its span is current in all of the run's tasks."""

    def __init__(
        self,
        tracer: Tracer,
        instruments: Instruments,
        facts: Attributes,
        planner: str,
        question: str,
        *,
        content: bool,
    ) -> None:
        self._instruments, self._content, self._question = instruments, content, question
        self._labels: Attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": planner}
        self._result: Result | None = None
        self._clock = asyncio.get_running_loop().time
        self._began = self._clock()
        self._span = tracer.start_span(f"invoke_agent {planner}", attributes=self._labels | facts)
        self._calls = Calls(tracer, instruments, self._span, content=content)
        self._outer_context = context.attach(trace.set_span_in_context(self._span))
        self._labels |= instruments.labels
        instruments.runs.add(1, self._labels)

    def take(self, event: Event) -> None:
        match event:
            case TaskEvent(task=record) | ModelCallEvent(call=record):
                self._calls.changed(record)
            case ResultEvent():
                self._result = event.result

    def asked(self, call: ModelCall, request: Request) -> None:
        self._calls.asked(call, request)

    def within(self, path: str) -> AbstractContextManager[None]:
        return self._calls.within(path)

    def close(self, error: BaseException | None) -> None:
        self._calls.end_all()
        result, span = self._result, self._span
        if error is None and result is not None:
            status, failure, reason = str(result.status), attributes.error_type(result.status), result.reason
        elif isinstance(error, Exception):
            status, failure, reason = "failed", {"error.type": type(error).__name__}, describe(error)
        else:
            status, failure, reason = "cancelled", {}, None
        usage = total_usage(self._calls.usages)
        span.set_attributes({"fanjoin.status": status, **failure, **attributes.tokens(usage)})
        for outcome, count in self._calls.guess_outcomes.items():
            span.set_attribute(f"fanjoin.guesses.{outcome}", count)
        if self._content and span.is_recording():
            asked = [Message("user", self._question)]
            span.set_attributes(attributes.conversation(asked, result and result.answer, status))
        if failure:
            span.set_status(
                StatusCode.ERROR, attributes.text_of(reason) if self._content and reason else None
            )
        seconds = self._clock() - self._began
        self._instruments.run_seconds.record(seconds, self._labels | failure | {"fanjoin.status": status})
        self._instruments.runs.add(-1, self._labels)
        context.detach(self._outer_context)
        span.end()
