"""The simulation's parameters, one for each flag of `fanjoin compare`."""

import math
from dataclasses import dataclass

from fanjoin.bench.simulation.provider import CHARS_PER_TOKEN, Latency
from fanjoin.bench.simulation.workload import ANSWER_TOKENS, Workload
from fanjoin.bench.simulation.world import ToolTime

_ABOUT_TOOLS = ("tool_time", "tool_sigma", "seed")
_MOST_SIGMA = 10  # beyond it, a draw may overflow


@dataclass(frozen=True, kw_only=True)
class Assumptions:
    """The latencies and sizes that the simulated model and tools are given."""

    first_token: float = Latency.first_token
    first_token_sigma: float = Latency.sigma
    tokens_per_second: float = Latency.tokens_per_second
    chars_per_token: int = CHARS_PER_TOKEN
    answer_tokens: int = ANSWER_TOKENS
    thought_tokens: int = 0
    tool_time: float = ToolTime.median
    tool_sigma: float = ToolTime.sigma
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith("sigma"):
                fits, range = 0 <= value <= _MOST_SIGMA, f"from 0 to {_MOST_SIGMA}"
            elif name in ("tokens_per_second", "chars_per_token", "answer_tokens"):
                fits, range = 0 < value < math.inf, "above 0"
            else:
                fits, range = 0 <= value < math.inf, "of at least 0"
            if not fits:
                raise ValueError(f"{flag(name)} must be a number {range}, not {value}")

    def in_force(self, *, model: bool, tools: bool) -> dict[str, float]:
        """The values that apply to what is simulated. Raises `ValueError` if any other was changed."""
        used = {
            name: value for name, value in vars(self).items() if (tools if name in _ABOUT_TOOLS else model)
        }
        for name, default in vars(Assumptions()).items():
            if name not in used and getattr(self, name) != default:
                rival = "--questions" if name in _ABOUT_TOOLS else "--model"
                raise ValueError(f"{flag(name)} sets the simulation, and does nothing with {rival}")
        return used

    def workload(self, name: str, size: int) -> Workload:
        return Workload(
            name,
            size=size,
            seed=self.seed,
            latency=Latency(
                first_token=self.first_token,
                sigma=self.first_token_sigma,
                tokens_per_second=self.tokens_per_second,
            ),
            tool_time=ToolTime(median=self.tool_time, sigma=self.tool_sigma),
            answer_tokens=self.answer_tokens,
            thought_tokens=self.thought_tokens,
            chars_per_token=self.chars_per_token,
        )


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
