import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanjoin import Budget, Kernel, Limits, as_tool, tool
from fanjoin.bench.cases import sharing
from fanjoin.dispatch.limits.caller import Caller, QueueOwner
from fanjoin.dispatch.limits.fair_queue import FairQueue
from support.models import Scripted
from support.runs import run_plan, starts


async def test_a_run_of_a_thousand_calls_does_not_starve_a_small_one():
    assert await sharing.longest_wait_behind_a_large_run() <= 2


async def test_planners_nested_three_deep_finish_on_one_permit_and_never_leave_it_idle():
    result = await sharing.nested_three_deep()
    assert (result.status, result.seconds) == ("finished", pytest.approx(30 + 16, abs=0.01))


async def test_among_runs_the_nearest_deadline_goes_first():
    kernel = Kernel(lambda run, q: run.ask(q), model=Scripted([1, "ok"], limits=Limits(concurrency=1)))
    results = await asyncio.gather(
        *(kernel.run("?", budget=Budget(seconds=each)) for each in (90, None, 1.5, 30))
    )
    assert [result.seconds for result in results] == [3, 4, 1, 2]


@pytest.mark.parametrize("pause", [0, 0.5], ids=["written at once", "written while they wait"])
async def test_within_a_run_the_task_that_unblocks_most_goes_first(shop, pause):
    tools = [tool(shop.wait, limits=Limits(concurrency=1)), shop.echo]
    waits = "".join(f"{n}. wait(1)\n" for n in range(1, 5))
    dependents = "5. echo($3)\n6. echo($4)\n7. echo($6)\n"
    result = await run_plan([waits, pause, dependents] if pause else waits + dependents, tools)
    assert starts(result)[:4] == ([0, 3, 2, 1] if pause else [2, 3, 1, 0])


async def test_a_chain_s_next_link_goes_before_the_leaves_that_were_waiting(shop):
    plan = "1. wait(1)\n2. wait(1)\n3. wait(1, $2)\n4. wait(1, $3)"
    assert starts(await run_plan(plan, [tool(shop.wait, limits=Limits(concurrency=1))])) == [2, 0, 1, 3]


async def test_calls_within_a_task_inherit_what_waits_for_it(shop):
    model = Scripted([1, "ok"], limits=Limits(concurrency=1))
    inner = as_tool(lambda run, question: run.ask(question), name="inner", description="", model=model)
    await run_plan('1. inner("leaf")\n2. inner("needed")\n3. echo($2)', [inner, shop.echo])
    assert [model.said(0), model.said(1)] == ["needed", "leaf"]


def pop(queue):
    queue.take(item := queue.first())
    return item


@pytest.mark.parametrize("calls", [3, 30])
def test_a_stream_of_newcomers_cannot_starve_a_run_that_has_begun(calls):
    queue, old = FairQueue(), Caller(deadline=100)
    for number in range(calls):
        queue.add(f"old {number}", old)
    served = [pop(queue)]
    for number in range(2 * calls):
        queue.add(number, Caller(deadline=1))
        served.append(pop(queue))
    assert f"old {calls - 1}" in served


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["add", "add", "pop", "discard", "reweigh"]), st.integers(0, 3), st.integers(0, 5)
        )
    )
)
def test_every_item_comes_out_once_and_is_the_heaviest_of_its_run(steps):
    queue, parties, waiting, weights = FairQueue(), [QueueOwner() for _ in range(4)], {}, {}
    for item, (step, run, weight) in enumerate([*steps, *[("pop", 0, 0)] * len(steps)]):
        if step == "add":
            waiting[item], weights[item] = run, weight
            queue.add(item, Caller(parties[run], weight=lambda item=item: weights[item]))
        elif waiting and step == "pop":
            run = waiting.pop(popped := pop(queue))
            assert all(
                (-weights[popped], popped) < (-weights[other], other)
                for other in waiting
                if waiting[other] == run
            )
        elif waiting:
            chosen = list(waiting)[weight % len(waiting)]
            if step == "discard":
                queue.discard(chosen)
                del waiting[chosen]
            else:
                weights[chosen] += weight
                parties[waiting[chosen]].revision += 1
        assert len(queue) == len(waiting)
