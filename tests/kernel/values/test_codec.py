import collections
import dataclasses
import datetime
import enum
import json
import sys
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanjoin.kernel.values.classes import Classes
from fanjoin.kernel.values.codec import Encoder, decode, holds_lost
from fanjoin.kernel.values.convert import to_text


class Colour(enum.StrEnum):
    RED = "red"


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(slots=True)
class Box:
    content: object


class Doubled(pydantic.BaseModel, extra="allow"):
    number: int = pydantic.Field(alias="Number")
    url: pydantic.HttpUrl = pydantic.HttpUrl("https://example.org/")

    @pydantic.field_validator("number")
    @classmethod
    def double(cls, number):
        return 2 * number


def again(value):
    return decode(json.loads(json.dumps(Encoder().encode(value), allow_nan=False)), Classes([]))


keys = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(max_size=3),
    st.binary(max_size=3),
    st.just("$"),
    st.just(Colour.RED),
    st.dates(),
    st.datetimes().map(lambda moment: moment.replace(fold=0)),
    st.timedeltas(),
    st.uuids(),
    st.decimals(allow_nan=False, allow_infinity=False),
    st.ip_addresses(),
)
values = st.recursive(
    keys,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner),
        st.frozensets(keys, max_size=1),
        st.dictionaries(keys, inner, max_size=3),
        st.builds(Box, inner),
        st.builds(Point, inner, inner),
        st.builds(SimpleNamespace, a=inner),
        st.builds(lambda extra: Doubled(Number=2, more=extra), inner),
    ),
    max_leaves=6,
)


@given(values)
def test_a_value_comes_back_as_it_was(value):
    assert (again(value), repr(again(value))) == (value, repr(value))


class Patch(pydantic.BaseModel):
    name: str | None = None
    email: str | None = None
    _seen: int = 0


@dataclasses.dataclass
class Square:
    side: int

    def __post_init__(self):
        self.area = self.side**2


def test_what_equality_does_not_see_comes_back_too():
    patch, moment = (
        Patch(name="x"),
        datetime.datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo")),
    )
    patch._seen = 3
    assert (again(patch).model_dump(exclude_unset=True), again(patch)._seen) == ({"name": "x"}, 3)
    assert (again(Square(3)).area, repr(again(moment))) == (9, repr(moment))


def circular():
    value = []
    value += [value, value]
    return value


def doubling():
    value = ["x"]
    for _ in range(60):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    "make", [object, circular, doubling, lambda: [pydantic.SecretStr("s")], lambda: print]
)
def test_what_has_no_lasting_form_is_marked_and_reads_the_same(make):
    value = make()
    assert (holds_lost(again(value)), to_text(again(value))) == (True, to_text(value))


def test_reading_imports_nothing_and_calls_no_function():
    for name in ("this:s", "os:system", "subprocess:Popen"):
        for stored in (
            {"$": "record", "fields": {"args": "true"}, "excluded": []},
            {"$": "scalar", "value": {"args": "true"}},
        ):
            assert decode(stored | {"class": name}, Classes([])) == {"args": "true"}
    assert "this" not in sys.modules
