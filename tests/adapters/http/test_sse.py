import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fanjoin import ModelError
from fanjoin.adapters.http.sse import MAX_EVENT_CHARS, EventReader

lines = st.text(
    st.characters(exclude_characters="\r\n", codec="utf-8") | st.sampled_from("\u2028\x85 :"), min_size=1
)


@given(
    st.lists(st.lists(lines, min_size=1, max_size=3), max_size=4),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 9),
)
def test_events_survive_any_line_ending_and_any_cut(events, ending, size):
    written = "\ufeff" + "".join(
        ": comment\n" + "".join(f"data: {line}\n" for line in each) + "\n" for each in events
    )
    body, reader = written.replace("\n", ending).encode(), EventReader()
    read = [event for start in range(0, len(body), size) for event in reader.feed(body[start : start + size])]
    assert read == [("", "\n".join(each)) for each in events]


@pytest.mark.parametrize("piece", [b"x" * 100_000, b"data: " + b"x" * 100_000 + b"\n"], ids=["line", "event"])
def test_what_never_ends_is_refused(piece):
    reader = EventReader()
    with pytest.raises(ModelError, match="more than 8,000,000 characters"):
        list(map(reader.feed, [piece] * (MAX_EVENT_CHARS // 100_000 + 1)))


def by_the_standard(body):
    events, kind, data = [], "", []
    for line in re.split(r"\r\n|\r|\n", body.decode(errors="replace").removeprefix("\ufeff"))[:-1]:
        name, value = re.fullmatch(r"([^:]*):? ?(.*)", line).groups()
        if not line:
            events, kind, data = [*events, (kind, "\n".join(data))], "", []
        elif name == "data":
            data.append(value)
        elif name == "event":
            kind = value.strip()
    return [event for event in events if event[1]]


FRAGMENTS = [
    b"data",
    b"data:",
    b"event:",
    b"id:",
    b":",
    b" ",
    b"x",
    b"\n",
    b"\n\n",
    b"\r",
    b"\xff",
    b"\xe2\x80",
]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*FRAGMENTS, *(each.encode() for each in "\ufeff\u2028🙂")]), max_size=40),
    st.sets(st.integers(0, 100)),
)
def test_any_bytes_cut_anywhere_are_read_as_the_standard_says(fragments, cuts):
    body, reader = b"".join(fragments), EventReader()
    pieces = [body[start:end] for start, end in pairwise([0, *sorted(cuts), 1000])]
    assert [event for piece in pieces for event in reader.feed(piece)] == by_the_standard(body)


def test_a_long_stream_of_small_events_is_not_refused():
    reader = EventReader()
    assert sum(len(reader.feed(b"data: " + b"x" * 100_000 + b"\n\n")) for _ in range(100)) == 100
