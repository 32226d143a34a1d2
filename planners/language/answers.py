"""Streaming an answer. Text is passed on at once, except trailing marks that may prove to close it."""

import re
from typing import Protocol

from fanjoin.planners.language.answer_marks import LABEL, after_last_label
from fanjoin.planners.language.labels import THINKING_ENDS, Label, skip_thinking
from fanjoin.planners.language.scanner import WHITESPACE, Reading, Scanner
from fanjoin.planners.language.strings import unescape

_ANYTHING = re.compile(r".*", re.DOTALL)
_UNTIL_TAG = re.compile(r"[^\r\n<＜]*")
_END_MARK = re.compile(r"<END_OF_\w+>\Z")
_INLINE_ANSWER = re.compile(r"\bFinal Answer\**:\**|\bAction: *Finish(?P<opener>[(\[])", re.IGNORECASE)
_ONE_STRING = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_CLOSERS = {"(": ")）", "[": "]】"}
_OPENERS = {"(": "(（", "[": "[【"}
_VERDICTS = ("[complete]", "[incomplete]", "**[complete]**", "**[incomplete]**")  # see toolkit/last_call.py
_TAIL_CHARS = 24
_BLANK = " \t\r\n\ufeff"


class AnswerSink(Protocol):
    """The receiver of an answer as it streams, such as a `Run`."""

    def answer_delta(self, text: str) -> None: ...
    def answer_reset(self) -> None: ...


class AnswerReader:
    """The reader that collects a reply's answer, and streams it to a sink.

    Unlabelled text is taken for the answer, until a label or a call shows that it was only a preamble.
    """

    def __init__(self, scanner: Scanner, sink: AnswerSink | None) -> None:
        self._in, self._sink = scanner, sink
        self._pieces: list[str] = []
        self._sent = 0
        self._label: Label | None = None
        self._thought = ""
        self._tail = ""
        """The end of what has been streamed, where a label may have begun."""
        self._follows_label = False
        self._has_words = self._after_thought = False

    @property
    def begun(self) -> bool:
        return bool(self._pieces)

    @property
    def has_words(self) -> bool:
        """Whether it has begun with more than a code fence."""
        return self._has_words

    def ends_at(self, label: Label) -> bool:
        """Whether the label marks the answer, or is just a line of the one that has begun."""
        return label.kind == "answer" and not (
            label.ambiguous and self._has_words and not self._after_thought
        )

    @property
    def text(self) -> str:
        """The whole answer. It is empty if the reply gave none."""
        return self._whole() if self._in.is_format_1 else after_last_label(self._whole())

    def _whole(self) -> str:
        text = "".join(self._pieces)
        if self._label is not None:
            return _unwrap(text, self._label)
        if not text and (inline := _INLINE_ANSWER.search(self._thought)):
            return _unwrap(self._thought[inline.end() :], Label("answer", inline["opener"] or ":", ""))
        return _END_MARK.sub("", text.strip(_BLANK)).rstrip()

    def reset(self) -> None:
        if self._sent and self._sink is not None:
            self._sink.answer_reset()
        self._pieces, self._sent, self._thought, self._has_words = [], 0, "", False
        self._tail, self._follows_label = "", False

    def mute(self) -> None:
        self._sink = None

    def replace(self, text: str) -> None:
        self.reset()
        self._add(text, hold=_BLANK)

    def skip_preamble(self) -> Reading[bool]:
        """Pass blank space and thinking at the start of a line, and tell whether the reply goes on."""
        while True:
            if not self.begun:
                yield from self._in.skip(WHITESPACE)
            if (yield from self._in.take_word(THINKING_ENDS)):
                self.reset()  # some chat templates open the block themselves
            elif not self.begun and self._in.is_last_call() and (yield from self._in.take_word(_VERDICTS)):
                continue
            elif not (yield from skip_thinking(self._in)):
                return bool((yield from self._in.peek()))

    def read_thought(self) -> Reading[None]:
        """Pass a thought's line. It is kept in case the model went on to answer in the same line."""
        pieces = []
        while piece := (yield from self._piece_of_line()):
            pieces.append(piece)
        self._thought, self._after_thought = "".join(pieces), True

    def read_plain_line(self) -> Reading[None]:
        is_fence = yield from self._in.comes("```")
        while piece := (yield from self._piece_of_line()):
            self._add(piece, hold=_BLANK)
            self._has_words |= not is_fence
        if (yield from self._in.peek()):
            self._add(self._in.advance(), hold=_BLANK)

    def read_rest(self, label: Label | None = None) -> Reading[None]:
        """Take all that is left as the answer. Nothing in it is read as a label or a call."""
        self.reset()
        self._label = label
        hold = _BLANK
        if label is not None:
            hold += label.unclosed + _CLOSERS.get(label.opener, "")
        first = yield from self._in.skip(WHITESPACE)
        if label is not None and label.opener in _CLOSERS and first in ("'", '"'):
            self.mute()  # only its end can tell whether the quotes belong to the answer
        while piece := (yield from self._in.piece(_ANYTHING)):
            self._add(piece, hold=hold)

    def _piece_of_line(self) -> Reading[str]:
        """Thinking is passed over. A tag that is never closed may be a mere mention, so it stays as text."""
        while (yield from self._in.peek()) == "<":
            unclosed: list[str] = []
            if not (yield from skip_thinking(self._in, unclosed)):
                return self._in.advance()
            if unclosed:
                return "".join(unclosed)
        return (yield from self._in.piece(_UNTIL_TAG))

    def _add(self, piece: str, *, hold: str) -> None:
        if sure := piece.rstrip(hold):
            self._pieces.append(sure)
            if self._sink is not None:
                self._stream("".join(self._pieces[self._sent :]), self._sink)
            self._sent = len(self._pieces)
        if len(sure) < len(piece):
            self._pieces.append(piece[len(sure) :])

    def _stream(self, text: str, sink: AnswerSink) -> None:
        """A label within the text withdraws all before it."""
        seen = self._tail + text
        if ":" in text and (ends := [each.end() for each in LABEL.finditer(seen)]):
            sink.answer_reset()
            seen = text = seen[ends[-1] :]
            self._follows_label = True
        self._tail = seen[-_TAIL_CHARS:]
        if text := text.lstrip(f"*{_BLANK}") if self._follows_label else text:
            self._follows_label = False
            sink.answer_delta(text)


def _unwrap(text: str, label: Label) -> str:
    text = _END_MARK.sub("", text.strip(_BLANK)).rstrip()
    if text.endswith("```") and text.count("```") % 2:
        text = text[:-3].rstrip()  # the fence that was opened before the label
    text = text.removesuffix(label.unclosed)
    if label.opener not in _CLOSERS:
        return text
    text = text[: _closing_bracket(text, label.opener)].strip()
    return unescape(text[1:-1]) if _ONE_STRING.fullmatch(text) else text


def _closing_bracket(text: str, opener: str) -> int:
    """Where `Finish(` ends: at the last bracket that closes nothing else, best one that ends a line."""
    openers, closers = _OPENERS[opener], _CLOSERS[opener]
    depth = 0
    unmatched: list[int] = []
    ending_lines: list[int] = []
    for found in re.finditer(
        rf"[{re.escape(openers)}]|[{re.escape(closers)}](?P<ends>[ \t.`*]*+(?:\r?\n|\Z))?", text
    ):
        if found.group() in openers:
            depth += 1
        elif depth:
            depth -= 1
        else:
            (unmatched if found["ends"] is None else ending_lines).append(found.start())
    if ending_lines:
        return ending_lines[-1]
    if text.endswith(tuple(closers)):
        return len(text) - 1
    return unmatched[-1] if unmatched else len(text)
