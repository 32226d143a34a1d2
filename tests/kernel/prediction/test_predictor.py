"""What the predictor learns to guess, and that it stays bounded."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fanjoin.bench.simulation.world import invent_name
from fanjoin.kernel.prediction import predictor as predicting
from fanjoin.kernel.prediction import tagger
from fanjoin.kernel.prediction.fields import constants_of, items_of
from fanjoin.kernel.prediction.predictor import Predictor
from fanjoin.kernel.prediction.steps import Called, Said

UNITS = {"enum": ["metric", "imperial"]}
SCHEMAS = {
    "weather": {"properties": {"town": {}, "days": {"default": 1}, "units": UNITS}, "required": ["town"]},
    "customer": {"properties": {"email": {}}, "required": ["email"]},
    "order": {"properties": {"id": {}, "shop": {}}, "required": ["id"]},
}


def taught(turn_of, times=12, predictor=None):
    """`turn_of(name, number)` gives a turn's steps."""
    predictor, rng = predictor or Predictor(), random.Random(1)
    for _ in range(times):
        predictor.learn([], turn_of(invent_name(rng), rng.randrange(2, 900)), SCHEMAS)
    return predictor


def guesses(predictor, question):
    return predictor.begin([], SCHEMAS).after(Said(question))


def weather(question, **args):
    return [Said(question), Called("weather", args, "fair")]


@pytest.mark.parametrize(
    ("turn_of", "question", "args"),
    [
        (lambda town, _: weather(f"Is it wet in {town}?", town=town), "Is it wet in Oslo?", {"town": "Oslo"}),
        (
            lambda town, _: weather(f"Is it wet in {town} today?", town=town.lower()),
            "Is it wet in Oslo today?",
            {"town": "oslo"},
        ),
        (
            lambda town, days: weather(f"{town} for {days} days", town=town, days=days),
            "Oslo for 1,200 days",
            {"town": "Oslo", "days": 1200},
        ),
        (
            lambda town, _: weather(f"Is it hot in {town}?", town=town, units="metric"),
            "Is it hot in Oslo?",
            {"town": "Oslo", "units": "metric"},
        ),
        (
            lambda _, n: weather(
                f"请问{chr(0x5000 + n)}{chr(0x6000 + n)}的天气", town=chr(0x5000 + n) + chr(0x6000 + n)
            ),
            "请问上海的天气",
            {"town": "上海"},
        ),
    ],
    ids=["as written", "in lower case", "a number", "a constant of the schema", "no spaces"],
)
def test_arguments_come_from_the_words_and_the_schema(turn_of, question, args):
    assert [each.args for each in guesses(taught(turn_of), question)] == [args]


def test_a_value_that_only_other_runs_had_is_never_guessed():
    predictor = taught(lambda *_: [Said("My orders, please."), Called("customer", {"email": "a@b.no"}, {})])
    assert guesses(predictor, "My orders, please.") == []
    assert "a@b.no" not in json.dumps(predictor.to_json())


def orders(name, number):
    ids = [f"A{number + each}" for each in range(1 + number % 3)]
    found = {"shop": f"S{number}", "orders": [{"id": id} for id in ids]}
    reads = [Called("order", {"id": id, "shop": found["shop"]}, "packed") for id in ids]
    return [Said(f"I am {name}@mail.no."), Called("customer", {"email": f"{name}@mail.no"}, found), *reads]


def test_guesses_build_on_each_item_of_a_guessed_result():
    forecast = taught(orders).begin([], SCHEMAS)
    (first,) = forecast.after(Said("I am Kari@mail.no."))
    then = forecast.after_guess(first, {"shop": "S1", "orders": [{"id": "X"}, {"id": "Y"}]})
    assert sorted(tuple(sorted(each.args.values())) for each in then) == [("S1", "X"), ("S1", "Y")]
    assert all(each.chance < first.chance for each in then)


@pytest.mark.parametrize("step", [1, -1], ids=["in order", "the second first"])
def test_arguments_come_from_two_results_of_one_tool_whichever_ends_first(step):
    def turn_of(town, number):
        towns = {town: number, town[::-1].title(): number + 1000}
        reads = [Called("weather", {"town": name}, value) for name, value in towns.items()]
        return [
            Said("From {} to {}?".format(*towns)),
            *reads,
            Called("order", {"id": number, "shop": number + 1000}, 1),
        ]

    forecast = taught(turn_of).begin([], SCHEMAS)
    first = forecast.after(Said("From Oslo to Bergen?"))[::step]
    then = [each for guess in first for each in forecast.after_guess(guess, len(guess.args["town"]))]
    assert [each.args for each in then] == [{"id": 4, "shop": 6}]


def test_the_words_decide_whether_to_guess():
    def either(town, number):
        return (
            weather(f"Is it wet in {town}?", town=town) if number % 2 else [Said(f"Write a poem on {town}.")]
        )

    predictor = taught(either, times=20)
    assert len(guesses(predictor, "Is it wet in Oslo?")) == 1
    assert guesses(predictor, "Write a poem on Oslo.") == []


def test_one_miss_does_not_end_a_habit_but_several_do():
    def miss(town, _):
        return [Said(f"Is it wet in {town}?")]

    predictor = taught(lambda town, _: weather(f"Is it wet in {town}?", town=town), times=40)
    assert len(guesses(taught(miss, 1, predictor), "Is it wet in Oslo?")) == 1
    assert guesses(taught(miss, 5, predictor), "Is it wet in Oslo?") == []


@pytest.mark.parametrize(("plan", "saves_reply"), [("first", False), ("second", True)])
def test_a_guess_saves_no_reply_that_asks_for_more_than_guesses(plan, saves_reply):
    def turn_of(town, _):
        read = Called("weather", {"town": town}, "fair", plan="first")
        return [Said(f"Mail me on {town}."), read, Called("mail", {}, None, is_read=False, plan=plan)]

    (guess,) = guesses(taught(turn_of), "Mail me on Oslo.")
    assert (guess.is_confident, guess.saves_reply) == (True, saves_reply)


def test_what_is_learnt_stops_growing(monkeypatch):
    monkeypatch.setattr(predicting, "MAX_RULES_OF_TOOL", 4)
    monkeypatch.setattr(tagger, "MAX_FEATURES", 100)

    def ever_new(name, number):
        found = Called("customer", {"email": name}, {name.split()[0]: f"A{number}"})
        return [Said(f"{name[::-1]} {name} {number}"), found, Called("order", {"id": f"A{number}"}, None)]

    saved = taught(ever_new, times=60).to_json()
    assert [len(saved[name]) for name in ("intents", "tags")] == [100, 100]
    assert sum(rule["tool"] == "order" for rule in saved["rules"]) == 4


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=20)
@given(st.text(max_size=30), VALUES, VALUES)
def test_any_turn_is_learnt_and_a_saved_copy_guesses_alike(words, value, other):
    predictor, question = Predictor(), f"{words} {other}"
    turn = [Said(question), Called("customer", {"email": other}, [value]), Called("order", {"id": value}, 1)]
    for _ in range(3):
        predictor.learn([], turn, SCHEMAS)
    copy = Predictor.from_json(json.loads(json.dumps(predictor.to_json())))
    assert repr(guesses(copy, question)) == repr(guesses(predictor, question))


def test_a_masked_secret_is_no_argument():
    (root, *_) = items_of(Called("account", {}, {"key": "**********", "id": "A-1"}))
    assert [each for each in root.fields.values() if isinstance(each, str)] == ["A-1"]


@pytest.mark.parametrize("keyword", ["enum", "anyOf", "$ref"])
def test_a_schema_may_have_null_for_a_keyword(keyword):
    schema = {"properties": {"unit": {"default": "km", keyword: None}}}
    assert list(constants_of(schema, "unit").values()) == ["km"]
