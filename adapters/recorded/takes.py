"""Which reply each of several identical requests gets, and where a new one goes among them."""

import math
from dataclasses import dataclass
from typing import Any

from fanjoin.adapters.recorded.file import Exchange, RecordingFile
from fanjoin.adapters.recorded.replies import Reply, read_reply, reply_json
from fanjoin.kernel.models.model import Request


@dataclass(eq=False)
class Take:
    """The place of one reply among those to a request."""

    order: int
    stored: dict[str, Any] | None = None
    """The reply as the file has it."""
    is_used: bool = False
    call: object = None
    """Set until its call has a final reply. The retries and hedges of a call share their messages' tuple."""


class Takes:
    """One model's replies to one request, each of which is given once while it records.

    They keep the order in which their calls began, whichever ended first or had to be tried again. So each
    sample gets the reply that it got before, and a prompt that lists the samples stays the same.
    """

    def __init__(self, file: RecordingFile, model: str, key: str, request: dict[str, Any]) -> None:
        self._file, self._model, self._key, self._request = file, model, key, request
        self._takes = [Take(order, each) for order, each in enumerate(self._in_file())]

    def next_recorded(self, request: Request, cap: int | None) -> tuple[Take, Reply | None]:
        """The next unused reply, or else the place for a new one."""
        earlier = next((each for each in self._takes if each.call is request.messages), None)
        for take in self._takes if earlier is None else ():
            if not take.is_used and take.stored is not None and _fits(take.stored, cap):
                take.is_used, reply = True, read_reply(take.stored)
                if reply.ending == "stopped" and not reply.parts:  # its silence may bring on a hedge
                    take.call = request.messages
                return take, reply
        order = len(self._takes) if earlier is None else earlier.order
        self._takes.append(take := Take(order, is_used=True))
        return take, None

    def next_in_turn(self, cap: int | None) -> Reply:
        """For replay alone: after the last reply comes the first again."""
        takes = [each for each in self._takes if _fits(each.stored or {}, cap)] or self._takes
        if all(each.is_used for each in takes):
            for each in takes:
                each.is_used = False
        take = next(each for each in takes if not each.is_used)
        take.is_used = True
        return read_reply(take.stored or {})

    def save(self, take: Take, reply: Reply | None, settings: dict[str, Any]) -> None:
        """Put `reply` in that place, or with `None` empty it."""
        with self._file.changing():
            others = self._in_file()
            for each in self._takes:
                if each.stored in others:
                    others.remove(each.stored)
            take.stored = None if reply is None else reply_json(reply)
            self._drop_lost_attempts(take)
            own = [each.stored for each in sorted(self._takes, key=lambda it: it.order) if each.stored]
            alike = self._file.exchanges.setdefault(self._key, {})
            alike[self._model] = Exchange(self._model, self._request, own + others)
            self._file.models[self._model] = settings

    def _drop_lost_attempts(self, take: Take) -> None:
        """Of a call's attempts that were stopped, such as a hedge's loser, at most the longest is kept."""
        attempts = [each for each in self._takes if each.order == take.order]
        stored = [each for each in attempts if each.stored]
        lost = [each for each in stored if (each.stored or {}).get("ending") == "stopped"]
        if len(lost) < len(stored):
            for each in attempts:
                each.call = None
        elif lost:
            lost.remove(max(lost, key=lambda each: len(str(each.stored))))
        for each in lost:
            each.stored = None

    def _in_file(self) -> list[dict[str, Any]]:
        exchange = self._file.exchanges.get(self._key, {}).get(self._model)
        return list(exchange.replies) if exchange else []


def _fits(stored: dict[str, Any], cap: int | None) -> bool:
    """A reply that reached its cap would have gone on under a higher one."""
    return bool((stored.get("cap") or math.inf) >= (cap or math.inf))
