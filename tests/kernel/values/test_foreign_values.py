"""Tables, arrays, rows and other libraries' numbers read as plain data. Other bytes than text are a note."""

import array
import asyncio
import json
import sqlite3
from collections import UserList, deque
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from importlib import import_module
from typing import Any

import pytest
from pydantic import BaseModel, computed_field

from fanjoin import Compiler, Kernel, tool
from fanjoin.kernel.values import codec, foreign
from fanjoin.kernel.values.convert import digest, to_json, to_text
from fanjoin.kernel.values.fingerprint import fingerprint
from fanjoin.kernel.values.previews import preview
from support.journals import Notebook
from support.models import Scripted
from support.runs import run_plan, solve, states

CITIES = [{"city": "Oslo", "n": 3}, {"city": "Rome", "n": 4}, {"city": "Bern", "n": 5}]
PNG = b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR"
slow = pytest.mark.slow  # importing the libraries takes a second


class Libraries:
    def __getattr__(self, name):
        return import_module(name)


def sqlite_rows(_):
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    rows = database.execute(
        "select 'Oslo' city, 3 n union all select 'Rome', 4 union all select 'Bern', 5"
    ).fetchall()
    database.close()
    return rows


class OrmRow(UserList):
    _fields, _mapping = ("city", "n"), None


TABLES = [
    sqlite_rows,
    lambda _: [OrmRow(each.values()) for each in CITIES],
    lambda _: dict(enumerate(CITIES)).values(),
    pytest.param(lambda use: use.pandas.DataFrame(CITIES), marks=slow),
    pytest.param(lambda use: use.pandas.DataFrame(CITIES).set_index("city"), marks=slow),
    pytest.param(lambda use: use.pandas.DataFrame(CITIES, index=[7, 2, 9]), marks=slow),
    pytest.param(lambda use: use.pandas.DataFrame(CITIES).to_records(index=False), marks=slow),
    pytest.param(lambda use: use.polars.DataFrame(CITIES), marks=slow),
    pytest.param(lambda use: use.pyarrow.Table.from_pylist(CITIES), marks=slow),
]


def giving(value):
    async def load():
        return value

    return load


async def echo(value):
    return value


async def count(rows: list[dict]) -> int:
    return sum(row["n"] for row in rows)


async def answer_of(expression, value):
    result = await run_plan(f"1. load()\n2. finish({expression})", [giving(value), echo])
    return result.tasks[-1].error or to_json(result.answer)


USES = """1. load()
2. echo($1[0].city)
3. echo($1[*].city)
4. echo(each($1))
5. [len($1), sum(r.n for r in $1), [r.city for r in $1 if r.n > 3], $1[-1].n, $1[1:][0].n, $1[::2][1].n]
6. count($1)
7. by_schema($1)
8. echo(each($1).n)
9. join()"""
USED = ["Oslo", ["Oslo", "Rome", "Bern"], CITIES, [3, 12, ["Rome", "Bern"], 5, 4, 5], 12, 12, [3, 4, 5]]
by_schema = tool(count, name="by_schema", schema={"properties": {"rows": {"type": "array"}}})


@pytest.mark.parametrize("make", TABLES)
async def test_a_table_reads_as_its_rows(make):
    model = Scripted(USES, "Finish(done)")
    result = await solve(Compiler(), model, [giving(make(Libraries())), echo, count, by_schema])
    assert [task.error or to_json(task.value) for task in result.tasks] == [CITIES, *USED]
    assert json.dumps(CITIES) in model.requests[-1].messages[-1].text
    assert result.trace["tasks"][0]["value"] == CITIES


async def resumed(value, plan, tools):
    """The first plan loads the value and pauses. After a resume, the second uses it."""

    @tool(approval=True)
    async def wait():
        pass

    model = Scripted("1. load()\n0. wait(after=[1])\n10. join()", plan, "Finish(done)")
    async with Kernel(
        Compiler(), model=model, tools=[giving(value), wait, *tools], journal=Notebook()
    ) as kernel:
        paused = await kernel.run("Which?", run_id="r")
        return await kernel.resume("r", approve={paused.pending[0].id: True})


@pytest.mark.parametrize("make", TABLES)
async def test_a_table_reads_the_same_after_a_resume(make):
    table = make(Libraries())
    result = await resumed(table, USES.partition("\n")[2].replace("echo", "show"), [show, count, by_schema])
    assert [task.error or to_json(task.value) for task in result.tasks[2:]] == USED
    assert digest(result.tasks[0].value) == digest(table)


async def show(value: str | int | list[str] | dict[str, Any]):
    return value


async def test_a_tool_gets_the_original_that_it_asks_for_and_never_a_stand_in():
    async def first(rows: list[sqlite3.Row]):
        return rows[0].keys()

    async def as_tuples(rows: list[tuple[str, int]]):
        return rows[0]

    rows, plan, tools = (
        sqlite_rows(None),
        "2. first($1)\n3. echo($1)\n4. as_tuples($1)",
        [first, echo, as_tuples],
    )
    live = await run_plan(f"1. load()\n{plan}", [giving(rows), *tools])
    assert [task.value for task in live.tasks[1:]] == [["city", "n"], rows, ("Oslo", 3)]
    later = (await resumed(rows, plan, tools)).tasks[2:]
    assert ["fetch that again" in task.error for task in later[:2]] == [True, True]
    assert later[2].value == ("Oslo", 3)


@slow
async def test_a_frame_stays_a_frame_unless_a_list_is_asked_for():
    import pandas

    async def shape(frame: pandas.DataFrame):
        return frame.shape

    async def names(names: list[str]):
        return names

    plan = "1. load()\n2. shape($1.frame)\n3. names($1.frame)\n4. echo($1.frame)"
    result = await run_plan(
        plan, [giving({"frame": (frame := pandas.DataFrame(CITIES))}), shape, names, echo]
    )
    assert states(result) == ["done", "done", "rejected", "done"]  # its columns' names are not its items
    assert (result.tasks[1].value, result.tasks[3].value is frame) == ((3, 2), True)


@slow
async def test_an_answer_of_a_stated_type_is_filled_from_a_frame():
    class City(BaseModel):
        city: str
        n: int

    load = giving(Libraries().pandas.DataFrame(CITIES))
    result = await run_plan("1. load()\n2. finish($1)", [load], output=list[City])
    assert result.answer == [City(**each) for each in CITIES]


@slow
def test_how_each_kind_is_written():
    import numpy as np
    import pandas as pd
    import polars as pl
    import pyarrow as pa

    sales = pd.DataFrame({"shop": ["a", "a", "b"], "n": [1, 2, 3]})
    gaps = {
        "f": [0.5, np.nan],
        "i": pd.array([1, None]),
        "t": pd.to_datetime(["2024-01-02", None]),
        "s": ["x", None],
    }
    cases = [
        (
            pd.DataFrame(gaps),
            [{"f": 0.5, "i": 1, "t": "2024-01-02T00:00:00", "s": "x"}, dict.fromkeys("fits")],
        ),
        (sales.n, [1, 2, 3]),
        (sales.groupby("shop").n.sum(), {"a": 3, "b": 3}),
        (sales.iloc[0], {"shop": "a", "n": 1}),
        (sales.set_index("shop").n[:2], [{"shop": "a", "n": 1}, {"shop": "a", "n": 2}]),
        (sales.groupby("shop").agg({"n": ["min", "max"]})[:1], [{"shop": "a", "n_min": 1, "n_max": 2}]),
        (sales.describe()[:1], [{"index": "count", "n": 3.0}]),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), [{"a": 1, "a_2": 2}]),
        (pd.Series([1], pd.period_range("2024-01", periods=1, freq="M")), {"2024-01": 1}),
        (pd.DataFrame(), []),
        ([sales.columns, sales.shop.unique(), pd.Categorical(["x"])], [["shop", "n"], ["a", "b"], ["x"]]),
        ([pd.NA, pd.NaT, pd.Timedelta(hours=1)], [None, None, "1:00:00"]),
        ([np.int64(3), np.float32(0.1), np.True_, np.str_("a"), np.array(2)], [3, 0.1, True, "a", 2]),
        (np.array([[0.1, np.nan]], dtype="f4"), [[0.1, None]]),
        (np.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
        (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
        (np.array(["2024-01-02", "NaT"], dtype="M8[ns]"), ["2024-01-02T00:00:00", None]),
        (pl.DataFrame({"d": [date(2024, 1, 2)], "f": [float("nan")]}), [{"d": "2024-01-02", "f": None}]),
        (
            [pl.Series([0.1, 123456.78], dtype=pl.Float32), pa.chunked_array([[1], [None]]), pa.scalar(2)],
            [[0.1, 123456.78], [1, None], 2],
        ),
    ]
    for value, plain in cases:
        assert to_text(value) == preview(value, 1000) == json.dumps(plain)


@slow
def test_frames_that_differ_in_one_middle_row_are_told_apart():
    import pandas

    for length in (70, 30_000, 500_000):
        one = pandas.DataFrame({"n": range(length)})
        (other := one.copy()).loc[length // 2, "n"] = -1
        assert fingerprint(one) == fingerprint(one.copy()) != fingerprint(other)
        assert digest(one) == digest(one.copy()) != digest(other)


@slow
@pytest.mark.parametrize("length", [30_000, 500_000])
async def test_an_approval_does_not_cover_a_table_that_is_changed_in_the_middle(length):
    numbers, saved = Libraries().numpy.zeros(length), []

    async def approver(call, context):
        numbers[length // 2] = 1
        return True

    save = tool(lambda data: saved.append(data), name="save", effect="write", approval=True)
    result = await run_plan("1. load()\n2. save($1)", [giving(numbers), save], approver=approver)
    assert (saved, "changed after they were shown" in result.tasks[1].error) == ([], True)


@slow
async def test_a_long_table_is_read_once_and_in_turns(monkeypatch):
    read, turns = [], []
    monkeypatch.setattr(foreign, "_items", lambda part: read.append((len(turns), len(part))) or part.tolist())

    async def count_turns():
        for _ in range(300):
            turns.append(await asyncio.sleep(0))

    counting = asyncio.create_task(count_turns())
    save = tool(lambda data: None, name="save", effect="write")
    result = await run_plan("1. load()\n2. save($1)", [giving(Libraries().numpy.arange(100_001)), save])
    await counting
    slices = [turn for turn, length in read if length == 5000]
    assert states(result) == ["done"] * 2
    assert 20 <= len(set(slices)) <= len(slices) < 30  # the prompt needs a few more than its twenty


def frames(use):
    pd, np = use.pandas, use.numpy
    times = pd.to_datetime(["2024-01-02 03:04:05.000000006", None]).tz_localize("Europe/Oslo")
    mixed = {"t": times, "c": pd.Categorical(["a", "b"]), "i": pd.array([1, None]), "f": [0.1, np.nan]}
    return [
        pd.DataFrame(mixed, index=[7, 3]),
        pd.DataFrame(CITIES).astype({"city": object}),
        pd.DataFrame(CITIES).groupby("city").agg({"n": ["min", "max"]}),
        pd.DataFrame(np.ones((15_000, 2))),
        pd.DataFrame(CITIES).groupby("city").n.sum(),
        pd.Series([1, 2]),
        np.array([[0.1, np.nan]], dtype="f4"),
        use.polars.DataFrame(CITIES),
        use.pyarrow.Table.from_pylist(CITIES),
    ]


async def approved_overnight(value, hint=Any):
    saved = []

    @tool(effect="write", approval=True)
    async def save(table: hint):
        saved.append(table)

    model = Scripted("1. load()\n2. save($1)\n3. join()", "Finish(done)")
    async with Kernel(Compiler(), model=model, tools=[giving(value), save], journal=Notebook()) as kernel:
        paused = await kernel.run("Save it.", run_id="r")
        return await kernel.resume("r", approve=[paused.pending[0].id]), saved


@slow
async def test_a_frame_is_the_same_frame_after_a_resume():
    for frame in frames(Libraries()):
        for hint in (Any, type(frame)):
            result, [saved] = await approved_overnight(frame, hint)
            assert (result.status, type(saved), repr(saved)) == ("finished", type(frame), repr(frame))
            assert saved is not frame
            assert repr(getattr(saved, "dtypes", None)) == repr(getattr(frame, "dtypes", None))


@slow
async def test_a_frame_that_would_come_back_changed_is_not_given_to_a_tool():
    pandas = Libraries().pandas
    for columns in ({"a": [[1], [2]]}, {"a": [1, "x"]}, {"a": [1], 2: [3]}, {"a": range(500_000)}):
        result, saved = await approved_overnight(pandas.DataFrame(columns))
        assert (saved, "fetch that again" in result.tasks[1].error) == ([], True)


@slow
async def test_without_its_library_a_stored_frame_is_still_its_rows(monkeypatch):
    monkeypatch.setattr(codec, "from_file", lambda kind, data: None)
    _, saved = await approved_overnight(Libraries().pandas.DataFrame(CITIES), list[dict])
    assert saved == [CITIES]


@slow
def test_a_timestamp_keeps_its_nanoseconds_for_a_tool_that_takes_a_datetime():
    async def log(at: datetime): ...

    at = Libraries().pandas.Timestamp(1)
    assert tool(log).signature.validate({"at": at})["at"] is at


@pytest.mark.parametrize(
    ("value", "expression", "expected"),
    [
        (
            array.array("i", [1, 2]),
            "[$1, sum($1), $1 + [3], $1 == [1, 2], 2 in $1]",
            [[1, 2], 3, [1, 2, 3], True, True],
        ),
        (range(3), "[max($1), $1[-1], sorted($1, reverse=True)]", [2, 2, [2, 1, 0]]),
        ({"b": 1, "a": 2}.keys(), "[$1, $1[0]]", [["b", "a"], "b"]),
        ({"\N{MICRO SIGN}g": 1}, "$1.\N{GREEK SMALL LETTER MU}g + 1", 2),
        (deque([1, 2]), "$1[1]", 2),
        (
            sqlite_rows(None),
            "[$1[0][1], [a for a, b in $1], $1[0].keys()]",
            [3, ["Oslo", "Rome", "Bern"], ["city", "n"]],
        ),
        (Decimal("0.10"), "[$1 * 1.5, $1 == 0.1, sum([$1, 0.2]), $1 < 0.2]", ["0.150", True, "0.30", True]),
        (Fraction(1, 4), 'f"{$1:.2f}"', "0.25"),
    ],
)
async def test_expressions_take_them_for_lists_and_numbers(value, expression, expected):
    assert await answer_of(expression, value) == expected


def test_a_prompt_shows_a_decimal_as_a_number_with_all_its_digits():
    assert preview({"price": [Decimal("19.90")]}, 100) == '{"price": [19.90]}'
    assert to_json(Decimal("19.90")) == "19.90"  # JSON's readers would make a float of it


async def test_only_the_part_of_a_huge_table_that_is_used_is_read():
    huge = range(10**15)
    assert preview({"all": huge}, 100).endswith("of 1,000,000,000,000,000 items]}")
    assert await answer_of("[len($1), $1[-1], $1[5:7]]", huge) == [10**15, 10**15 - 1, [5, 6]]
    assert "slice it" in await answer_of("sum($1)", huge)
    assert to_json(huge)[-1] == "... shortened: 3,000 of 1,000,000,000,000,000 items"

    result = await resumed(huge, "2. show(len($1) + $1[1])\n3. show($1[-1])", [show])
    assert result.tasks[2].value == 10**15 + 1
    assert "fetch it again" in result.tasks[3].error
    assert preview(result.tasks[0].value, 500) == preview(huge, 500)


class Scan(BaseModel):
    data: bytes

    @computed_field
    @property
    def size(self) -> int:
        return len(self.data)


@pytest.mark.parametrize("value", [PNG, bytearray(PNG), memoryview(PNG), {"file": [PNG]}, Scan(data=PNG)])
async def test_bytes_that_are_not_text_are_a_note_before_and_after_a_resume(value):
    restored = (await resumed(value, "Finish(done)", [])).tasks[0].value
    for each in (value, restored):
        assert "<16 bytes that are not text>" in preview(each, 200)
        assert "PNG" not in to_text(each)
    assert digest(restored) == digest(value)


def test_bytes_keep_the_digests_that_journals_hold():
    assert digest({"data": b"\xff\x00a"}) == digest({"data": "\\xff\x00a"}) != digest({"data": b"\xfe\x00a"})
    assert digest([Decimal("1.50"), Fraction(1, 3)]) == digest(["1.50", "1/3"])
    assert preview("é\n".encode(), 100) == "é\n"
    assert preview({"scan": bytes(9_000_000)}, 100) == '{"scan": "<9,000,000 bytes that are not text>"}'


async def test_a_write_is_found_in_a_journal_that_took_its_argument_for_text(monkeypatch):
    saved = []

    @tool(effect="write")
    async def save(data):
        saved.append(data)

    async def branch(run, data):
        await run.call(save, {"data": data})
        await run.call(tool(echo, approval=True), {"value": data})

    class Workflow:
        async def solve(self, run, question):
            await run.map(branch, [array.array("i", [1])])
            return "Done."

    async with Kernel(Workflow(), model=Scripted(""), tools=[save], journal=Notebook()) as kernel:
        with monkeypatch.context() as earlier:
            earlier.setattr(foreign, "_reader_of", lambda _: None)
            paused = await kernel.run("Save it.", run_id="r")
        result = await kernel.resume("r", approve={paused.pending[0].id: True})
    assert (result.answer, len(saved)) == ("Done.", 1)
