"""Keeping a reply's commentary apart from its text. No I/O.

A model may write messages whose `phase` is "commentary" beside its final one. They are never read as a plan
or an answer. But a reply that has nothing else, or has a call only there, would then lose what the model
meant. So it is refused, and the model is told why.
"""

import re
from collections.abc import Iterator

from fanjoin.dispatch.faults import Fault
from fanjoin.kernel.errors import ModelError
from fanjoin.kernel.models.model import Request

# A call in any planner's notation. One that is only mentioned in a sentence is prose.
_CALL = re.compile(
    r"""
    (?: ^[ \t*#>`-]{0,8} (?:Step\ |\()? \d{1,9}[.):] [*`\ ]* (?=[^\n]{0,500}\w\()
      | (?<![\w.])\d{1,9}\.\ ? (?=[\w.]{1,128}\()
      | ^[ \t*#>`-]{0,8} Action\ ?\d*\**: [*`\ ]*
      | \#E\d+\ ?=\ ?
      | ^[ \t`]{0,8} (?=[\w.]{1,128}\([^\n]*\)[ \t`]*$ | <tool_call> | \{\s{0,8}"(?:name|tool)")
    ) (?P<call>[^\n]+)
    """,
    re.MULTILINE | re.VERBOSE,
)

_UNREAD = (
    "Commentary is not read, so nothing in it has run or reached the user. "
    "Write your whole reply as the final message."
)


def has_warning(request: Request) -> bool:
    return request.messages[-1].text.endswith(_UNREAD)


class CommentaryCheck:
    """The commentary of one reply, and the text that has to make up for it."""

    def __init__(self, *, is_warned: bool = False) -> None:
        """A model that `is_warned` knows that the calls in its commentary do not run, so those are drafts."""
        self._is_warned = is_warned
        self._remarks: list[str] = []
        self._calls: list[str] = []
        self._text: list[str] = []
        self._given = 0
        self._has_native_call = False

    def add_remark(self, text: str) -> None:
        if text.strip():
            self._remarks.append(text)
        if not self._is_warned:
            self._calls += (found["call"].strip(" \t\r`*") for found in _CALL.finditer(text))

    def add_text(self, text: str) -> Iterator[str]:
        """Give it at once, unless it has yet to prove that it repeats the commentary's calls."""
        self._text.append(text)
        if self._has_native_call or not self._calls:
            yield from self.release()

    def add_native_call(self) -> Iterator[str]:
        """The model sees from the results which of its calls were made, so none can be lost unnoticed."""
        self._has_native_call = True
        yield from self.release()

    def release(self) -> Iterator[str]:
        given, self._given = self._given, len(self._text)
        yield from self._text[given:]

    def require_whole_reply(self) -> None:
        if self._has_native_call or not self._remarks:
            return
        text = "".join(self._text)
        if not text.strip():
            reason = f"the model wrote only commentary: {' '.join(self._remarks)}"
        elif lost := next((call for call in self._calls if call not in text), None):
            reason = f"the model wrote a call only in its commentary: {lost}"
        else:
            return
        raise ModelError(reason, fault=Fault("malformed", feedback=_UNREAD))
