"""What a host passes as `Kernel(telemetry=...)`."""

from copy import copy
from typing import TYPE_CHECKING, Self

from fanjoin.adapters.otel.attributes import Attributes, group_facts
from fanjoin.dispatch.checks import require_instance
from fanjoin.kernel.trace.observer import Watch

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider


class OpenTelemetry:
    """Telemetry for runs, model calls and tasks: spans and metrics, by the generative AI conventions.

    Args:
        tracer_provider: By default, the global one.
        meter_provider: By default, the global one.
        content: Also record prompts, replies, arguments, results and error messages. They may hold secrets.
    """

    def __init__(
        self,
        *,
        tracer_provider: "TracerProvider | None" = None,
        meter_provider: "MeterProvider | None" = None,
        content: bool = False,
    ) -> None:
        require_instance("content", content, bool)
        try:
            from opentelemetry import metrics, trace
        except ImportError as error:
            raise ImportError(f'OpenTelemetry needs the "otel" extra, fanjoin[otel] ({error})') from error
        from fanjoin.adapters.otel.instruments import Instruments
        from fanjoin.adapters.otel.watch import RunWatch

        self._new_watch, self._content = RunWatch, content
        self._run_facts: Attributes = {}
        self._tracer = trace.get_tracer("fanjoin", tracer_provider=tracer_provider)
        self._instruments = Instruments(metrics.get_meter("fanjoin", meter_provider=meter_provider))

    def labelled(self, priority: int, tenant: str | None) -> Self:
        """The same telemetry, for a run with this priority and tenant."""
        labelled = copy(self)
        labelled._run_facts = group_facts(priority, tenant)
        labelled._instruments = self._instruments.labelled(labelled._run_facts)
        return labelled

    def watch(self, run_id: str, planner: str, question: str) -> Watch:
        facts = self._run_facts | {"fanjoin.run_id": run_id}
        return self._new_watch(
            self._tracer, self._instruments, facts, planner, question, content=self._content
        )
