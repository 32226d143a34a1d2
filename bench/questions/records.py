"""Questions as JSON: a record a line, or one list of them."""

import json
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from fanjoin.bench.questions.question import (
    ANSWER_NAMES,
    CONVERSATION_NAMES,
    QUESTION_NAMES,
    BadLine,
    Question,
    Row,
    answer_text,
    places_of,
)

_GAP = re.compile(r"(?:[\s,]|(?:#|//).*)*+")
_DECODER = json.JSONDecoder(
    parse_float=Decimal, parse_int=Decimal
)  # the last 0 of 1.50 tells how exact it is


def read(text: str) -> Iterator[Row]:
    for line, record in _records(text):
        listed = _field(QUESTION_NAMES, record, line) if isinstance(record, dict) else None
        for each in listed if isinstance(listed, list) else [record]:
            yield Row(line, _question(each, line), _conversation(each, line) or _conversation(record, line))


def _records(text: str) -> Iterator[tuple[int, Any]]:
    """A list is taken apart here, so that each of its records has a line too."""
    line, counted = 1, 0

    def after_gap(place: int) -> int:
        nonlocal line, counted
        gap = _GAP.match(text, place)
        end = gap.end() if gap else place
        line, counted = line + text.count("\n", counted, end), end
        return end

    place = after_gap(0)
    in_list = text.startswith("[", place)
    place = after_gap(place + in_list)
    while place < len(text) and not (in_list and text[place] == "]"):
        try:
            record, place = _DECODER.raw_decode(text, place)
        except json.JSONDecodeError as error:
            where = f"column {error.colno}" + f" of line {error.lineno}" * (error.lineno != line)
            raise BadLine(line, f"this is not JSON: {error.msg.removesuffix(' at')} at {where}") from None
        except (RecursionError, ArithmeticError):
            raise BadLine(line, "this is nested too deeply, or holds too large a number") from None
        yield line, record
        place = after_gap(place)
    if in_list and place == len(text):
        raise BadLine(line, "the file ends before its list does")
    if in_list and after_gap(place + 1) < len(text):
        raise BadLine(line, 'more follows the list; a record looks like {"question": "...", "answer": "..."}')


def _question(record: Any, line: int) -> Question:
    fields = record if isinstance(record, dict) else {"question": record}
    text, answer = _field(QUESTION_NAMES, fields, line), _field(ANSWER_NAMES, fields, line)
    if not isinstance(text, str) or not text.strip():
        raise BadLine(line, 'there is no "question" with text in this record')
    answers = [each for each in (answer if isinstance(answer, list) else [answer]) if each is not None]
    if not all(isinstance(each, str | bool | Decimal) for each in answers):
        raise BadLine(line, "an answer is text, a number or a list of those")
    right = tuple(filter(None, map(answer_text, answers)))
    return Question(text.strip(), right[0] if len(right) == 1 else right or None)


def _conversation(record: Any, line: int) -> str:
    name = _field(CONVERSATION_NAMES, record, line) if isinstance(record, dict) else None
    return str(name).strip() if isinstance(name, str | Decimal) else ""


def _field(names: Sequence[str], record: dict[str, Any], line: int) -> Any:
    keys = list(record)
    found = [keys[place] for place in places_of(names, keys)]
    if len(found) > 1:
        raise BadLine(line, f"there are both {found[0]!r} and {found[1]!r}; keep one")
    return record[found[0]] if found else None
