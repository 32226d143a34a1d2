"""Server-sent events, from bytes that may be cut anywhere."""

import codecs
import re

from fanjoin.dispatch.faults import Fault
from fanjoin.kernel.errors import ModelError

MAX_EVENT_CHARS = 8_000_000

_LINE_BREAK = re.compile(r"\r\n|\n|\r")  # not splitlines(): JSON strings may hold U+2028 and its like


class EventReader:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8-sig")(errors="replace")
        self._line: list[str] = []
        self._data: list[str] = []
        self._kind = ""
        self._size = 0
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[tuple[str, str]]:
        """Give the kind and the data of each event that `chunk` completes."""
        if not (text := self._decoder.decode(chunk)):
            return []
        *lines, rest = _LINE_BREAK.split(text.removeprefix("\n") if self._after_cr else text)
        self._after_cr = text.endswith("\r")
        events = []
        for line in lines:
            self._grow(line)
            if event := self._end_line("".join(self._line)):
                events.append(event)
            self._line.clear()
        self._grow(rest)
        return events

    def _grow(self, text: str) -> None:
        self._line.append(text)
        self._size += len(text)
        if self._size > MAX_EVENT_CHARS:
            raise ModelError(
                f"the server sent an event of more than {MAX_EVENT_CHARS:,} characters", fault=Fault("final")
            )

    def _end_line(self, line: str) -> tuple[str, str] | None:
        if not line:
            kind, data = self._kind, "\n".join(self._data)
            self._kind, self._data, self._size = "", [], 0
            return (kind, data) if data else None
        name, _, value = line.partition(":")
        if name in ("data", "error"):  # some llama.cpp builds report errors in a field of their own
            self._data.append(value.removeprefix(" "))
        if name in ("event", "error"):
            self._kind = value.strip() if name == "event" else name
        return None
