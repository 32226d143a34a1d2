"""Teaching a prefetcher, and keeping what it has learnt."""

import json

import pytest

from fanjoin import Kernel, Message, Prefetcher, ReAct
from support.orders import QUESTION, Clerk, Orders, calling, taught
from support.runs import solve


async def guessed(prefetcher, question=QUESTION, **options):
    shop = Orders()
    await solve(calling(after=5), tools=shop.tools(), question=question, prefetcher=prefetcher, **options)
    return [each[:2] for each in shop.calls]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_saved_one_guesses_the_same_and_holds_nobody_s_words(tmp_path, encoding):
    path = tmp_path / "learnt.json"
    (await taught()).save(path)
    text = path.read_text()
    assert json.loads(text)["version"] == 1
    assert not any(each in text for each in ("A-107", "P-107", "Oslo", "Where"))
    assert list(tmp_path.iterdir()) == [path]
    path.write_text(json.dumps(json.loads(text), indent=2), encoding=encoding, newline="\r\n")
    loaded = Prefetcher.load(path, show=True)
    assert (await guessed(loaded), loaded.show) == ([("order", "A-500"), ("parcel", "P-500")], True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value"),
        ("[]", "not written by Prefetcher.save"),
        ('{"version": 1, "run_id": "a trace"}', "not written by Prefetcher.save"),
        ('{"version": 2}', "version is 2.*upgrade"),
        ('{"version": 1, "learnt": {"rules": 3}}', "rules"),
    ],
)
def test_a_file_that_cannot_be_loaded_is_named_with_the_cause(tmp_path, text, cause):
    (path := tmp_path / "learnt.json").write_text(text)
    with pytest.raises(ValueError, match=f"(?s)learnt.json: .*{cause}"):
        Prefetcher.load(path)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["results", "traces", "a file"])
async def test_it_learns_across_the_turns_of_saved_conversations(tmp_path, form):
    results = []
    for number in range(100, 120):
        order, parcel = ("order", {"id": f"A-{number}"}), ("parcel", {"code": f"P-{number}"})
        first = await solve(calling(order), tools=Orders().tools(), question=f"Show order A-{number}.")
        second = await solve(
            calling(parcel), tools=Orders().tools(), question="Track it.", history=first.messages
        )
        results += [first, second]
    (path := tmp_path / "traces.jsonl").write_text("\n".join(json.dumps(each.trace) for each in results))
    prefetcher = Prefetcher()
    prefetcher.learn({"results": results, "traces": (each.trace for each in results), "a file": path}[form])

    assert await guessed(prefetcher, "Show order A-500.") == [("order", "A-500")]
    call = {"id": "c", "type": "function", "function": {"name": "order", "arguments": '{"id": "A-500"}'}}
    history = [
        Message("user", "Show order A-500."),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": '{"parcel": "P-9", "status": "packed"}'},
        Message("assistant", "It is packed."),
    ]
    assert await guessed(prefetcher, "Track it.", history=history) == [("parcel", "P-9")]
    assert await guessed(prefetcher, "Track it.") == []


async def test_no_traces_teach_nothing_and_what_is_none_is_refused():
    (prefetcher := Prefetcher()).learn([])
    assert await guessed(prefetcher) == []
    with pytest.raises(ValueError, match="item 1 is not a trace"):
        prefetcher.learn([{"question": QUESTION}])


def test_bad_settings_raise_at_once():
    with pytest.raises(TypeError, match="prefetcher must be a Prefetcher"):
        Kernel(ReAct(), model=Clerk(), prefetcher=True)
    with pytest.raises(ValueError, match="max_guesses"):
        Prefetcher(max_guesses=0)
