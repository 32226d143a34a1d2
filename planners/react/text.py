"""ReAct in plain text, for models without tool calls."""

import re
from collections.abc import Iterable

from fanjoin.kernel.models.model import Message, Opaque
from fanjoin.planners.language.answers import AnswerSink
from fanjoin.planners.language.arguments import ArgumentReader, Arguments
from fanjoin.planners.language.identifiers import NAME_CHARS
from fanjoin.planners.language.labels import Kind, Label, opens_thinking, read_label
from fanjoin.planners.language.scanner import WHITESPACE, Reading
from fanjoin.planners.language.strings import QUOTES, BadSyntax
from fanjoin.planners.react.turn import Action, Turn
from fanjoin.planners.toolkit.reading import own_words

_NAME = re.compile(rf"[ \t*`]{{0,64}}(?P<name>[{NAME_CHARS}.-]{{0,128}})[*`]{{0,8}}[ \t]{{0,8}}")
_GAP = re.compile(r"\s{0,64}")
_FENCE_LANGUAGE = re.compile(r"\w{0,16}\s{0,64}")
_UNTIL_BRACKET = re.compile(r"[^\[\]\r\n]*")
_NO_ACTION = ("none", "n")  # "Action: None" and "Action: N/A"


class TextTurn(Turn):
    """A turn whose actions are written as text.

    It reads `Action: tool(arguments)`, `Action: Tool[text]`, and `Action: tool` with `Action Input: {...}`.

    Reading ends at the first action, or if several are allowed, at the first line that could only
    follow their results. So an observation that the model invents, and all it builds on one, is dropped.
    """

    def __init__(self, tool_names: Iterable[str], sink: AnswerSink | None, *, several: bool) -> None:
        super().__init__(sink)
        self._names = {spelling: name for name in tool_names for spelling in (name.lower(), name)}
        self._several = several
        self._acted_until: int | None = None
        self._observation_at: int | None = None

    @property
    def text(self) -> str:
        return super().text[: self._observation_at if self._acted_until is None else self._acted_until]

    def messages(self, observations: list[str], opaque: tuple[Opaque, ...]) -> list[Message]:
        lines = "\n".join(f"Observation: {text}" for text in observations)
        return [Message("assistant", own_words(self.text), opaque=opaque), Message("user", lines)]

    def _read(self) -> Reading[None]:
        while (yield from self._answer.skip_preamble()):
            start = self.scanner.offset
            label = yield from self.scanner.attempt(self._label("thought", "action", "answer", "observation"))
            if label and label.kind == "answer" and not self._answer.ends_at(label):
                self.scanner.rewind(start)
                label = None
            if label and label.kind == "action":
                yield from self.scanner.skip(WHITESPACE)
                label = (yield from self.scanner.attempt(self._label("answer", "observation"))) or label

            if label and label.kind == "observation":
                self._answer.reset()
                self._observation_at = start
                return
            if label and label.kind == "answer":
                if self._acted_until is None:
                    yield from self.scanner.attempt(self._input_label())  # "Action: Final Answer" has one
                    yield from self._answer.read_rest(label)
                return
            if label and label.kind == "thought":
                yield from self._answer.read_thought()
            elif label or (yield from self.scanner.lookahead(self._bare_call())):
                if (yield from self._act()) and not self._several:
                    return
            else:
                yield from self._answer.read_plain_line()

    def _label(self, *kinds: Kind) -> Reading[Label | None]:
        label = yield from read_label(self.scanner)
        return label if label and label.kind in kinds else None

    def _bare_call(self) -> Reading[bool]:
        """Whether a call without its `Action:` label comes next. It must not be taken for the answer."""
        if not self._names or not (yield from self.scanner.take_word({name.lower() for name in self._names})):
            return False
        return (yield from self.scanner.peek()) in ("(", "[")

    def _act(self) -> Reading[bool]:
        """Read what follows `Action:`, and tell whether it was an action."""
        self._answer.reset()
        written = (yield from self.scanner.take(_NAME))["name"]
        name = self._names.get(written) or self._names.get(written.lower())
        if name is None and written.lower() in _NO_ACTION:
            yield from self._answer.read_thought()
            return False
        self._answer.mute()
        name = name or written
        reader = ArgumentReader(
            self.scanner, lambda: self._label("action", "answer", "observation"), references=False
        )
        try:
            if not name:
                raise BadSyntax("bad syntax: a tool's name must follow Action:")
            self._found.append(Action(name, (yield from self._arguments(reader))))
        except BadSyntax as error:
            self._found.append(Action(name, fault=str(error)))
            yield from reader.recover()
            if not reader.interrupted:
                yield from self.scanner.rest_of_line()
        self._acted_until = self.scanner.offset
        return True

    def _arguments(self, reader: ArgumentReader) -> Reading[Arguments]:
        char = yield from self.scanner.peek()
        if char in ("(", "["):
            self.scanner.advance()
            return (yield from reader.arguments() if char == "(" else self._bracketed())
        if char not in ("", "\n", "{"):
            raise BadSyntax("bad syntax: write Action: tool(arguments)")
        if char != "{" and not (yield from self.scanner.attempt(self._input_label())):
            return Arguments()
        yield from self.scanner.take(_GAP)
        if (yield from self.scanner.take_word(["```"])):
            yield from self.scanner.take(_FENCE_LANGUAGE)
        if (yield from self.scanner.peek()) in (*QUOTES, "{", "["):
            value = yield from reader.value()
            positional, keywords = ([], value) if isinstance(value, dict) else ([value], {})
            return Arguments(positional, keywords, has_escapes=not self.scanner.is_format_1)
        lines = []
        while (yield from self.scanner.peek()) and not (
            yield from self.scanner.lookahead(self._end_of_input())
        ):
            lines.append((yield from self.scanner.rest_of_line()))
            if (yield from self.scanner.peek()):
                lines.append(self.scanner.advance())
        return _text_argument("".join(lines))

    def _end_of_input(self) -> Reading[object]:
        if (yield from self.scanner.take_word(["```"])) or (yield from opens_thinking(self.scanner)):
            return True
        label = yield from read_label(self.scanner)
        return label and not label.ambiguous

    def _input_label(self) -> Reading[Label | None]:
        yield from self.scanner.take(_GAP)
        return (yield from self._label("input"))

    def _bracketed(self) -> Reading[Arguments]:
        pieces, depth = [], 1
        while True:
            while piece := (yield from self.scanner.piece(_UNTIL_BRACKET)):
                pieces.append(piece)
            if (char := (yield from self.scanner.peek())) in ("", "\n"):
                raise BadSyntax("bad syntax: the bracket was never closed")
            self.scanner.advance()
            if not (depth := depth + (1 if char == "[" else -1)):
                return _text_argument("".join(pieces))
            pieces.append(char)


def _text_argument(text: str) -> Arguments:
    text = text.strip()
    if len(text) > 1 and QUOTES.get(text[0]) == text[-1] and text[-1] not in text[1:-1]:
        text = text[1:-1]
    return Arguments([text] if text else [])
