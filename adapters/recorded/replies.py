"""A reply as a recording holds it. No I/O.

Pieces of one text or call are joined, so that people can read them. Their lengths are kept beside them,
since what a planner has read when it stops depends on where the pieces end.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import MISSING, dataclass, fields
from functools import cache
from itertools import groupby
from typing import Any, Literal, get_args

from pydantic import TypeAdapter

from fanjoin.adapters.recorded.requests import as_lines, as_text
from fanjoin.kernel.models.model import Accepted, Commentary, LogProbs, Part, ResponseInfo, ToolCall
from fanjoin.kernel.records import Usage

Ending = Literal["whole", "stopped", "cut_off", "context_full", "malformed"]

_KINDS: dict[str, Any] = {
    "Text" if kind is str else kind.__name__: kind
    for kind in (Commentary, *get_args(Part))  # a subclass comes before its base
}
_STREAMED_FIELDS = ("text", "arguments")


@dataclass(kw_only=True)
class Reply:
    """What a model gave for one request. It is "stopped" if its reader left before the end."""

    parts: list[Part]
    ending: Ending = "whole"
    reason: str = ""
    """The words of the error that ended it, if one did."""
    feedback: str = ""
    """What the model is told about a malformed reply."""
    cap: int | None = None
    """The cap on its tokens, if it reached that."""


def reply_json(reply: Reply) -> dict[str, Any]:
    parts = [_part_json(each) for each in _worth_keeping(reply.parts)]
    return _without_defaults(reply) | {"parts": list(_joined(parts))}


def read_reply(stored: Mapping[str, Any]) -> Reply:
    """Raises `ValueError`, `TypeError`, `LookupError` or `AttributeError` if it is not a reply."""
    reply: Reply = Reply(**{**stored, "parts": [part for each in stored["parts"] for part in _pieces(each)]})
    _validator(Ending).validate_python(reply.ending)
    _validator(int | None).validate_python(reply.cap, strict=True)
    return reply


def _worth_keeping(parts: list[Part]) -> list[Part]:
    """Without what is new with every request, such as its id.

    Only the last usage counts, and what would come between every two pieces of text goes to the end.
    """
    logprobs = tuple(value for each in parts if isinstance(each, LogProbs) for value in each.values)
    kept: list[Part] = [
        each for each in parts if not isinstance(each, Accepted | ResponseInfo | LogProbs | Usage)
    ]
    usages = [each for each in parts if isinstance(each, Usage)]
    return [*kept, *([LogProbs(logprobs)] if logprobs else []), *usages[-1:]]


def _part_json(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "Text", "text": part}
    name, kind = next((name, kind) for name, kind in _KINDS.items() if isinstance(part, kind))
    return {"type": name, **_without_defaults(part, kind)}


def _without_defaults(record: Any, kind: Any = None) -> dict[str, Any]:
    values = {each: getattr(record, each.name) for each in fields(kind or record)}
    return {
        each.name: list(value) if isinstance(value, tuple) else value
        for each, value in values.items()
        if each.default is MISSING or value != each.default
    }


def _joined(parts: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    def whole_of(numbered: tuple[int, dict[str, Any]]) -> object:
        number, part = numbered  # a call without an id is whole, like any part that is not streamed
        return part.get("id", number) if "arguments" in part else part["type"] if "text" in part else number

    for _, group in groupby(enumerate(parts), whole_of):
        first, *rest = pieces = [part for _, part in group]
        if field := _streamed_field(first):
            texts = [each[field] for each in pieces]
            first = first | {field: as_lines("".join(texts))}
            if rest:
                first["pieces"] = " ".join(str(len(each)) for each in texts)
            if "name" in first:
                first["name"] = next((each["name"] for each in pieces if each["name"]), "")
        yield first


def _pieces(stored: Mapping[str, Any]) -> Iterator[Part]:
    given = dict(stored)
    if (name := given.pop("type")) not in _KINDS:
        raise ValueError(f"{name!r} is no type of part")
    kind, lengths = _KINDS[name], given.pop("pieces", "").split()
    if (field := _streamed_field(given)) is None:
        yield _validator(kind).validate_python(given)
        return
    for text in _split(as_text(given[field]), map(int, lengths[:-1])):
        yield text if kind is str else _validator(kind).validate_python(given | {field: text})
        if kind is ToolCall:
            given["name"] = ""


def _split(text: str, lengths: Iterable[int]) -> Iterator[str]:
    """The last piece is the rest, so the text may be edited without its lengths."""
    start = 0
    for length in lengths:
        yield text[start : start + length]
        start += length
    yield text[start:]


def _streamed_field(part: Mapping[str, Any]) -> str | None:
    return next((name for name in _STREAMED_FIELDS if name in part), None)


@cache
def _validator(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
