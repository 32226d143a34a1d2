"""What the mean run takes of each limit. This alone says which arrival rates a quota can sustain."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fanjoin.bench.tuning.replay import MODEL
from fanjoin.bench.tuning.script import Script
from fanjoin.dispatch.limits.meter import WINDOW
from fanjoin.kernel.models.tokens import Accountant, Accounting
from fanjoin.kernel.records import Task


class Cap(NamedTuple):
    """One setting of the models' `Limits`, or of a tool's."""

    owner: str
    setting: str

    def __str__(self) -> str:
        return self.setting if self.owner == MODEL else f"{self.owner}:{self.setting}"


Caps = Mapping[Cap, int]

CONCURRENCY = Cap(MODEL, "concurrency")


class Demand:
    """The mean use of each limit by one run."""

    def __init__(self, scripts: Sequence[Script], accounting: Accounting) -> None:
        self._per_run: dict[Cap, float] = defaultdict(float)
        self.largest: dict[Cap, float] = defaultdict(float)
        """The most tokens that one request takes, even if its reply is empty."""
        accountant = Accountant(accounting)
        for script in scripts:
            for cap, amount in _uses(script, accountant):
                self._per_run[cap] += amount / len(scripts)
            for call in script.calls.values():
                for setting, least in accountant.least(call.usage.input_tokens, call.max_tokens).items():
                    self.largest[Cap(MODEL, setting)] = max(self.largest[Cap(MODEL, setting)], least)

    def needed(self, cap: Cap, rate: float) -> float:
        """In the unit of the setting: a minute's requests or tokens, or the mean number of calls at work."""
        return self._per_run[cap] * rate * (1 if cap.setting == "concurrency" else 60)

    def capacity(self, caps: Caps) -> float:
        """The runs a second that would use up the scarcest of these."""
        return min((self._capacity(cap, limit) for cap, limit in caps.items()), default=math.inf)

    def _capacity(self, cap: Cap, limit: int) -> float:
        if self.largest[cap] > limit:
            return 0
        use = self._per_run[cap] * (1 if cap.setting == "concurrency" else WINDOW)
        return limit / use if use else math.inf


def _uses(script: Script, accountant: Accountant) -> Iterator[tuple[Cap, float]]:
    for span, call in script.calls.items():
        tokens = accountant.used(call.usage.input_tokens, call.max_tokens, call.usage)
        for setting, amount in {"concurrency": span.working, "rpm": 1, **tokens}.items():
            yield Cap(MODEL, setting), amount
    for span, part in script.parts.items():
        if isinstance(task := span.record, Task) and task.attempts:
            yield Cap(task.tool, "concurrency"), part.before + part.after
            yield Cap(task.tool, "rpm"), 1
