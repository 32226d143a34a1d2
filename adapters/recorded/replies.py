"""A reply as a recording holds it. No I/O.

Pieces of one text or call are joined, so that people can read them. Their lengths are kept beside them,
since what a planner has read when it stops depends on where the pieces end.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cache
from itertools import accumulate, groupby, pairwise
from typing import Annotated, Any, Literal

from pydantic import PlainValidator, TypeAdapter

from fanjoin.adapters.recorded.requests import as_lines
from fanjoin.kernel.models.model import Commentary, LogProbs, Opaque, Part, Reasoning, TokenCap, ToolCall
from fanjoin.kernel.records import Usage

# What is new with every request, such as its id, is not kept.
_KINDS = {
    kind.__name__: kind for kind in (Reasoning, Commentary, ToolCall, Opaque, TokenCap, LogProbs, Usage)
}
_validator = cache(TypeAdapter[Any])  # making them all at once would slow down every import


def _read_parts(stored: Any) -> list[Part]:
    try:
        return [part for each in stored for part in _pieces(**each)]
    except (TypeError, LookupError, AttributeError) as error:
        raise ValueError(f"one is no part of a reply ({error!r})") from None


@dataclass(kw_only=True)
class Reply:
    """What a model gave for one request. It is "stopped" if its reader left before the end."""

    parts: Annotated[list[Part], PlainValidator(_read_parts)]
    ending: Literal["whole", "stopped", "cut_off", "context_full", "malformed"] = "whole"
    reason: str = ""
    """The words of the error that ended it, if one did."""
    feedback: str = ""
    """What the model is told about a malformed reply."""
    cap: int | None = None
    """The cap on its tokens, if it reached that."""


def reply_json(reply: Reply) -> dict[str, Any]:
    """Only the last usage counts. Log probabilities, which come between all pieces of text, go to the end."""
    parts: list[Part] = [each for each in reply.parts if not isinstance(each, LogProbs | Usage)]
    if values := tuple(value for each in reply.parts if isinstance(each, LogProbs) for value in each.values):
        parts.append(LogProbs(values))
    parts += [each for each in reply.parts if isinstance(each, Usage)][-1:]
    stored = [{"type": "Text", "text": each} if isinstance(each, str) else _typed(each) for each in parts]
    return _without_defaults(reply) | {"parts": list(_joined(list(filter(None, stored))))}


def _typed(part: Any) -> dict[str, Any]:
    kind = next((each for each in type(part).__mro__ if each.__name__ in _KINDS), None)
    return {} if kind is None else {"type": kind.__name__, **_without_defaults(part, kind)}


def _without_defaults(record: Any, kind: Any = None) -> dict[str, Any]:
    values = {each: getattr(record, each.name) for each in fields(kind or record)}
    return {each.name: value for each, value in values.items() if value != each.default}


def _joined(parts: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    def whole_of(part: dict[str, Any]) -> object:
        # A call without an id is whole, like any part that is not streamed.
        return (part["type"], part.get("id")) if "text" in part or "id" in part else id(part)

    for _, group in groupby(parts, whole_of):
        first, *rest = pieces = list(group)
        if field := _streamed_field(first):
            texts = [each[field] for each in pieces]
            first = first | {field: as_lines("".join(texts))}
            if rest:
                first["pieces"] = " ".join(str(len(each)) for each in texts)
            if "name" in first:
                first["name"] = next((each["name"] for each in pieces if each["name"]), "")
        yield first


def _pieces(type: str, pieces: str = "", **given: Any) -> Iterator[Part]:
    if (field := _streamed_field(given)) is None:
        yield _validator(_KINDS[type]).validate_python(given)
        return
    whole = given[field] if isinstance(given[field], str) else "\n".join(given[field])
    # The last piece is the rest, so the text may be edited without its lengths.
    for start, end in pairwise([0, *accumulate(map(int, pieces.split()[:-1])), None]):
        text = whole[start:end]
        yield text if type == "Text" else _validator(_KINDS[type]).validate_python(given | {field: text})
        if "name" in given:
            given["name"] = ""


def _streamed_field(part: dict[str, Any]) -> str | None:
    return next((name for name in ("text", "arguments") if name in part), None)
