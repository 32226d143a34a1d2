"""`#E1 = Tool[input]`, read as it streams into the statements of the plan language."""

import re
from typing import Any

from fanjoin.kernel.tools.names import known_name, tool_named
from fanjoin.kernel.tools.tool import Toolbox
from fanjoin.planners.language.arguments import ArgumentReader, Arguments
from fanjoin.planners.language.identifiers import NAME_CHARS
from fanjoin.planners.language.labels import skip_thinking
from fanjoin.planners.language.scanner import Parser, Reading
from fanjoin.planners.language.statements import Call, InvalidCall, Statement
from fanjoin.planners.language.strings import QUOTES, BadSyntax, Ref, Template

_PROSE = re.compile(r"[^#<]*")
# Every part is optional, because the scanner waits for as long as the text so far matches.
_HEAD = re.compile(
    r"#(?:[Ee](?:(?P<number>[0-9]{1,9})[*` \t]{0,8}"
    rf"(?:(?P<equals>=)[*` \t]{{0,8}}(?P<name>[{NAME_CHARS}.-]{{0,128}})[*` \t]{{0,4}})?)?)?"
)
_INPUT = re.compile(r'[^\[\]"\r\n]*')
_OBJECT = re.compile(r"""\{\s*["']""")
_BARE_EVIDENCE = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|(#[Ee][0-9]+)""")
_INDENT = re.compile(r"[ \t*-]{0,16}")
_EVIDENCE = re.compile(r"#[Ee]([0-9]{1,9})(?![0-9])")


class EvidenceParser(Parser[Statement]):
    """The parser of a ReWOO plan, which gives each `#E` line as a statement."""

    def __init__(self, tools: Toolbox) -> None:
        self._tools = {spelling: tool for tool in tools for spelling in (tool.name.lower(), tool.name)}
        super().__init__()

    def _read(self) -> Reading[None]:
        while char := (yield from self.scanner.skip(_PROSE)):
            if char == "<":
                if not (yield from skip_thinking(self.scanner)):
                    self.scanner.advance()
            elif (head := (yield from self.scanner.take(_HEAD)))["name"]:
                yield from self._step(int(head["number"]), head["name"])

    def _step(self, number: int, name: str) -> Reading[None]:
        tool = self._tools.get(name) or self._tools.get(name.lower())
        if tool is None and not self.scanner.is_format_1:
            tool = self._tools.get(tool_named(name, self._tools) or "")
        opener = yield from self.scanner.peek()
        if opener != "[" and tool is None and opener != "(":
            return  # prose, such as a result that the model has made up
        name = tool.name if tool else name
        try:
            if opener != "[":
                raise BadSyntax(f"bad syntax: write #E{number} = {name}[input]")
            self.scanner.advance()
            text = yield from self._input()
            arguments = _arguments(text, tool.parameters if tool else [], self.scanner.is_format_1)
            self._found.append(Call(number, name, arguments))
        except BadSyntax as error:
            self._found.append(InvalidCall(number, name, str(error)))

    def _input(self) -> Reading[str]:
        """Brackets nest. Within a quoted input they count only once the quotes are closed."""
        pieces: list[str] = []
        depth, in_quotes, quoted = 1, False, (yield from self.scanner.peek()) in ('"', "{")
        while True:
            while piece := (yield from self.scanner.piece(_INPUT)):
                pieces.append(piece)
            escaped = bool(pieces) and pieces[-1].endswith("\\")
            char = yield from self.scanner.peek()
            if char:
                pieces.append(self.scanner.advance())
            if not char or (char == "\n" and (yield from self.scanner.lookahead(self._next_step()))):
                raise BadSyntax("bad syntax: the bracket was never closed")
            in_quotes ^= char == '"' and quoted and not escaped
            if char in "[]" and not in_quotes:
                depth += 1 if char == "[" else -1
            if not depth:
                return "".join(pieces[:-1]).strip()

    def _next_step(self) -> Reading[object]:
        yield from self.scanner.take(_INDENT)
        if (yield from self.scanner.peek()) == "#":
            return (yield from self.scanner.take(_HEAD))["equals"]
        return (yield from self.scanner.take_word(["plan:"]))


class _LiteralParser(Parser[Any]):
    """The parser of one Python or JSON literal."""

    @classmethod
    def of(cls, text: str, is_format_1: bool) -> Any:
        parser = cls()
        parser.scanner.is_format_1 = is_format_1
        return (parser.feed(text) + parser.close())[0]

    def _read(self) -> Reading[None]:
        self._found.append((yield from ArgumentReader(self.scanner, None, references=False).value()))


def _arguments(text: str, parameters: list[str], is_format_1: bool) -> Arguments:
    """A JSON object of the tool's parameters, or else text for its first one."""
    if _OBJECT.match(text):
        literal = _BARE_EVIDENCE.sub(lambda found: found[1] or f'"{found[2]}"', text)
        named = _LiteralParser.of(literal, is_format_1)
        if isinstance(named, dict) and (
            len(parameters) > 1 or all(known_name(str(each), parameters) for each in named)
        ):
            keywords = {name: _linked(value) for name, value in named.items()}
            return Arguments(keywords=keywords, has_escapes=not is_format_1)
    if (
        len(text) > 1
        and QUOTES.get(text[0]) == text[-1]
        and text[-1] not in text[1:-1].replace(f"\\{text[-1]}", "")
    ):
        text = text[1:-1].replace(f"\\{text[-1]}", text[-1])
    return Arguments([_linked(text)] if text else [])


def _linked(value: Any) -> Any:
    if isinstance(value, list):
        return [_linked(each) for each in value]
    if isinstance(value, dict):
        return {key: _linked(each) for key, each in value.items()}
    if not isinstance(value, str) or len(parts := _EVIDENCE.split(value)) == 1:
        return value
    return Template(
        tuple(Ref(int(part)) if index % 2 else part for index, part in enumerate(parts) if part), value
    )
