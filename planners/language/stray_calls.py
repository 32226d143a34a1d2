"""Telling an answer from a tool call that is written in a form which nothing reads."""

import ast
import json
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from fanjoin.kernel.tools.names import folded, tool_named
from fanjoin.planners.language.identifiers import NAME_CHARS, NAME_START
from fanjoin.planners.language.labels import strip_thinking
from fanjoin.planners.language.scanner import fold

STRAY_CALL = "That was written as a tool call, but not in a form that runs, so nothing ran. It is no answer."

# These bound the work on a huge reply. A call that goes on for longer is known by its start.
_MAX_LINES = 500
_MAX_CALL_CHARS = 2000

_NAME_KEYS = ("name", "tool", "tool_name", "function", "action", "recipient_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "tool_input", "action_input")
_WRAPPER_KEYS = ("tool_calls", "tool_call", "tool_uses", "function", "function_call", "functionCall")

_ANSWER_LABEL = re.compile(r"^[ \t*#]{0,8}final answer\**:\**\s*", re.IGNORECASE | re.MULTILINE)
# How the chat templates of the common model families open a call.
_TAG = re.compile(
    r"""(?<!`) (?: (?: <\|?(?:\w{1,16}:)?(?:tool_?(?:call|use|code)|function_?call)s?\|?>
                     | \[TOOL_(?:CALLS|REQUEST)\] | <\|python_(?:tag|start)\|> | <function= )
                   (?: \s*+(?:[{\[<]|```) | \s*+(?:call:)?[^\s(\[{<>]{1,128}+[(\[{<>\n] )
                 | <(?:invoke|function|tool_call)\ name=["']
                 | <[|｜]tool[_▁]calls?[_▁](?:section_)?begin[|｜]>
                 | \bto=functions\.\w | \bfunctools\[\{ | ^```tool_(?:code|call)\b )""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_CODE_BLOCK = re.compile(r"^```(?!tool_)\w*+\n.*?(?:^```|\Z)", re.MULTILINE | re.DOTALL)
_ELEMENT = re.compile(r"<([^\s<>]{1,128})>\s*+(?:<\w+>|\{).*</\1>", re.DOTALL)
_AFTER_WORDS = re.compile(r'(?<=[.:!] )\{\s*"')
_LINE = re.compile(r"^ {0,3}(?:(?P<fence>```)(?:\w*+[ \t]*+(?P<bare>\r?$))?|(?=\S))", re.MULTILINE)
_LEAD_IN = re.compile(
    r"[`*# ]{0,8}(?P<item>(?:(?:Step |\()?\d{1,9}[.):,]|[-*] )\** *`?)?"
    r"(?:Action:\** *`?)?(?:\w{1,20}: (?=\{))?",
    re.IGNORECASE,
)
_CALL = re.compile(rf"\[?(?P<name>{NAME_START}[{NAME_CHARS}.-]*+)\(")
# As ReWOO and the ReAct paper write them.
_BRACKETED_CALL = re.compile(
    rf"(?:#E\d+ *= *|^Action ?\d*: *)([{NAME_CHARS}.-]++)(?:\[|\s*Action Input:)", re.MULTILINE
)
_BRACKET = re.compile(r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|[()]""", re.DOTALL)
_AFTER_CALL = re.compile(r"[ \t`*.;)\]]*+(?:$|\r|#|- |,\s*+(?:\Z|[\w.-]++\())", re.MULTILINE)
_BROKEN_JSON = re.compile(r'[\[{\s]++"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:')
_decode = json.JSONDecoder(strict=False).raw_decode


def tries_to_call(
    text: str, tool_names: Collection[str], *, in_lists: bool = False, as_json: bool = True, answer: str = ""
) -> bool:
    """Whether a reply holds a call in tags, or on lines of its own as Python or as JSON.

    A call within a sentence, a list or a fenced program is only quoted. So is one within a labelled answer,
    unless it is in tags.

    Args:
        in_lists: Whether one in a list counts, as no call has been made that the list could report.
        as_json: Whether JSON counts. An answer that was asked for as JSON may well look like a call.
        answer: The part of the reply that would be the answer.
    """
    text = strip_thinking(text)
    unlabelled = _ANSWER_LABEL.sub("", text).removeprefix("```json").lstrip()
    if not as_json and unlabelled[:1] in "{[" and not _TAG.match(unlabelled):
        return False
    if not tool_names:  # then a tag in a code block is more likely what was asked for
        return bool(_TAG.search(_CODE_BLOCK.sub("", text)))
    names = {folded(name).lower() for name in tool_names}
    before, *labelled = _ANSWER_LABEL.split(text, maxsplit=1)
    if answer not in ("", text, *labelled) and (as_json or answer[0] not in "{["):
        labelled.append(answer)
    return (
        bool(_TAG.search(before))
        or any(_is_one_of(names, name) for name in _BRACKETED_CALL.findall(before))
        or any(
            _is_call(each, names, is_first=in_lists or not index)
            for index, each in enumerate(_starts(before))
        )
        or (as_json and _ends_in_json_call(before, names))
        or any(
            _TAG.search(_CODE_BLOCK.sub("", each)) or _is_call(next(_starts(each), ""), names)
            for each in labelled
        )
    )


def _is_one_of(names: set[str], written: str) -> bool:
    return tool_named(written.lower(), names) is not None


def _ends_in_json_call(text: str, names: set[str]) -> bool:
    """As in `I will look it up: {"name": ...}`."""
    end = text[-_MAX_CALL_CHARS:].rstrip()
    for start in _AFTER_WORDS.finditer(end) if end.endswith("}") else ():
        with suppress(ValueError, RecursionError):
            value, stop = _decode(end, start.start())
            if stop == len(end):
                return _is_json_call(value, names)
    return False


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
    if call and _is_one_of(names, call["name"]) and _ends_its_line(text, call.end()):
        return True
    called = {each["name"].lower() for each in _CALL.finditer(line)} | set(re.findall(r"key=(\w+)", line))
    is_named = any(_is_one_of(names, each) for each in called) and not lead_in.group().startswith("#")
    if is_named and _calls_one_of(names, as_python(line) or []):
        return True
    if (element := _ELEMENT.match(text)) and _is_one_of(names, element[1]):
        return True
    if not text.startswith(("{", "[")):
        return False
    try:
        return _is_json_call(_decode(text)[0], names)
    except (ValueError, RecursionError):
        return bool((head := _BROKEN_JSON.match(text)) and _is_one_of(names, head[1]))


def _calls_one_of(names: set[str], statements: list[ast.stmt]) -> bool:
    """`Note: search("a")` is Python too, as an annotation."""
    nodes = (node for each in statements if not isinstance(each, ast.AnnAssign) for node in ast.walk(each))
    return any(_is_one_of(names, _dotted_name(each)) for each in nodes)


def _dotted_name(node: ast.AST) -> str:
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name(owner), name):
            return f"{owner}.{name}"
    return ""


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
    if value.keys() == {"name", "arguments"} and isinstance(value["arguments"], dict):
        return True  # even of a tool that does not exist
    is_named = any(isinstance(name := value.get(key), str) and _is_one_of(names, name) for key in _NAME_KEYS)
    if is_named and any(key in value for key in _ARGUMENT_KEYS):
        return True
    return any(_is_json_call(value.get(key), names) for key in _WRAPPER_KEYS)
