"""`RecordedModel`: replaying a reply, and recording one that is missing."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from copy import copy
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from fanjoin.adapters.recorded.file import RecordingFile
from fanjoin.adapters.recorded.replies import Reply
from fanjoin.adapters.recorded.requests import difference, key_of, request_json
from fanjoin.adapters.recorded.takes import Take, Takes
from fanjoin.dispatch.faults import Fault
from fanjoin.kernel.errors import FINAL, CutOff, ModelError, describe
from fanjoin.kernel.models.model import (
    Model,
    Opaque,
    Part,
    Request,
    TokenCap,
    ToolCall,
    WrapperModel,
    require_model,
)
from fanjoin.kernel.models.price import RATES, Price
from fanjoin.kernel.records import Usage

# At the end of a reply that was stopped, its reader has this long to stop it again.
_STOP_SECONDS = 1.0
_HOW_TO_RECORD = "To record it, give RecordedModel a model"


class RecordedModel(Model):
    """A model that replays replies from a JSON file. Given a `model`, it records those that are missing.

    Requests match if their messages, attachments, tools, purpose, sampling and output schema do. Identical
    ones get their replies in the order in which they were recorded. After the last, a `model` is asked for
    another; without one, the replies start over. A request that was never recorded fails without a retry,
    and the reason shows how it differs from the nearest one.

    The file holds prompts and replies, and so whatever secrets they do, but no key, header or attachment's
    data. It is saved after each reply, and several models and processes may share it. Failures are not
    recorded, except for a full context or a malformed reply. Nothing is ever removed: delete the file to
    start afresh. Replies replay without delays, so a race between two different requests may have another
    winner.

    Args:
        model: Its settings apply, and replies of its fallbacks are recorded as its own.
        name: The model whose replies to replay, by default `model`'s name. Without a `model`, it is needed
            only if several have replied to the same request.

    Raises:
        FileNotFoundError: There is neither a file nor a model.
        ValueError: The file is not a recording.
    """

    def __init__(
        self, path: str | PathLike[str], model: Model | None = None, *, name: str | None = None
    ) -> None:
        if model is None and not Path(path).exists():
            raise FileNotFoundError(f"there is no recording at {path}. {_HOW_TO_RECORD}")
        self._file = RecordingFile(Path(path))
        self._takes: dict[tuple[str, str], Takes] = {}
        self._recorded_as, self._live = name, model
        if model is None:
            self._take_recorded_settings()
        else:
            require_model("model", model)
            self._recorded_as, self._settings = name or model.name, _settings_of(model)
            self._take_settings_of(model)
        self.caps_replies = False  # a reply may have been recorded under a larger budget

    async def stream(self, request: Request) -> AsyncGenerator[Part, None]:
        takes, cap = self._takes_for(request), request.max_tokens or self.max_tokens
        take, reply = takes.next_recorded(request, cap) if self._live else (None, takes.next_in_turn(cap))
        if reply is not None:
            for part in reply.parts:
                yield part
                await asyncio.sleep(0)  # so that the planner reads, and may stop, as the reply comes
            if reply.ending == "whole":
                return
            if reply.ending == "cut_off":
                raise CutOff(reply.reason)
            if reply.ending == "context_full":
                raise ModelError(reply.reason, fault=Fault("final", context_full=True))
            if reply.ending == "malformed":
                raise ModelError(reply.reason, fault=Fault("malformed", feedback=reply.feedback))
            await asyncio.sleep(_STOP_SECONDS)
        if take is None:
            raise ModelError(
                f"{self._file.path} lacks the rest of this reply, which was stopped while it was recorded. "
                + _HOW_TO_RECORD,
                fault=FINAL,
            )
        async with aclosing(self._record(request, takes, take, reply.parts if reply else [])) as parts:
            async for part in parts:
                yield part

    async def aclose(self) -> None:
        if self._live is not None:
            await self._live.aclose()

    def _take_settings_of(self, model: Model) -> None:
        """As any wrapper does. Its fallbacks are recorded too, or a replay would lack their replies."""
        vars(self).update(vars(WrapperModel(model)), _live=model, caps_replies=False)
        fallbacks = []
        for each in model.fallbacks:
            fallbacks.append(
                twin := copy(self)
            )  # it shares the file, and the place in each request's replies
            twin._take_settings_of(each)
        self.fallbacks = tuple(fallbacks)

    def _take_recorded_settings(self) -> None:
        """Budgets and results need a name and a price. With several models, the first stands for all."""
        models, name = self._file.models, self._recorded_as
        if name is not None and name not in models:
            raise ValueError(f"{self._file.path} has no model {name!r}, only {sorted(models)}")
        settings = models.get(name or min(models, default=""), {})
        try:
            super().__init__(
                name or " or ".join(sorted(models)) or "recorded",
                max_tokens=settings.get("max_tokens"),
                price=_RecordedPrice(**settings["price"]) if "price" in settings else None,
                retries=0,
            )
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self._file.path} cannot be read as a recording: in models, {error}") from None
        self.provider = settings.get("provider", self.provider)

    def _takes_for(self, request: Request) -> Takes:
        asked = request_json(request)
        key, name = key_of(asked), self._recorded_as
        if self._live is None or name is None:
            name = self._who_replied(key, asked)
        if (name, key) not in self._takes:
            self._takes[name, key] = Takes(self._file, name, key, asked)
        return self._takes[name, key]

    def _who_replied(self, key: str, asked: dict[str, Any]) -> str:
        def replied(key: str) -> list[str]:
            alike = self._file.exchanges.get(key, {})
            return [name for name in alike if alike[name].replies and self._recorded_as in (None, name)]

        if len(names := replied(key)) == 1:
            return names[0]
        if names:
            problem = f"has replies to this request from each of {names}. Choose one with name="
        else:
            problem = f"has no reply to this {asked['purpose']!r} request, which was not recorded. "
            problem += f"{_HOW_TO_RECORD}."
            if others := [
                all_[name].request for at, all_ in self._file.exchanges.items() for name in replied(at)
            ]:
                problem += f" From the nearest one (-), it (+) differs so:\n{difference(asked, others)}"
        raise ModelError(f"{self._file.path} {problem}", fault=FINAL)

    async def _record(
        self, request: Request, takes: Takes, take: Take, replayed: list[Part]
    ) -> AsyncGenerator[Part, None]:
        """Ask the model. The planner has had the `replayed` parts of a reply that was stopped too soon."""
        assert self._live is not None
        take.call = request.messages
        if any(isinstance(each, ToolCall | Opaque) for each in replayed):
            raise self._start_over(takes, take)
        had = "".join(each for each in replayed if isinstance(each, str))
        reply = Reply(parts=[], ending="stopped")
        try:
            async with aclosing(self._live.stream(request)) as parts:
                async for part in parts:
                    self._note(reply, part, request)
                    if had and isinstance(part, str):
                        if not (had.startswith(part) or part.startswith(had)):
                            break
                        part, had = part[len(had) :], had[len(part) :]
                    yield part
        except (GeneratorExit, asyncio.CancelledError):
            if not had:
                self._save(takes, take, reply)
            raise
        except CutOff as error:
            self._save(takes, take, replace(reply, ending="cut_off", reason=error.reason))
            raise
        except ModelError as error:
            # After these two the next request differs, so a replay must meet them too.
            if (fault := error.fault).context_full or fault.kind == "malformed":
                reply.ending = "context_full" if fault.context_full else "malformed"
                self._save(takes, take, replace(reply, reason=error.reason, feedback=fault.feedback))
            raise
        if had:
            raise self._start_over(takes, take)
        self._save(takes, take, replace(reply, ending="whole"))

    def _note(self, reply: Reply, part: Part, request: Request) -> None:
        if isinstance(part, Usage) and self.price is not None:
            part = replace(part, cost=self.price.of(part))
        if isinstance(part, TokenCap):
            reply.cap = request.max_tokens or self.max_tokens
        if isinstance(part, Part):  # the kernel refuses anything else
            reply.parts.append(part)

    def _start_over(self, takes: Takes, take: Take) -> ModelError:
        self._save(takes, take, None)
        reason = f"{self._file.path} had only the start of this reply, and the model does not repeat that"
        return ModelError(reason, fault=Fault("stale"))

    def _save(self, takes: Takes, take: Take, reply: Reply | None) -> None:
        try:
            takes.save(take, reply, self._settings)
        except (OSError, ValueError) as error:  # asking the model again would not help
            raise ModelError(f"cannot record in {self._file.path}: {describe(error)}", fault=FINAL) from error


@dataclass(frozen=True, kw_only=True)
class _RecordedPrice(Price):
    """The rates for budgets. A reply costs what it did, which may have depended on the hour or the model."""

    def of(self, usage: Usage) -> float:
        return super().of(usage) if usage.cost is None else usage.cost


def _settings_of(model: Model) -> dict[str, Any]:
    price = model.price and {name: getattr(model.price, name) for name in RATES}
    settings = {"provider": model.provider, "max_tokens": model.max_tokens, "price": price}
    return {name: value for name, value in settings.items() if value is not None}
