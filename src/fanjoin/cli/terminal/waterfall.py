"""A run as a table of bars, drawn from its events."""

from rich.table import Table
from rich.text import Text

from fanjoin.bench.pages.markup import printable
from fanjoin.kernel.records import ModelCall, Task
from fanjoin.kernel.trace.events import Event
from fanjoin.kernel.values.convert import preview

_COLOURS = {"done": "green", "pending": "cyan", "failed": "red", "rejected": "red", "unknown": "red"}
_MAX_CELL_CHARS = 300


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


class Waterfall:
    """A run's tasks and model calls so far, and its answer as it streams."""

    def __init__(self) -> None:
        self._rows: dict[str, Task | ModelCall] = {}
        self.answer = ""

    @property
    def has_rows(self) -> bool:
        return bool(self._rows)

    def update(self, event: Event) -> None:
        match event.type:
            case "task":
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
        for row in list(self._rows.values())[-last if last else 0 :]:
            ended = now if row.ended is None else row.ended
            waited, worked = (
                (row.planned, row.started) if isinstance(row, Task) else (row.ready, row.first_token)
            )
            bar = _bar(waited, worked, ended, bar_width / max(now, 1e-9), bar_width, ".#" if plain else "·█")
            colour = _COLOURS.get(row.state, "yellow") if isinstance(row, Task) else "blue"
            seconds = "" if row.started is None else f"{ended - row.started:.2f} s"
            table.add_row(_cell(_label(row)), Text(bar, colour), seconds, _cell(_outcome(row)))
        return table


def _bar(waited: float, worked: float | None, ended: float, scale: float, width: int, marks: str) -> str:
    start, end = min(int(waited * scale), width - 1), min(round(ended * scale), width)
    if worked is None:
        return " " * start + marks[0] * max(end - start, 1)
    middle = min(int(worked * scale), width - 1)
    return " " * start + marks[0] * (middle - start) + marks[1] * max(end - middle, 1)


def _label(row: Task | ModelCall) -> str:
    if isinstance(row, ModelCall):
        return f"model: {row.purpose}"
    args = preview(list(row.args.values()), _MAX_CELL_CHARS)[1:-1]
    return f"{row.id}. {'edited: ' * (row.original_args is not None)}{row.tool}({args})"


def _outcome(row: Task | ModelCall) -> str:
    if row.state == "pending":
        if row.error is not None:
            return f"trying again after: {row.error}"
        return "waiting" if row.started is None else "running"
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
