import pytest

from fanjoin import Compiler
from fanjoin.bench.cases import overhead
from support.models import Scripted
from support.runs import solve


def on_schedule(text):
    tokens = [text[start : start + 4] for start in range(0, len(text), 4)]
    return [0.44, *(step for token in tokens for step in (0.02, token))]


@pytest.mark.parametrize("name", overhead.WORKLOADS)
async def test_the_bound_is_what_a_run_takes_when_computing_takes_no_time(name):
    steps = overhead.WORKLOADS[name]
    model = Scripted(on_schedule("\n".join(overhead.plan_lines(steps))), on_schedule(overhead.ANSWER))
    assert (await solve(Compiler(), model, [overhead.work])).seconds == pytest.approx(
        overhead.bound(steps), abs=1e-4
    )
