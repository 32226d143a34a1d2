"""Text from a tool, written so that it can neither begin a line of a prompt nor end its message."""

import re

from fanjoin.kernel.values.convert import encode_json

# The first character of the marks by which chat templates set messages and results apart.
_MARK = r"""<(?= [|\uff5c] | \s?/?\s?(?i:
                (?:tool|function)[_ ]?(?:response|result|output|call)s? | (?:start|end)_of_turn
                | observation | result ) \b )
            | \[(?= /?(?:INST|TOOL_RESULTS|TOOL_CALLS|TOOL_CONTENT|SYSTEM_PROMPT)\] )"""
_BREAK = r"[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]"

_MARKS = re.compile(_MARK, re.VERBOSE)
_UNSAFE = re.compile(f"{_BREAK}|{_MARK}", re.VERBOSE)
_SUSPECT = re.compile(r"[<\[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")  # far quicker to search for


def is_one_line(text: str) -> bool:
    """Whether it has no line break of any kind, and no mark of a chat template."""
    first = _SUSPECT.search(text)
    return first is None or not _UNSAFE.search(text, first.start())


def escaped(text: str) -> str:
    r"""With \uXXXX for each line break and at each mark. JSON keeps its meaning."""
    return text if is_one_line(text) else _UNSAFE.sub(_code_point, text)


def one_line(text: str) -> str:
    """The text itself if it is one line, or else a JSON string."""
    return text if is_one_line(text) else escaped(encode_json(text))


def without_marks(text: str) -> str:
    """For a text that has a message to itself, where line breaks do no harm."""
    return _MARKS.sub(_code_point, text) if "<" in text or "[" in text else text


def _code_point(found: re.Match[str]) -> str:
    return f"\\u{ord(found[0]):04x}"
