import pytest
from hypothesis import given
from hypothesis import strategies as st

from fanjoin import ModelError
from fanjoin.adapters.sse import MAX_EVENT_CHARS, EventReader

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
