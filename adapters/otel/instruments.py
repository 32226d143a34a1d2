"""The metrics. Those named `gen_ai` are the conventions'; the rest are ours."""

from collections import defaultdict
from copy import copy
from typing import Self

from opentelemetry.metrics import Histogram, Meter

from fanjoin.adapters.otel import attributes
from fanjoin.adapters.otel.attributes import Attributes, Record
from fanjoin.kernel.records import GuessedRead, Task, is_expression

_SECONDS = [0.01 * 2**power for power in range(16)]
_TOKENS = [4**power for power in range(14)]
_MOST_VALUES = 100  # of a label that callers choose, since the SDK keeps each one for ever


class Instruments:
    """The counters and histograms that all runs report to."""

    def __init__(self, meter: Meter) -> None:
        def seconds(name: str, description: str) -> Histogram:
            return meter.create_histogram(
                name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS
            )

        self.labels: Attributes = {}
        """Those of the run, which all of its measurements have."""
        self._values = defaultdict[str, set[object]](set)
        self.runs = meter.create_up_down_counter("fanjoin.runs.in_flight", "{run}", "Runs under way.")
        self.working = meter.create_up_down_counter(
            "fanjoin.calls.in_flight", "{call}", "Requests to models, and tools, at work."
        )
        self.waiting = meter.create_up_down_counter(
            "fanjoin.calls.waiting", "{call}", "Calls that are ready and not at work."
        )
        self._guesses = meter.create_counter("fanjoin.guesses", "{call}", "Reads started on a guess.")
        self.run_seconds = seconds("gen_ai.invoke_agent.duration", "Duration of a run.")
        self._model_seconds = seconds("gen_ai.client.operation.duration", "Duration of a model call.")
        self._tool_seconds = seconds("gen_ai.execute_tool.duration", "Duration of a tool call.")
        self._queue_wait = seconds("fanjoin.calls.queue_wait", "How long a call was ready and not at work.")
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            "{token}",
            "Tokens of a model call.",
            explicit_bucket_boundaries_advisory=_TOKENS,
        )

    def labelled(self, labels: Attributes) -> Self:
        labelled = copy(self)
        labelled.labels = {}
        for name, value in labels.items():
            if len(values := self._values[name]) < _MOST_VALUES:
                values.add(value)
            labelled.labels[name] = value if value in values else "other"
        return labelled

    def labels_of(self, record: Record) -> Attributes:
        return attributes.labels(record) | self.labels

    def count_guess(self, guess: GuessedRead, outcome: str) -> None:
        self._guesses.add(1, self.labels | {"gen_ai.tool.name": guess.tool, "fanjoin.outcome": outcome})

    def measure(self, record: Record) -> None:
        """Count a call, if it was ever ready and has ended."""
        if record.ready is None or record.ended is None or attributes.is_delegated(record):
            return
        if is_expression(record) or (isinstance(record, Task) and record.cause == "not_taken"):
            return
        labels = self.labels_of(record)
        self._queue_wait.record(attributes.queue_wait(record), labels)
        if record.started is None:
            return
        seconds = self._tool_seconds if isinstance(record, Task) else self._model_seconds
        seconds.record(record.ended - record.started, labels | attributes.error_type(record.state))
        if not isinstance(record, Task) and (record.usage.input_tokens or record.usage.output_tokens):
            self._tokens.record(record.usage.input_tokens, labels | {"gen_ai.token.type": "input"})
            self._tokens.record(record.usage.output_tokens, labels | {"gen_ai.token.type": "output"})
