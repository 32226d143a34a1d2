"""A run as a table of bars, drawn from its events."""

import re
from collections import defaultdict
from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from fanjoin.bench.pages.labels import NOT_TAKEN, as_written, number_of, state_of
from fanjoin.bench.pages.markup import printable
from fanjoin.kernel.records import ModelCall, Task
from fanjoin.kernel.trace.events import Event
from fanjoin.kernel.values.previews import preview

_COLOURS = {"done": "green", "pending": "cyan", NOT_TAKEN: "dim"} | dict.fromkeys(
    ("failed", "rejected", "unknown"), "red"
)
_ITEM_KEY = re.compile(r"\d+(-\d+)*")
_MAX_CELL_CHARS = 300

_Row = tuple[Task | ModelCall, int | None]
"""With its index in its line, if it is an item."""


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


class Waterfall:
    """A run's tasks and model calls so far, and its answer as it streams."""

    def __init__(self) -> None:
        self._rows: dict[str, Task | ModelCall] = {}
        self._items: dict[str, dict[tuple[int, ...], Task]] = defaultdict(dict)
        """By the path of their line, and then by their place in it."""
        self.answer = ""

    @property
    def has_rows(self) -> bool:
        return bool(self._rows)

    def update(self, event: Event) -> None:
        match event.type:
            case "task":
                line, _, key = event.path.rpartition("/")
                if line in self._rows and _ITEM_KEY.fullmatch(key):
                    self._items[line][tuple(map(int, key.split("-")))] = event.task
                else:
                    self._rows[event.path] = event.task
            case "model_call":
                self._rows[event.path] = event.call
            case "answer_delta":
                self.answer += event.text
            case "answer_reset":
                self.answer = ""

    def table(self, now: float, width: int, *, last: int | None = None, plain: bool = False) -> Table:
        """Dots are time spent waiting, for inputs, a limit or a first token. Blocks are work."""
        bar_width = max(width // 4, 8)
        table = Table(box=None, show_header=False, pad_edge=False, padding=(0, 1), width=width)
        table.add_column(no_wrap=True, overflow="crop" if plain else "ellipsis", ratio=1)
        table.add_column(no_wrap=True, width=bar_width)
        table.add_column(no_wrap=True, justify="right")
        table.add_column(no_wrap=True, overflow="crop" if plain else "ellipsis", ratio=1)
        for row, index in _latest(list(self._in_order()), last):
            ended = now if row.ended is None else row.ended
            waited, worked = (
                (row.planned, row.started) if isinstance(row, Task) else (row.ready, row.first_token)
            )
            bar = _bar(waited, worked, ended, bar_width / max(now, 1e-9), bar_width, ".#" if plain else "·█")
            colour = _COLOURS.get(state_of(row), "yellow") if isinstance(row, Task) else "blue"
            seconds = "" if row.started is None else f"{ended - row.started:.2f} s"
            label = Text("" if index is None else "  ") + _cell(_label(row, index))
            table.add_row(label, Text(bar, colour), seconds, _cell(_outcome(row)))
        return table

    def _in_order(self) -> Iterator[_Row]:
        # Copies, since the live display is drawn in another thread.
        for path, row in self._rows.copy().items():
            yield row, None
            items = self._items.get(path, {}).copy()
            yield from ((items[key], index) for index, key in enumerate(sorted(items)))


def _latest(rows: list[_Row], most: int | None) -> list[_Row]:
    """Those that have not ended are kept first, since an early line's items may outlast the later lines."""
    kept = sorted(range(len(rows)), key=lambda at: rows[at][0].state == "pending")[-most if most else 0 :]
    return [rows[at] for at in sorted(kept)]


def _bar(waited: float, worked: float | None, ended: float, scale: float, width: int, marks: str) -> str:
    start, end = min(int(waited * scale), width - 1), min(round(ended * scale), width)
    if worked is None:
        return " " * start + marks[0] * max(end - start, 1)
    middle = min(int(worked * scale), width - 1)
    return " " * start + marks[0] * (middle - start) + marks[1] * max(end - middle, 1)


def _label(row: Task | ModelCall, index: int | None) -> str:
    if isinstance(row, ModelCall):
        return f"model: {row.purpose}"
    edited = "edited: " * (row.original_args is not None)
    return f"{number_of(row, index)} {edited}{as_written(row, _MAX_CELL_CHARS)}"


def _outcome(row: Task | ModelCall) -> str:
    if row.state == "pending":
        if row.error is not None:
            return f"trying again after: {row.error}"
        return "waiting" if row.started is None else "running"
    if state_of(row) == NOT_TAKEN:
        return NOT_TAKEN
    if isinstance(row, ModelCall) and row.state in ("done", "cancelled"):
        tokens = f"{row.usage.input_tokens} tokens in, {row.usage.output_tokens} out"
        return f"about {tokens}" if row.usage.estimated else tokens
    return (
        preview(row.value, _MAX_CELL_CHARS)
        if isinstance(row, Task) and row.state == "done"
        else f"{row.state}: {row.error}"
    )


def _cell(text: str) -> Text:
    return Text(one_line(text[:_MAX_CELL_CHARS]))  # as `Text`, so that brackets are not read as markup
