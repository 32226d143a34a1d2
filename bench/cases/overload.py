"""More runs than a quota can serve. Simulated, in virtual time.

`python -m fanjoin.bench.cases.overload FILE` draws the manual's figure of finished runs against offered load.
"""

import sys
from pathlib import Path
from typing import get_args

from fanjoin.bench.cases.support.agents import PLANNERS
from fanjoin.bench.cases.support.goodput import Load, Scarce, measure
from fanjoin.bench.cases.support.load import Table
from fanjoin.bench.pages.picture import line_picture
from fanjoin.bench.simulation.virtual_time import in_virtual_time

_OFFERED = (0.5, 0.75, 1, 1.25, 1.5, 2, 3, 5, 10)


def figure() -> str:
    lines = {
        name: [
            (times, 100 * in_virtual_time(measure(Load(times=times), is_plain=is_plain)).finished)
            for times in _OFFERED
        ]
        for name, is_plain in (("fanjoin", False), ("A plain semaphore and limiter", True))
    }
    title = "Finished runs, as a percentage of those that the quota allows (simulated)"
    return line_picture(title, lines, x_label="Offered load, as a multiple of the capacity")


def report() -> Table:
    """Each row has the worst of four loads: two and ten times the capacity, at once and at random."""
    table = [["Planner", "Limit", "Tenants", "Finished", "Model calls wasted", "Fullest"]]
    cases: list[tuple[str, Scarce, int]] = [("Compiler", scarce, 0) for scarce in get_args(Scarce)]
    cases += [("Compiler", "rpm", tenants) for tenants in (5, 1000)]
    cases += [(planner, "rpm", 0) for planner in PLANNERS if planner != "Compiler"]
    for planner, scarce, tenants in cases:
        loads = [
            Load(planner=planner, scarce=scarce, tenants=tenants, times=times, is_burst=is_burst)
            for times in (2, 10)
            for is_burst in (True, False)
        ]
        finished, wasted, fullest = zip(*(in_virtual_time(measure(each)) for each in loads), strict=True)
        shares = [f"{each:.1%}" for each in (min(finished), max(wasted), max(fullest))]
        table.append([planner, scarce, str(tenants or ""), *shares])
    return table


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(figure(), encoding="utf-8")
