"""Keeping a reply's commentary apart from its text. No I/O.

A model may write messages whose `phase` is "commentary" beside its final one. They are never read as a plan
or an answer. But a reply that has nothing else, or has a call only there, would then lose what the model
meant. So it is refused, and the model is told why.

A call in commentary is only a draft if the text has one of its number or, lacking a number, repeats it. The
text is held back until then. After the usual commentary, which has no calls, nothing is held.
"""

import re
from collections.abc import Iterator, Sequence

from fanjoin.dispatch.faults import Fault
from fanjoin.kernel.errors import ModelError
from fanjoin.kernel.models.model import Message, Request

# A call in any planner's notation. One that is only mentioned in a sentence is prose.
_CALL = re.compile(
    r"""
    (?: ^[ \t*#>`-]{0,8} (?:Step\ |\()? (\d{1,9})[.):] [*`\ ]* (?=[^\n]{0,500}\w\()
      | (?<![\w.])(\d{1,9})\.\ ? (?=[\w.]{1,128}\()
      | \#E(\d{1,9})\ ?=\ ?
      | ^[ \t*#>`-]{0,8} Action\ ?\d*\**: [*`\ ]*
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

    def __init__(self, *, is_warned: bool = False, messages: Sequence[Message] = ()) -> None:
        self._is_warned, self._messages = is_warned, messages
        self._remarks: list[str] = []
        self._missing: list[tuple[int | None, str]] = []
        """The commentary's calls that the text has yet to make up for."""
        self._text: list[str] = []
        self._given = self._compared = 0
        self._has_native_call = False

    def add_remark(self, text: str) -> None:
        if text.strip():
            self._remarks.append(text)
        previous = next((each.text for each in reversed(self._messages) if each.role == "assistant"), "")
        for number, call in _calls(text):
            is_report = number and any(n == number and call.startswith(ran) for n, ran in _calls(previous))
            if not is_report:  # on a call of the previous reply, which has run
                self._missing.append((number, call))
        self._compared = 0

    def add_text(self, text: str) -> Iterator[str]:
        self._text.append(text)
        if self._missing and "\n" in text:
            self._compare("".join(self._text).rpartition("\n")[0])
        if self._has_native_call or not self._missing:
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
        self._compare(text := "".join(self._text))
        lost = self._missing
        if self._is_warned:
            # A model that has been told may drop its drafts, but its plan must not go on from one of them.
            last = max((number or 0 for number, _ in _calls(text)), default=0)
            lost = [(number, call) for number, call in lost if number is not None and number < last]
        if not text.strip():
            reason = f"the model wrote only commentary: {' '.join(self._remarks)}"
        elif lost:
            reason = f"the model wrote a call only in its commentary: {lost[0][1]}"
        else:
            return
        raise ModelError(reason, fault=Fault("malformed", feedback=_UNREAD))

    def _compare(self, text: str) -> None:
        """Strike off the calls that the new lines of `text` make up for."""
        lines, self._compared = text[self._compared :], len(text)
        for number, call in _calls(lines):
            self._missing = [
                (n, draft) for n, draft in self._missing if (draft != call if n is None else n != number)
            ]


def _calls(text: str) -> Iterator[tuple[int | None, str]]:
    """Each call with its number, if it has one."""
    for found in _CALL.finditer(text):
        number = found[1] or found[2] or found[3]
        yield int(number) if number else None, found["call"].strip(" \t\r`*")
