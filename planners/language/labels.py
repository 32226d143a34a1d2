"""What can open a line of a reply: a label such as `Final Answer:`, or a block of thinking."""

import re
from dataclasses import dataclass
from typing import Literal

from fanjoin.planners.language.scanner import Reading, Scanner

Kind = Literal["thought", "answer", "replan", "action", "input", "observation"]

_KINDS: dict[str, Kind] = {
    "thought": "thought",
    "final answer": "answer",
    "final_answer": "answer",
    "answer": "answer",
    "finish": "answer",
    "replan": "replan",
    "action": "action",
    "action input": "input",
    "observation": "observation",
}
END_OF_PLAN = ("<end_of_plan>",)
_THINKING = ("<think>", "<thinking>")
THINKING_ENDS = ("</think>", "</thinking>")

_BEFORE = re.compile(r"[ \t*`#-]{0,64}")
_AFTER = re.compile(r"(?: [0-9]{0,3})?\*{0,3}")
_BOLD = re.compile(r"\*{0,3}")
_NO_TAG = re.compile(r"[^<]*")
_THINKING_BLOCK = re.compile(r"<think(?:ing)?>.*?(?:</think(?:ing)?>\s*|\Z)", re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Label:
    """A marker at the start of a line, such as `Thought:` or `Final Answer:`."""

    kind: Kind
    opener: str
    """One of `:`, `(` and `[`, or nothing if the label is all of its line."""
    unclosed: str
    """Bold marks that were opened before the label and not closed after it."""
    ambiguous: bool = False
    """Whether a line of an ordinary answer could begin so, as with "Answer:" in a quiz."""


def read_label(scanner: Scanner) -> Reading[Label | None]:
    """Read a label. It does not rewind if there is none, so call it through `Scanner.attempt`."""
    before = (yield from scanner.take(_BEFORE)).group()
    if not (word := (yield from scanner.take_word(_KINDS))):
        return None
    after = (yield from scanner.take(_AFTER)).group()
    char = scanner.next
    if char in ("", "\n"):
        is_label = word in ("replan", "final answer") or (word == "action" and after != "")
        return Label(_KINDS[word], "", "") if is_label else None
    if char != ":" and not (char in "([" and (word == "replan" or (word == "finish" and not after))):
        return None
    scanner.advance()
    if char == ":" and "**" in before and "*" not in after:
        after = (yield from scanner.take(_BOLD)).group()
    unclosed = "**" if "**" in before and "*" not in after else ""
    return Label(_KINDS[word], char, unclosed, ambiguous=word in ("answer", "finish") and char == ":")


def opens_thinking(scanner: Scanner) -> Reading[str]:
    return scanner.take_word(_THINKING)


def skip_thinking(scanner: Scanner, unclosed: list[str] | None = None) -> Reading[bool]:
    """Pass a `<think>` block if one begins here.

    One that is never closed takes the rest of the reply, which is then added to `unclosed`.
    """
    if not (pieces := [(yield from opens_thinking(scanner))])[0]:
        return False
    while (yield from scanner.peek()):
        if (yield from scanner.take_word(THINKING_ENDS)):
            return True
        pieces.append((yield from scanner.piece(_NO_TAG)) or scanner.advance())
    if unclosed is not None:
        unclosed += pieces
    return True


def strip_thinking(text: str) -> str:
    """A reply as it is shown back to its model."""
    return (
        _THINKING_BLOCK.sub("", text, count=1).strip()
        if text.lstrip()[:6].lower() == "<think"
        else text.strip()
    )
