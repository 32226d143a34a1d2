"""Server-sent events, from bytes that may be cut anywhere."""

import codecs
import re

from fanjoin.dispatch.faults import Fault
from fanjoin.kernel.errors import ModelError

MAX_EVENT_CHARS = 8_000_000

_FIELDS = ("data", "event", "error", "id", "retry", "")
_MAX_STRAY_CHARS = 4000
_USUAL_EVENT = re.compile(r"(?:event: (\S+)\n)?data: (.+)\n\n")


class EventReader:
    """An incremental parser of server-sent events."""

    def __init__(self) -> None:
        self._undecoded = b""
        self._ignored = "\ufeff"
        """What to drop from the start of the next text: a byte order mark, or the LF of a split CRLF."""
        self._line: list[str] = []
        self._data: list[str] = []
        self._kind = ""
        self._size = 0
        self._stray = ""

    def feed(self, chunk: bytes) -> list[tuple[str, str]]:
        """Give the kind and the data of each event that `chunk` completes."""
        chunk = self._undecoded + chunk
        text, used = codecs.utf_8_decode(chunk, "replace", False)
        self._undecoded = chunk[used:]
        if not text:
            return []
        text, self._ignored = text.removeprefix(self._ignored), "\n" if text[-1] == "\r" else ""
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        events: list[tuple[str, str]] = []
        start = 0
        # Nearly every event has one shape and arrives whole, so it need not be read line by line.
        while not self._size and (usual := _USUAL_EVENT.match(text, start, start + MAX_EVENT_CHARS)):
            events.append((usual[1] or "", usual[2]))
            if (start := usual.end()) == len(text):
                return events
        *lines, rest = text[start:].split("\n")  # not splitlines(): JSON strings may hold U+2028 and its like
        for line in lines:
            self._grow(line)
            if self._line:
                line, self._line = "".join([*self._line, line]), []
            if line:
                self._read_field(line)
                continue
            if data := "\n".join(self._data):
                events.append((self._kind, data))
            self._kind, self._data, self._size = "", [], 0
        if rest:
            self._grow(rest)
            self._line.append(rest)
        return events

    def stray_text(self) -> str:
        """What came that is no part of an event. A server that fails may just write its error there."""
        last = "".join(self._line)
        was_cut = any(f"{name}:".startswith(last[: len(name) + 1]) for name in _FIELDS)
        return (self._stray if was_cut else self._stray + last).strip()

    def _grow(self, text: str) -> None:
        self._size += len(text)
        if self._size > MAX_EVENT_CHARS:
            raise ModelError(
                f"the server sent an event of more than {MAX_EVENT_CHARS:,} characters", fault=Fault("final")
            )

    def _read_field(self, line: str) -> None:
        name, _, value = line.partition(":")
        if name in ("data", "error"):  # some llama.cpp builds report errors in a field of their own
            self._data.append(value.removeprefix(" "))
        if name in ("event", "error"):
            self._kind = value.strip() if name == "event" else name
        if name not in _FIELDS and len(self._stray) < _MAX_STRAY_CHARS:
            self._stray += f"{line} "
