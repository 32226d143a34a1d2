import asyncio
import sys

import pytest

from fanjoin import Budget, Compiler, Kernel, ModelError, Price, as_tool
from fanjoin.adapters import Anthropic, FunctionModel, OpenAIChat, Usage
from fanjoin.adapters.http.listed_prices import listed_price
from fanjoin.adapters.http.servers import locate
from fanjoin.dispatch.faults import Fault
from support.dialects import ADAPTERS, Wire, written
from support.models import Scripted
from support.provider import event
from support.runs import ask, run_plan, solve

DOLLAR = Price(input=1_000_000, output=2_000_000)
"""For a token of the prompt, and two for one of the reply."""
USED = Usage(input_tokens=3, output_tokens=1)
TURNED_AWAY = ModelError("no", fault=Fault("unavailable"))


async def ask_many(run, _):
    async with run.as_completed(lambda run, n: run.ask(f"{n}?"), range(150)) as outcomes:
        return sum([isinstance(outcome, str) async for _, outcome in outcomes])


def wordy(price, **options):
    """Writes 300 tokens if it may, and has its whole prompt written to the cache."""

    async def reply(request):
        await asyncio.sleep(1)
        yield "ok"
        yield Usage(input_tokens=5, cache_write_tokens=5, output_tokens=min(300, request.max_tokens))

    return FunctionModel(reply, price=price, **options)


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize(("cache", "millionths"), [({}, 270), ({"cache_read": 0, "cache_write": 3}, 180)])
async def test_cached_tokens_have_their_own_prices(adapter, cache, millionths):
    model = Wire(written(adapter, "ok")).model(adapter, price=Price(input=2, output=10, **cache))
    assert (await solve(ask, model)).usage.cost == pytest.approx(millionths / 1e6)


async def test_each_role_s_calls_cost_what_its_own_model_does(shop):
    joiner = Scripted(["Final Answer: ok", USED], price=Price(input=0, output=10_000_000))
    result = await solve(
        Compiler(joiner_model=joiner), Scripted(["1. nothing()", USED], price=DOLLAR), shop.tools
    )
    assert result.usage.cost == 15


@pytest.mark.parametrize(("price", "cost"), [(None, None), (Price(input=0, output=0), 5)])
async def test_one_unknown_price_makes_the_total_unknown_and_a_free_model_does_not(price, cost):
    async def planner(run, question):
        return await run.ask(await run.ask(question), model=Scripted("ok", price=price))

    assert (await solve(planner, Scripted(["ok", USED], price=DOLLAR))).usage.cost == cost


async def test_an_estimate_is_priced_and_marked():
    usage = (await solve(ask, Scripted("x" * 40, price=DOLLAR))).usage
    assert (usage.cost, usage.estimated) == (usage.input_tokens + 20, True)


@pytest.mark.parametrize(("first", "cost"), [(TURNED_AWAY, 50), ([USED, OSError()], 55)])
async def test_a_broken_try_is_paid_for_and_one_that_was_turned_away_is_not(first, cost):
    spare = Scripted(["ok", USED], price=Price(input=10_000_000, output=20_000_000))
    result = await solve(ask, Scripted(first, price=DOLLAR, fallbacks=[spare]), budget=Budget(cost=1000))
    assert (result.answer, result.usage.cost) == ("ok", cost)


async def test_a_call_that_was_turned_away_leaves_the_total_known():
    result = await solve(ask_many, Scripted(TURNED_AWAY, ["ok", USED], price=DOLLAR))
    assert result.usage.cost == 5 * 149


@pytest.mark.parametrize(
    ("reported", "price", "cost"),
    [
        ({"cost": 0.5}, None, 0.5),
        ({"cost": {"total_cost": 0.5}}, None, 0.5),
        ({"cost": 0, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.5}}, None, 0.5),
        ({"cost": -1}, None, None),
        ({"cost": 0.5, "completion_tokens": 2}, DOLLAR, 7),
    ],
)
async def test_a_provider_s_own_figure_counts_unless_a_price_was_given(reported, price, cost):
    wire = Wire([event({"content": "ok"}, "stop", usage={"prompt_tokens": 3, **reported})])
    assert (await solve(ask, wire.model(OpenAIChat, price=price))).usage.cost == cost


@pytest.mark.parametrize(
    "price",
    [Price(input=3, output=15), Price(input=3, output=15, cache_write=90), Price(input=900, output=0)],
)
async def test_a_wide_fan_out_spends_nearly_all_of_its_budget_and_no_more(price):
    result = await solve(ask_many, wordy(price), budget=Budget(cost=0.5))
    assert (result.status, result.reason) == ("exhausted", "the cost budget of 0.5 is spent")
    assert 0.49 <= result.usage.cost <= 0.5


async def test_the_budget_holds_at_a_dearer_fallback_s_price():
    model = Scripted(
        TURNED_AWAY, price=Price(input=0.1, output=0.1), fallbacks=[wordy(Price(input=3, output=15))]
    )
    assert 0.49 <= (await solve(ask_many, model, budget=Budget(cost=0.5))).usage.cost <= 0.5


async def test_the_budget_holds_if_a_function_ignores_its_cap():
    result = await solve(ask, Scripted(["abcd"] * 999, price=DOLLAR), budget=Budget(cost=100))
    assert (result.status, 90 <= result.usage.cost <= 100) == ("exhausted", True)


async def test_a_large_budget_leaves_a_fan_out_concurrent():
    result = await solve(ask_many, wordy(Price(input=3, output=15)), budget=Budget(cost=30))
    assert (result.answer, result.seconds) == (150, 1)


@pytest.mark.parametrize("cost", [1e-9, 3e7, 1e12 / 3])
async def test_rounding_never_leaves_a_call_waiting_for_money_that_is_there(cost):
    result = await solve(
        ask_many, wordy(Price(input=cost * 7.7, output=cost * 53.3)), budget=Budget(cost=cost)
    )
    assert ("cost budget" in result.reason, result.usage.cost <= cost) == (True, True)


async def test_a_free_model_runs_under_any_cost_budget():
    result = await solve(ask, Scripted("ok", price=Price(input=0, output=0)), budget=Budget(cost=0))
    assert (result.answer, result.usage.cost) == ("ok", 0)


async def test_a_child_that_spends_its_own_money_fails_alone():
    model = Scripted("ok", price=DOLLAR)
    inner = as_tool(ask, name="inner", description="", model=model, budget=Budget(cost=1))
    result = await run_plan('1. inner("q")', [inner])
    assert (result.answer, "cost budget of 1" in result.tasks[0].error, model.requests) == ("done", True, [])


@pytest.mark.parametrize("model", [Scripted("ok"), Scripted("ok", price=DOLLAR, fallbacks=[Scripted("ok")])])
async def test_a_cost_budget_without_a_price_is_refused_before_any_call(model):
    budget, priced = Budget(cost=1), Scripted("ok", price=DOLLAR)
    with pytest.raises(ValueError, match="a cost budget needs a price"):
        Kernel(ask, model=model, budget=budget)
    for kernel, options in (
        (Kernel(ask, model=model), {"budget": budget}),
        (Kernel(ask, model=priced, budget=budget), {"model": model}),
        (Kernel(lambda run, q: run.ask(q, model=model), model=priced, budget=budget), {}),
        (Kernel(lambda run, q: run.solve(ask, q, budget=budget), model=model), {}),
    ):
        with pytest.raises(ValueError, match="a cost budget needs a price"):
            await kernel.run("?", **options)
    assert model.requests == []


def test_a_role_model_without_a_price_is_refused_at_construction():
    with pytest.raises(ValueError, match="a cost budget needs a price"):
        Kernel(
            Compiler(joiner_model=Scripted("ok")), model=Scripted("ok", price=DOLLAR), budget=Budget(cost=1)
        )


@pytest.mark.parametrize("rates", [{"input": -1}, {"output": float("nan")}, {"input": "3"}, {"output": None}])
def test_a_bad_price_raises_at_construction(rates):
    with pytest.raises(ValueError, match="must be the price of a million tokens"):
        Price(**{"input": 1, "output": 1, **rates})


@pytest.mark.parametrize("prompt", [1000, 300_000], ids=["short", "in a dearer tier"])
def test_a_hosted_model_has_its_listed_price(prompt):
    listing = pytest.importorskip("genai_prices")
    price = Anthropic("claude-sonnet-4-5").price
    counts = listing.Usage(input_tokens=prompt, cache_read_tokens=500, output_tokens=70)
    expected = float(listing.calc_price(counts, "claude-sonnet-4-5", provider_id="anthropic").total_price)
    assert price.of(Usage(input_tokens=prompt, cached_tokens=500, output_tokens=70)) == pytest.approx(
        expected
    )
    assert 0 < expected <= prompt * price.at_most()[0] + 70 * price.at_most()[1]
    assert Anthropic("claude-sonnet-4-5", price=DOLLAR).price is DOLLAR


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt-4o", {"base_url": "http://127.0.0.1:8000/v1"}),
        ("gpt-4o", {"base_url": "https://gateway.example.test/v1"}),
        ("gpt-4o", {"base_url": "https://api.openai.com.example.test/v1"}),
        ("deepseek-chat", {"provider": "ollama"}),
        ("deepseek-chat", {"provider": "deepseek", "base_url": "https://127.0.0.1/v1"}),
        ("no-such-model", {}),
    ],
)
def test_a_name_alone_gives_no_price(name, settings):
    assert OpenAIChat(name, **settings).price is None


def test_every_listed_model_gives_a_price_that_bounds_its_cost_or_none():
    providers = pytest.importorskip("genai_prices.data").providers
    usage = Usage(input_tokens=1000, cached_tokens=300, cache_write_tokens=200, output_tokens=100)
    hosts = {"google": "gemini"} | {
        name: name for name in ("openai", "anthropic", "deepseek", "groq", "mistral")
    }
    prices = [
        listed_price(model.id, locate(hosts[each.id], None)[1])
        for each in providers
        if each.id in hosts
        for model in each.models
    ]
    known = [price for price in prices if price is not None]
    assert len(known) > len(prices) / 2
    for price in known:
        assert price.of(usage) <= 1000 * price.at_most()[0] + 100 * price.at_most()[1] + 1e-12, (
            price.listing.id
        )


def test_without_the_extra_a_price_is_unknown(monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices.data", None)
    assert OpenAIChat("gpt-4o").price is None
