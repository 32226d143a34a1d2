"""`Plan.compute`, `then` and `not_taken`, as a user's planner has them."""

import pytest

from fanjoin import Rejected
from support.runs import solve, states
from support.store import Store


async def planned(build, store=None):
    async def planner(run, question):
        async with run.plan() as plan:
            build(plan)

    return await solve(planner, tools=(store or Store()).tools)


def computed(go_on, **options):
    """A task that goes on with the stock of B, and one that uses its value."""

    def build(plan):
        stock = plan.add("stock", {"sku": "B"})
        value = plan.compute(lambda inner: inner.then(go_on, stock, **options), **options)
        plan.add("echo", {"value": value})
        plan.add("reorder", {"sku": "last", "qty": 1})

    return build


async def test_calls_that_are_added_late_are_its_items_and_keep_its_place_among_the_writes():
    async def order(plan, count):
        calls = [plan.add("reorder", {"sku": f"s{at}", "qty": 1}, id=(at,)) for at in range(count)]
        return plan.derive(len, calls)

    result = await planned(computed(order, may_write=True), store := Store({"B": 5}))
    assert (len(result.tasks[1].items), result.tasks[2].value) == (3, 3)
    assert store.ordered == ["s0", "s1", "s2", "last"]


async def test_what_is_not_taken_is_no_fault():
    async def decline(plan, count):
        plan.not_taken("there is enough")

    result = await planned(computed(decline), store := Store())
    assert [task.cause for task in result.tasks] == [None, "not_taken", "not_taken", None]
    assert (result.tasks[1].error, store.ordered) == ("there is enough", ["last"])


async def test_a_rejection_skips_its_users_and_the_writes():
    async def refuse(plan, count):
        raise Rejected("too few")

    assert states(await planned(computed(refuse))) == ["done", "rejected", "skipped", "skipped"]


async def test_compute_s_own_function_may_decline_or_reject_too():
    def refuse(plan):
        raise Rejected("no")

    result = await planned(
        lambda plan: [plan.compute(lambda inner: inner.not_taken("no")), plan.compute(refuse)]
    )
    assert [task.cause for task in result.tasks] == ["not_taken", "invalid"]


async def test_otherwise_stands_for_a_value_that_has_failed_but_not_for_one_that_is_not_taken():
    async def same(plan, value):
        return value

    def build(plan):
        declined = plan.compute(lambda inner: inner.then(lambda inner: inner.not_taken("no")))
        for missing in (plan.add("fetch", {"url": "bad"}), declined):
            plan.add("echo", {"value": plan.then(same, missing, otherwise="none")})

    assert [task.cause or task.value for task in (await planned(build)).tasks[2:]] == ["none", "not_taken"]


def adding(tool, args, **options):
    async def add(plan):
        return plan.add(tool, args, **options)

    return add


STOCK, ORDER = ("stock", {"sku": "A"}), ("reorder", {"sku": "A", "qty": 1})


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda p: p.compute(lambda p: p.add(*STOCK)), ValueError, "a tuple as its id"),
        (lambda p: p.add(*STOCK, id=(0,)), ValueError, "a tuple as its id"),
        (lambda p: p.then(adding(*STOCK, id=(0,))), ValueError, "within plan.compute"),
        (lambda p: p.compute(lambda p: [p.add(*STOCK, id=(0,)) for _ in "ab"]), ValueError, "have the id"),
        (lambda p: p.compute(lambda p: p.add(*ORDER, id=(0,))), ValueError, "may_write=True"),
        (
            lambda p: p.compute(lambda p: p.then(adding(*ORDER, id=(0,))), may_write=True),
            ValueError,
            "may_write",
        ),
        (lambda p: p.compute(lambda p: p.compute(lambda p: 1)), RuntimeError, "use plan.then"),
        (lambda p: p.compute(adding(*STOCK)), TypeError, "not async"),
        (lambda p: p.compute(lambda p: 1, tool="nothing"), ValueError, "nothing"),
        (lambda p: p.then(adding(*STOCK), 5), TypeError, "takes references"),
        (lambda p: p.not_taken("no"), RuntimeError, "within plan.compute or plan.then"),
    ],
)
async def test_misuse_raises(build, error, words):
    with pytest.raises(error, match=words):
        await planned(build)


async def test_a_plan_that_has_ended_takes_no_more():
    async def planner(run, question):
        kept = []
        async with run.plan() as plan:
            plan.compute(kept.append)
        for late in (lambda: kept[0].add(*STOCK, id=(0,)), lambda: plan.then(adding(*STOCK))):
            with pytest.raises(RuntimeError, match="has ended"):
                late()

    await solve(planner, tools=Store().tools)
