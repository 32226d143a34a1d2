"""Simulation and measurement."""

from fanjoin.bench.comparison.results import Comparison, Speedup, Summary, Trial
from fanjoin.bench.comparison.running import compare
from fanjoin.bench.pages.view import view
from fanjoin.bench.questions.files import read_questions
from fanjoin.bench.questions.question import FollowUp, Question
from fanjoin.bench.simulation.enforcement import ProviderQuota
from fanjoin.bench.simulation.provider import Faults, Latency, SimulatedProvider
from fanjoin.bench.simulation.solver import Habits
from fanjoin.bench.simulation.virtual_time import in_virtual_time
from fanjoin.bench.simulation.workload import Workload
from fanjoin.bench.simulation.world import ToolTime
from fanjoin.bench.tuning.forecast import ClassForecast, Forecast
from fanjoin.bench.tuning.results import Tuning, Use
from fanjoin.bench.tuning.traffic import Traffic
from fanjoin.bench.tuning.tuner import tune
from fanjoin.kernel.trace.reading import Trace

__all__ = [
    "ClassForecast",
    "Comparison",
    "Faults",
    "FollowUp",
    "Forecast",
    "Habits",
    "Latency",
    "ProviderQuota",
    "Question",
    "SimulatedProvider",
    "Speedup",
    "Summary",
    "ToolTime",
    "Trace",
    "Traffic",
    "Trial",
    "Tuning",
    "Use",
    "Workload",
    "compare",
    "in_virtual_time",
    "read_questions",
    "tune",
    "view",
]
