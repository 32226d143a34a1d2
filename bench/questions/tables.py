"""Questions as a table. Its header tells which delimiter it has, and where its rows begin."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from fanjoin.bench.questions.question import (
    ANSWER_NAMES,
    CONVERSATION_NAMES,
    QUESTION_NAMES,
    BadLine,
    Question,
    Row,
    places_of,
)

_ONE_COLUMN = "\0"  # no text holds it, so commas need no quotes
_DELIMITERS = (_ONE_COLUMN, ",", ";", "\t", "|")
_MOST_TITLE_LINES = 50


class _Header(NamedTuple):
    """A table's header row: its line, its delimiter and its columns' names."""

    line: int
    delimiter: str
    names: list[str]


def has_columns(text: str) -> bool:
    header = _find_header(text.split("\n"))
    others = ANSWER_NAMES + CONVERSATION_NAMES
    return header is not None and bool(places_of(others, header.names) or header.delimiter == "\t")


def read(text: str) -> Iterator[Row]:
    if not text.strip():
        return
    lines = text.split("\n")
    header = _find_header(lines) or _implied_header(lines)
    columns = [places_of(names, header.names) for names in (QUESTION_NAMES, ANSWER_NAMES, CONVERSATION_NAMES)]
    for places in columns:
        if len(places) > 1:
            raise BadLine(header.line, f"two columns are named {header.names[places[0]]!r}; keep one")
    named = max(place for place, name in enumerate(header.names, 1) if name)
    for line, cells in _rows(lines, header.delimiter, after=header.line):
        if len(cells) > len(header.names) and any(cells[named:]):
            raise BadLine(
                line,
                "this row has more cells than the header; "
                f"put quotes around text that holds {header.delimiter!r}",
            )
        cells += [""] * len(header.names)
        question, answer, conversation = (cells[places[0]] if places else "" for places in columns)
        if not question:
            raise BadLine(line, f"this row has nothing under {header.names[columns[0][0]]!r}")
        if not places_of(QUESTION_NAMES, [question]):  # or else it is the header again
            yield Row(line, Question(question, answer or None), conversation)


def _find_header(lines: list[str]) -> _Header | None:
    """A title may say "Questions" too, so the row that looks most like a header wins, and then the first."""
    found = [
        _Header(number, delimiter, names)
        for number, line in enumerate(islice(lines, _MOST_TITLE_LINES), 1)
        for delimiter in _DELIMITERS
        if places_of(QUESTION_NAMES, names := _cells(line, delimiter))
    ]

    def likeness(header: _Header) -> tuple[bool, bool, int, int]:
        several = sum(map(bool, header.names)) > 1
        return bool(places_of(ANSWER_NAMES, header.names)), several, -header.line, len(header.names)

    return max(found, key=likeness, default=None)


def _implied_header(lines: list[str]) -> _Header:
    """Without a header, a table is read only if every row plainly opens with a question."""
    for delimiter in _DELIMITERS:
        with suppress(BadLine):
            if all(cells[0].endswith("?") for _, cells in _rows(lines, delimiter, after=0)):
                return _Header(0, delimiter, ["question", "answer"])
    first = next(number for number, line in enumerate(lines, 1) if line.strip())
    raise BadLine(first, 'there is no header; name one column "question" and, if you have them, one "answer"')


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    return []


def _rows(lines: list[str], delimiter: str, *, after: int) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line on which it begins."""
    source = (f"{line.rstrip(' ')}\n" for line in lines[after:])
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = after + 1
    try:
        for row in reader:
            if "".join(row).strip(" \t,;"):
                yield line, [cell.strip() for cell in row]
            line = after + reader.line_num + 1
    except csv.Error as error:
        advice = 'a cell that opens with a quote must end with one, and any within it is written ""'
        raise BadLine(line, f"{error if 'limit' in str(error) else advice}") from None
