"""A request as a recording holds it, and how two of them differ. No I/O."""

import difflib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any

from fanjoin.kernel.models.model import Message, Request
from fanjoin.kernel.values.convert import to_json
from fanjoin.kernel.values.previews import shorten

_MAX_DIFF_LINES = 40
_MAX_LINE_CHARS = 200


def as_lines(text: str) -> str | list[str]:
    """Text of several lines is stored as a list, which people can read and `diff` can compare."""
    return text.split("\n") if "\n" in text else text


def request_json(request: Request) -> dict[str, Any]:
    """What decides the reply. The cap, the ids of calls and opaque parts may differ from run to run."""
    fields = {
        "purpose": request.purpose,
        "messages": [_message_json(each) for each in request.messages],
        "tools": [
            {"name": each.name, "description": as_lines(each.description), "schema": to_json(each.schema)}
            for each in request.tools
        ],
        "serial_tool_calls": not request.parallel_tool_calls,
        "temperature": request.temperature and float(request.temperature),
        "logprobs": request.logprobs,
        "output_schema": to_json(request.output_schema),
    }
    return {name: value for name, value in fields.items() if value}


def key_of(request: Mapping[str, Any]) -> str:
    """Equal for equal requests. In the order of their keys, the turns of a conversation lie together."""
    turns = [json.dumps(each, sort_keys=True) for each in request.get("messages", ())]
    return "\t".join(turns) + "\0" + json.dumps({**request, "messages": None}, sort_keys=True)


def difference(request: Mapping[str, Any], recorded: Iterable[Mapping[str, Any]]) -> str:
    """A diff from the recorded request that shares the most words with this one."""
    lines = list(_lines(request))
    words = _words(lines)

    def distance(others: list[str]) -> int:
        theirs = _words(others)
        return (words - theirs).total() + (theirs - words).total()

    nearest = min((list(_lines(each)) for each in recorded), key=distance)
    shown: list[str] = []
    for change, start, end, new_start, new_end in difflib.SequenceMatcher(None, nearest, lines).get_opcodes():
        if change != "equal":
            old, new = nearest[start:end], lines[new_start:new_end]
            # A long line is shown from just before the place where it differs.
            pairs = zip(old[0], new[0], strict=False) if old and new else ()
            skip = max(len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))) - _MAX_LINE_CHARS // 2, 0)
            for sign, side in (("-", old), ("+", new)):
                side[:1] = [f"...{each[skip:]}" if skip else each for each in side[:1]]
                shown += [f"{sign} {shorten(each, _MAX_LINE_CHARS)}" for each in side]
    if len(shown) > _MAX_DIFF_LINES:
        shown[_MAX_DIFF_LINES:] = [f"and {len(shown) - _MAX_DIFF_LINES} more lines"]
    return "\n".join(shown)


def _message_json(message: Message) -> dict[str, Any]:
    details = {
        "attachments": [str(each) for each in message.attachments],  # a label has the content's digest
        "tool_calls": [{"name": each.name, "arguments": each.arguments} for each in message.tool_calls],
        "is_error": message.is_error,
    }
    return {message.role: as_lines(message.text), **{name: value for name, value in details.items() if value}}


def _lines(value: Any, path: str = "") -> Iterator[str]:
    """One line for each value, with no index in its path, so that an insertion changes no other line."""
    if isinstance(value, Mapping) and value:
        for name, each in sorted(value.items()):
            yield from _lines(each, f"{path}.{name}" if path else name)
    elif isinstance(value, list) and value:
        for each in value:
            yield from _lines(each, path)
    else:
        yield f"{path.removeprefix('messages.')}: {json.dumps(value, ensure_ascii=False)}"


def _words(lines: list[str]) -> Counter[str]:
    return Counter(word for line in lines for word in line.split())
