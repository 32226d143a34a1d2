import pytest

from fanjoin.bench.cases.tau import FILES, replay
from support import data
from support.sampling import sample_or_whole

FAULTS = ("past the record", "other answers", "unrecorded calls", "invalid calls")


@sample_or_whole
@pytest.mark.parametrize("as_plans", [False, True], ids=["as recorded", "as plans"])
async def test_the_native_compiler_makes_no_more_model_calls_than_the_recording(whole, as_plans):
    conversations = [each for name in (FILES if whole else FILES[1:]) for each in data.public(name)]
    for conversation in conversations if whole else conversations[::16]:
        counts = await replay(conversation, as_plans=as_plans)
        assert [each for each in FAULTS if counts[each]] == [], conversation["id"]
        assert counts["model calls"] == counts["turns"] - counts["turns in plans"] + counts["plans"]


async def test_a_turn_joins_a_plan_only_if_its_arguments_could_be_written_there():
    def turn(name, result, **arguments):
        call = {"name": name, "effect": "read", "arguments": arguments, "result": result, "error": False}
        return {"role": "model", "text": "", "calls": [call]}

    steps = [
        {"role": "user", "text": "I am ada."},
        turn("user", {"orders": ["o1"]}, id="ada"),
        turn("order", "two books", id="o1"),
        turn("search", [], query="books"),
        {"role": "model", "text": "None.", "calls": []},
    ]
    counts = await replay({"steps": steps}, as_plans=True)
    assert +counts == {"turns": 4, "turns with calls": 3, "turns in plans": 2, "plans": 1, "model calls": 3}
