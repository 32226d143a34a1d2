"""The file is for people to read, compare and edit."""

import json
import re
import sys
from asyncio import gather

import pytest

from fanjoin import Message, ModelError
from fanjoin.adapters import OpenAIChat, RecordedModel, Request
from support import real_time
from support.command import execute
from support.models import Scripted
from support.provider import provider

VERSION_1 = {
    "version": 1,
    "model": {"name": "function", "provider": "unknown"},
    "exchanges": [
        {
            "request": {"purpose": "ask", "messages": [{"user": ["Tromsø", "Weather?"]}]},
            "replies": [{"parts": [{"type": "Text", "text": ["Snø", "Wind"], "pieces": "2 6"}]}],
        }
    ],
}
TEXT = json.dumps(VERSION_1, indent=2, ensure_ascii=False) + "\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.json"


async def ask(model, text="Tromsø\nWeather?"):
    return [part async for part in model.stream(Request(messages=(Message("user", text),)))]


async def test_the_format(path):
    await ask(RecordedModel(path, Scripted(["Sn", "ø\nWind"])))
    assert path.read_text(encoding="utf-8") == TEXT
    assert list(path.parent.iterdir()) == [path]


async def test_the_order_of_recording_does_not_change_the_file(tmp_path):
    for order in ("abc", "cab"):
        model = RecordedModel(tmp_path / order, Scripted("!"))
        for each in order:
            await ask(model, each)
    assert (tmp_path / "abc").read_bytes() == (tmp_path / "cab").read_bytes()


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        json.dumps(VERSION_1, sort_keys=True).encode(),
    ],
    ids=["windows", "utf-16", "reformatted"],
)
async def test_a_file_as_people_save_it_reads_the_same(path, content):
    path.write_bytes(content)
    assert await ask(RecordedModel(path)) == ["Sn", "ø\nWind"]


async def test_a_reply_can_be_edited(path):
    path.write_text(TEXT.replace("Wind", "A storm at night"), encoding="utf-8")
    assert "".join(await ask(RecordedModel(path))) == "Snø\nA storm at night"


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (TEXT[:60], "line 5"),
        ("<<<<<<< HEAD\n" + TEXT, "line 1"),
        ('{"name": "package"}', "version: "),
        ("[]", "should be a dictionary"),
        (TEXT.replace('"version": 1', '"version": 2'), "version: Input should be 1"),
        (TEXT.replace('"replies"', '"answers"'), "exchanges.0.replies: "),
        (TEXT.replace('"Text"', '"Song"'), "no part of a reply (KeyError('Song'))"),
        (TEXT.replace('"Wind"', "5"), "exchanges.0.replies.0.parts: "),
        (TEXT.replace('"parts"', '"ending": "soon", "parts"'), "should be 'whole'"),
    ],
    ids=range(9),
)
def test_a_broken_file_is_refused_and_left_alone(path, content, problem):
    path.write_text(content, encoding="utf-8")
    with pytest.raises(ValueError, match=f"agent.json cannot be read as a recording: .*{re.escape(problem)}"):
        RecordedModel(path, Scripted("a"))
    assert path.read_text(encoding="utf-8") == content


async def test_a_missing_file_needs_a_model_and_an_empty_one_has_no_replies(path):
    with pytest.raises(FileNotFoundError, match="give RecordedModel a model"):
        RecordedModel(path)
    path.touch()
    with pytest.raises(ModelError, match="was not recorded"):
        await ask(RecordedModel(path))


async def test_a_file_that_cannot_be_written_fails_the_call_for_good(path):
    model = RecordedModel(path / "inner.json", Scripted("a"))
    path.touch()
    with pytest.raises(ModelError, match="cannot record in") as raised:
        await ask(model)
    assert raised.value.fault.kind == "final"


@real_time
async def test_it_holds_no_key(path):
    async with provider("Snow") as (url, _):
        live = OpenAIChat("m", base_url=f"{url}?token=hush1", api_key="hush2", headers={"x-key": "hush3"})
        await ask(model := RecordedModel(path, live))
        await model.aclose()
    assert "hush" not in path.read_text(encoding="utf-8")
    assert "Snow" in await ask(RecordedModel(path))


RECORD = """
import asyncio, sys
from fanjoin import Message
from fanjoin.adapters import FunctionModel, Request
from fanjoin.adapters import RecordedModel

async def reply(request):
    await asyncio.sleep(0.005)
    yield "!"

async def main(path, name):
    model = RecordedModel(path, FunctionModel(reply))
    for number in range(100):
        async for _ in model.stream(Request(messages=(Message("user", f"{name} {number}"),))):
            pass

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.slow
@real_time
async def test_processes_that_share_a_file_lose_nothing(path):
    outcomes = await gather(*(execute(sys.executable, "-c", RECORD, path, name) for name in "abc"))
    assert outcomes == [(0, "", "")] * 3
    assert len(json.loads(path.read_bytes())["exchanges"]) == 300
