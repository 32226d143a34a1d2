"""`RecordedModel`: replaying a reply, and recording one that is missing."""

import asyncio
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from copy import copy
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from fanjoin.adapters.recorded.file import Exchange, RecordingFile, Settings
from fanjoin.adapters.recorded.replies import Reply
from fanjoin.adapters.recorded.requests import difference, key_of, request_json
from fanjoin.dispatch.faults import Fault
from fanjoin.kernel.errors import FINAL, CutOff, ModelError, describe
from fanjoin.kernel.models.model import Model, Part, Request, TokenCap, WrapperModel, require_model
from fanjoin.kernel.models.price import RATES, Price
from fanjoin.kernel.records import Usage

# At the end of a reply that was stopped, its reader has this long to stop it again.
_STOP_SECONDS = 1.0
_HOW_TO_RECORD = "To record it, give RecordedModel a model"


@dataclass
class _Replies:
    """Those to one request, in the order in which their calls began, whichever ended first.

    So each of several samples gets the reply that it got before, and a prompt that lists them stays the same.
    """

    request: dict[str, Any]
    by_turn: dict[int, Reply]
    turns: int = 0
    failed: dict[int, object] = field(default_factory=dict)
    """The messages of each turn that failed. A retry has the very same tuple, and gets its turn back."""

    def take_turn(self, request: Request) -> int:
        for turn, messages in self.failed.items():
            if messages is request.messages:
                del self.failed[turn]
                return turn
        self.turns += 1
        return self.turns - 1


class RecordedModel(Model):
    """A model that replays replies from a JSON file. Given a `model`, it records those that are missing.

    Requests match if their messages, attachments, tools, purpose, sampling and output schema do. Identical
    ones get their replies in turn. After the last, a `model` is asked for another; without one, the replies
    start over. A request that was never recorded fails without a retry, and the reason shows how it differs
    from the nearest one. The model is no part of a request, so give each model a file of its own.

    The file holds prompts and replies, and so whatever secrets they do, but no key, header or attachment's
    data. It is saved after each reply, and several tests and processes may share it. Failures are not
    recorded, except for a full context or a malformed reply. Nothing is ever removed: delete the file to
    start afresh. Replies replay without delays, so a race between two different requests may have another
    winner.

    Args:
        model: Its settings apply, except `hedge`. Replies of its fallbacks are recorded as its own.

    Raises:
        FileNotFoundError: There is neither a file nor a model.
        ValueError: The file is not a recording.
    """

    def __init__(self, path: str | PathLike[str], model: Model | None = None) -> None:
        if model is None and not Path(path).exists():
            raise FileNotFoundError(f"there is no recording at {path}. {_HOW_TO_RECORD}")
        self._file, self._live = RecordingFile(Path(path)), model
        self._replies: dict[str, _Replies] = {}
        if model is None:
            stored = self._file.settings
            price = stored.price and _RecordedPrice(**vars(stored.price))
            super().__init__(stored.name, max_tokens=stored.max_tokens, price=price, retries=0)
            self.provider = stored.provider
        else:
            require_model("model", model)
            rates = model.price and Price(**{name: getattr(model.price, name) for name in RATES})
            self._settings = Settings(model.name, model.provider, model.max_tokens, rates)
            self._wrap(model)
        self.caps_replies = False  # a reply may have been recorded under a larger budget

    async def stream(self, request: Request) -> AsyncGenerator[Part, None]:
        replies = self._replies_to(request)
        turn, cap = replies.take_turn(request), request.max_tokens or self.max_tokens
        reply = replies.by_turn.get(turn if self._live else turn % len(replies.by_turn))
        # One that reached its cap would have gone on under a higher one.
        if reply and (not self._live or (reply.cap or math.inf) >= (cap or math.inf)):
            for part in reply.parts:
                yield part
                await asyncio.sleep(0)  # so that the planner reads, and may stop, as the reply comes
            if reply.ending != "stopped":
                _raise_again(reply)
                return
            await asyncio.sleep(_STOP_SECONDS)
            reason = (
                f"{self._file.path} lacks the rest of this reply, which was stopped while it was recorded"
            )
            if not self._live:
                raise ModelError(f"{reason}. {_HOW_TO_RECORD}", fault=FINAL)
            del replies.by_turn[turn]
            replies.failed[turn] = request.messages
            raise ModelError(reason, fault=Fault("stale"))  # so that the kernel asks again
        async with aclosing(self._record(request, replies, turn)) as parts:
            async for part in parts:
                yield part

    async def aclose(self) -> None:
        if self._live is not None:
            await self._live.aclose()

    def _wrap(self, model: Model) -> None:
        """Take its settings. Its fallbacks are recorded too, or a replay would lack their replies."""
        vars(self).update(vars(WrapperModel(model)), _live=model, caps_replies=False, hedge=0.0)
        twins = tuple(copy(self) for _ in model.fallbacks)  # they share the file and the turns
        for twin, fallback in zip(twins, model.fallbacks, strict=True):
            twin._wrap(fallback)
        self.fallbacks = twins

    def _replies_to(self, request: Request) -> _Replies:
        if (key := key_of(asked := request_json(request))) not in self._replies:
            self._file.read()  # another may have recorded it meanwhile
            recorded = self._file.exchanges[key].replies if key in self._file.exchanges else []
            if not (recorded or self._live):
                reason = f"{self._file.path} has no reply to this {request.purpose!r} request, which was not "
                reason += f"recorded. {_HOW_TO_RECORD}."
                if others := [each.request for each in self._file.exchanges.values()]:
                    reason += f" From the nearest one (-), it (+) differs so:\n{difference(asked, others)}"
                raise ModelError(reason, fault=FINAL)
            self._replies[key] = _Replies(asked, dict(enumerate(recorded)))
        return self._replies[key]

    async def _record(self, request: Request, replies: _Replies, turn: int) -> AsyncGenerator[Part, None]:
        assert self._live is not None
        reply = Reply(parts=[])
        try:
            async with aclosing(self._live.stream(request)) as parts:
                async for part in parts:
                    if isinstance(part, Usage) and self.price is not None:
                        part = replace(part, cost=self.price.of(part))
                    if isinstance(part, TokenCap):
                        reply.cap = request.max_tokens or self.max_tokens
                    reply.parts.append(part)
                    yield part
        except (GeneratorExit, asyncio.CancelledError):
            self._save(replies, turn, replace(reply, ending="stopped"))
            raise
        except CutOff as error:
            self._save(replies, turn, replace(reply, ending="cut_off", reason=error.reason))
            raise
        except Exception as error:
            # After these two the next request differs, so a replay must meet them too.
            if isinstance(error, ModelError) and (
                error.fault.context_full or error.fault.kind == "malformed"
            ):
                reply.ending = "context_full" if error.fault.context_full else "malformed"
                self._save(replies, turn, replace(reply, reason=error.reason, feedback=error.fault.feedback))
            else:
                replies.failed[turn] = request.messages
            raise
        self._save(replies, turn, reply)

    def _save(self, replies: _Replies, turn: int, reply: Reply) -> None:
        replies.by_turn[turn] = reply
        exchange = Exchange(replies.request, [each for _, each in sorted(replies.by_turn.items())])
        try:
            self._file.save(exchange, self._settings)
        except (OSError, ValueError) as error:  # asking the model again would not help
            raise ModelError(f"cannot record in {self._file.path}: {describe(error)}", fault=FINAL) from error


def _raise_again(reply: Reply) -> None:
    """Raise the error that ended it, if one did."""
    if reply.ending == "cut_off":
        raise CutOff(reply.reason)
    if reply.ending == "context_full":
        raise ModelError(reply.reason, fault=Fault("final", context_full=True))
    if reply.ending == "malformed":
        raise ModelError(reply.reason, fault=Fault("malformed", feedback=reply.feedback))


@dataclass(frozen=True, kw_only=True)
class _RecordedPrice(Price):
    """The rates for budgets. A reply costs what it did, which may have depended on the hour or the model."""

    def of(self, usage: Usage) -> float:
        return super().of(usage) if usage.cost is None else usage.cost
