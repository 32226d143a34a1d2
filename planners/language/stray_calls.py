"""Telling an answer from a tool call that is written in a form which nothing reads."""

import ast
import json
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from fanjoin.planners.language.labels import strip_thinking
from fanjoin.planners.language.scanner import fold

STRAY_CALL = "That was written as a tool call, but not in a form that runs, so nothing ran. It is no answer."

# These bound the work on a huge reply. A call that goes on for longer is known by its start.
_MAX_LINES = 500
_MAX_CALL_CHARS = 2000

_NAME_KEYS = ("name", "tool", "tool_name", "function", "action")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "tool_input", "action_input")
_WRAPPER_KEYS = ("tool_calls", "tool_call", "function", "function_call")

_ANSWER_LABEL = re.compile(r"^[ \t*#]{0,8}final answer\**:\**\s*", re.IGNORECASE | re.MULTILINE)
_TAG = re.compile(
    r"(?<!`)(?:<(?:tool_?call|tool_use|function_call)s?>|\[TOOL_CALLS\]|<\|python_tag\|>|<function=)"
    r"(?:\s*+[{\[<]|\s*+[\w.-]++[(\[{>\n])",
    re.IGNORECASE,
)
_LINE = re.compile(r"^ {0,3}(?:(?P<fence>```)(?:\w*+[ \t]*+(?P<bare>\r?$))?|(?=\S))", re.MULTILINE)
_LEAD_IN = re.compile(
    r"[`*# ]{0,8}(?P<item>(?:(?:Step |\()?\d{1,9}[.):,]|[-*] )\** *`?)?"
    r"(?:Action:\** *`?)?(?:\w{1,20}: (?=\{))?",
    re.IGNORECASE,
)
_CALL = re.compile(r"\[?(?P<name>[^\W\d][\w.-]*+)\(")
# As ReWOO and the ReAct paper write them.
_BRACKETED_CALL = re.compile(r"(?:#E\d+ *= *|^Action ?\d*: *)([\w.-]++)(?:\[|\s*Action Input:)", re.MULTILINE)
_BRACKET = re.compile(r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|[()]""", re.DOTALL)
_AFTER_CALL = re.compile(r"[ \t`*.;)\]]*+(?:$|\r|#|- |,\s*+(?:\Z|[\w.-]++\())", re.MULTILINE)
_BROKEN_JSON = re.compile(r'[\[{\s]++"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:')
_decode = json.JSONDecoder(strict=False).raw_decode


def tries_to_call(
    text: str, tool_names: Collection[str], *, in_lists: bool = False, as_json: bool = True
) -> bool:
    """Whether a reply holds a call in tags, or on lines of its own as Python or as JSON.

    A call within a sentence, a list or a fenced program is only quoted. So is one within a labelled answer.

    Args:
        in_lists: Whether one in a list counts, as no call has been made that the list could report.
        as_json: Whether JSON counts. An answer that was asked for as JSON may well look like a call.
    """
    if not tool_names:
        return False
    if (
        not as_json
        and _ANSWER_LABEL.sub("", strip_thinking(text)).removeprefix("```json").lstrip()[:1] in "{["
    ):
        return False
    names = {name.lower() for name in tool_names}
    before, *answer = _ANSWER_LABEL.split(strip_thinking(text), maxsplit=1)
    return (
        bool(_TAG.search(before))
        or any(name.lower() in names for name in _BRACKETED_CALL.findall(before))
        or any(
            _is_call(each, names, is_first=in_lists or not index)
            for index, each in enumerate(_starts(before))
        )
        or any(_TAG.match(each) or _is_call(next(_starts(each), ""), names) for each in answer)
    )


def _starts(text: str) -> Iterator[str]:
    """The text from the start of each line on. Of the lines in a code fence, only the first counts."""
    in_fence, counts = False, True
    for line in islice(_LINE.finditer(text), _MAX_LINES):
        if line["fence"]:
            in_fence, counts = not in_fence, True
        if counts and line["bare"] is None:
            yield text[line.end() : line.end() + _MAX_CALL_CHARS]
            counts = not in_fence


def as_python(line: str) -> list[ast.stmt] | None:
    """The line's statements, if it is Python. It may hold a `$1`, and open a block. Nothing is run."""
    code = re.sub(r"\$\{?(\d+)\}?", r"line\1", line[:_MAX_CALL_CHARS].strip().rstrip("`"))
    for ending in ("", " pass", " else None"):
        with (
            warnings.catch_warnings(action="ignore"),
            suppress(SyntaxError, ValueError, RecursionError, MemoryError),
        ):
            return ast.parse(code + ending).body
    return None


def _is_call(text: str, names: set[str], *, is_first: bool = True) -> bool:
    lead_in = _LEAD_IN.match(fold(text))
    assert lead_in is not None
    if lead_in["item"] and not is_first:
        return False
    text = text[lead_in.end() :]
    call, line = _CALL.match(text), text.partition("\n")[0]
    if call and call["name"].lower().removeprefix("functions.") in names and _ends_its_line(text, call.end()):
        return True
    called = {each["name"].lower() for each in _CALL.finditer(line)} | set(re.findall(r"key=(\w+)", line))
    if called & names and not lead_in.group().startswith("#") and _calls_one_of(names, as_python(line) or []):
        return True
    if not text.startswith(("{", "[")):
        return False
    try:
        return _is_json_call(_decode(text)[0], names)
    except (ValueError, RecursionError):
        return bool((head := _BROKEN_JSON.match(text)) and head[1].lower() in names)


def _calls_one_of(names: set[str], statements: list[ast.stmt]) -> bool:
    """`Note: search("a")` is Python too, as an annotation."""
    nodes = (node for each in statements if not isinstance(each, ast.AnnAssign) for node in ast.walk(each))
    return any(isinstance(each, ast.Name) and each.id.lower() in names for each in nodes)


def _ends_its_line(text: str, at: int) -> bool:
    """Whether no words follow the call whose arguments begin here."""
    depth = 1
    for found in _BRACKET.finditer(text, at):
        if not (depth := depth + (found.group() == "(") - (found.group() == ")")):
            return bool(_AFTER_CALL.match(text, found.end()))
    return True


def _is_json_call(value: Any, names: set[str]) -> bool:
    if isinstance(value, list):
        return bool(value) and _is_json_call(value[0], names)
    if not isinstance(value, dict):
        return False
    is_named = any(isinstance(name := value.get(key), str) and name.lower() in names for key in _NAME_KEYS)
    if is_named and any(key in value for key in _ARGUMENT_KEYS):
        return True
    return any(_is_json_call(value.get(key), names) for key in _WRAPPER_KEYS)
