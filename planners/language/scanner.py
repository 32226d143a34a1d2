"""A cursor over text that is still arriving.

A parser is written as if it had the whole text: each step is a generator that yields when it needs
more, and is resumed with the next chunk. It never learns where the chunks were cut, so they cannot
change what it reads.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator
from typing import Generic, TypeVar

from fanjoin.kernel.models.model import ToolCall

T = TypeVar("T")

Reading = Generator[None, None, T]

LINE = re.compile(r"[^\r\n]*")
WHITESPACE = re.compile(r"\s*")

_WINDOW = 1024  # text further back is set aside, or adding each chunk would copy the whole reply

_FOLD = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_FOLD |= str.maketrans("\u3000\u00a0\ufeff。、【】\r", "   .,[]\n")


def fold(text: str) -> str:
    """Full-width punctuation as ASCII, a BOM as a space and CR as LF. The length stays the same."""
    return text.replace("\r", "\n") if text.isascii() else text.translate(_FOLD)


class Scanner:
    """A cursor over streamed text.

    Syntax is matched against the text as `fold` normalises it. Strings and answers are copied from the raw
    text.
    """

    __slots__ = ("_dropped", "_ended", "_passed", "_pos", "_raw", "_text", "is_format_1", "is_last_call")

    def __init__(self) -> None:
        self._raw = self._text = ""
        self._passed: list[str] = []
        self._pos = self._dropped = 0
        self._ended = False
        self.is_last_call: Callable[[], object] = bool
        """Whether the reply was asked to say if it is complete. A replay knows only once text has come."""
        self.is_format_1 = False
        """Whether the text is replayed from a journal of format 1, whose rules of reading then apply."""

    @property
    def offset(self) -> int:
        return self._dropped + self._pos

    @property
    def previous(self) -> str:
        return self._text[max(self._pos - 1, 0) : self._pos]

    @property
    def next(self) -> str:
        """`peek` without waiting: "" if nothing has arrived. After `take` or `skip`, "" means the end."""
        return self._text[self._pos : self._pos + 1]

    def feed(self, chunk: str) -> None:
        if (drop := self._pos - _WINDOW) > _WINDOW:
            self._passed.append(self._raw[:drop])
            self._raw, self._text = self._raw[drop:], self._text[drop:]
            self._pos -= drop
            self._dropped += drop
        self._raw += chunk
        self._text += fold(chunk)

    def end(self) -> None:
        self._ended = True

    def advance(self) -> str:
        """Pass the character that `peek` gave, and give it as it was written."""
        self._pos += 1
        return self._raw[self._pos - 1]

    def offset_of(self, match: re.Match[str], group: str | int) -> int:
        """Where a group begins, in the match that `take` has just given."""
        return self._dropped + match.start(group)

    def as_written(self, match: re.Match[str], group: str) -> str:
        """A group's text before it was folded, in the match that `take` has just given."""
        return self._raw[match.start(group) : match.end(group)]

    def rewind(self, offset: int) -> None:
        """Go to any place that has been read before."""
        if offset < self._dropped:
            again = "".join(self._passed_since(offset, remove=True))
            self._raw, self._text = again + self._raw, fold(again) + self._text
            self._dropped -= len(again)
        self._pos = offset - self._dropped

    def since(self, offset: int) -> str:
        """The text from `offset` to the cursor, as it was written."""
        if offset >= self._dropped:
            return self._raw[offset - self._dropped : self._pos]
        text = "".join([*self._passed_since(offset, remove=False), self._raw[: self._pos]])
        return text[len(text) - (self.offset - offset) :]

    def _passed_since(self, offset: int, *, remove: bool) -> list[str]:
        first, start = len(self._passed), self._dropped
        while start > offset:
            first -= 1
            start -= len(self._passed[first])
        pieces = self._passed[first:]
        if remove:
            del self._passed[first:]
        return pieces

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._pos == len(self._text) and not self._ended:
            yield
        return self._text[self._pos : self._pos + 1]

    def take(self, pattern: re.Pattern[str]) -> Reading[re.Match[str]]:
        """Pass a match. Its length must be bounded, and every prefix of a match must match too."""
        while True:
            match = pattern.match(self._text, self._pos)
            assert match is not None
            if (end := match.end()) < len(self._text) or self._ended:
                self._pos = end
                return match
            yield

    def take_word(self, words: Collection[str]) -> Reading[str]:
        """Pass the longest of `words` that comes next, in any letter case. Gives "" if none does."""
        longest = max(map(len, words))
        while True:
            ahead = self._text[self._pos : self._pos + longest].lower()
            found = ""
            for word in words:
                if ahead.startswith(word):
                    found = max(found, word, key=len)
                elif word.startswith(ahead) and not self._ended:
                    break  # the rest of it may be on its way
            else:
                self._pos += len(found)
                return found
            yield

    def skip(self, run: re.Pattern[str]) -> Reading[str]:
        """Pass a run of one class of characters, of any length, and peek at what follows."""
        while True:
            match = run.match(self._text, self._pos)
            assert match is not None
            self._pos = end = match.end()
            if (char := self._text[end : end + 1]) or self._ended:
                return char
            yield

    def piece(self, run: re.Pattern[str]) -> Reading[str]:
        """Pass and give what has arrived of a run, as it was written. Gives "" once the run is over."""
        while self._pos == len(self._text) and not self._ended:
            yield
        match = run.match(self._raw, self._pos)
        assert match is not None
        self._pos = match.end()
        return match.group()

    def rest_of_line(self) -> Reading[str]:
        pieces = []
        while piece := (yield from self.piece(LINE)):
            pieces.append(piece)
        return "".join(pieces)

    def attempt(self, reading: Reading[T]) -> Reading[T]:
        """Try a short reading, and go back if it finds nothing."""
        start = self.offset
        found = yield from reading
        if not found:
            self.rewind(start)
        return found

    def comes(self, *words: str) -> Reading[bool]:
        """Tell whether one of `words` comes next, without passing it."""
        return self.lookahead(self.take_word(words))

    def lookahead(self, reading: Reading[object]) -> Reading[bool]:
        """Tell whether a short reading would find something here."""
        start = self.offset
        found = yield from reading
        self.rewind(start)
        return bool(found)


class Parser(ABC, Generic[T]):
    """The base of incremental parsers. Each `feed` gives the items that its chunk completed."""

    def __init__(self) -> None:
        self.scanner = Scanner()
        self.done = False
        """Whether nothing further in the reply can matter."""
        self._found: list[T] = []
        self._reading = self._read()

    @property
    def text(self) -> str:
        """The reply, as far as it was read."""
        return self.scanner.since(0)

    def feed(self, chunk: str) -> list[T]:
        if not self.done:
            self.scanner.feed(chunk)
        return self._resume()

    def feed_call(self, call: ToolCall) -> list[T]:
        """Take a native tool call. It is ignored, unless a subclass offered the model tools."""
        return []

    def close(self) -> list[T]:
        self.scanner.end()
        return self._resume()

    def stop(self) -> None:
        """Read no more, and free what the reading holds."""
        self._reading.close()

    @abstractmethod
    def _read(self) -> Reading[None]: ...

    def _resume(self) -> list[T]:
        self.done = next(self._reading, True) is True
        found = self._found.copy()
        self._found.clear()  # not replaced: a suspended reading may be about to append to this very list
        return found
