"""Reading a model's text as the type that the caller asked for."""

import json
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from fanjoin.kernel.errors import Exhausted, InvalidOutput, list_faults, validation_faults
from fanjoin.kernel.models.model import Message
from fanjoin.kernel.values.convert import to_text
from fanjoin.kernel.values.foreign import all_native, holds_foreign

MAX_REPAIRS = 2

PLAIN_REQUEST = "x-fanjoin-request"
"""A type that reads plain text says under this key of its schema how to ask for it."""

_AS_JSON = "Give the final answer as JSON alone, to fit this schema: "
_THINKING = re.compile(r"\A\s*<(think(?:ing)?)>.*?</\1>\s*", re.DOTALL | re.IGNORECASE)


class OutputType:
    """A type that an answer must fit, with the words that ask for it."""

    def __init__(self, kind: Any) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(kind)
            schema = self._adapter.json_schema()
        except (PydanticUserError, NameError) as error:
            raise TypeError(f"output must be a type that JSON can fill, and {kind!r} is not") from error
        self.kind = kind
        self.schema = None if kind is str or PLAIN_REQUEST in schema else schema
        """Of the reply, if it is to be JSON."""
        as_json = _AS_JSON + json.dumps(schema, ensure_ascii=False)
        self.request: str = "" if kind is str else schema.get(PLAIN_REQUEST, as_json)
        """What to tell a model, so that its answer fits."""

    async def read(
        self,
        what: str,
        answer: Any,
        messages: Sequence[Message],
        ask: Callable[[list[Message]], Awaitable[str]],
    ) -> Any:
        """Validate `answer`, the reply to `messages`. If it does not fit, say why and ask again."""
        conversation = list(messages)
        for repairs_left in range(MAX_REPAIRS, -1, -1):
            try:
                return self._validate(answer)
            except ValidationError as error:
                faults = list_faults(validation_faults(error))
            if repairs_left:
                conversation.append(Message("assistant", to_text(answer)))
                conversation.append(Message("user", f"That does not fit: {faults}\n{self.request}"))
                try:
                    answer = await ask(conversation)
                except Exhausted as error:
                    raise Exhausted(error.reason, partial=answer) from None
        reason = f"{what} does not fit its type after {MAX_REPAIRS} repairs: {faults}"
        raise InvalidOutput(reason, partial=answer)

    def _validate(self, answer: Any) -> Any:
        if self.kind is str:
            return to_text(answer)
        if not isinstance(answer, str):
            if self.kind is not Any and holds_foreign(answer):
                with suppress(ValidationError):  # a row may also be wanted as a tuple, which it is too
                    return self._adapter.validate_python(all_native(answer), from_attributes=True)
            return self._adapter.validate_python(answer, from_attributes=True)
        text = without_thinking(answer).strip()
        misfit = None
        for candidate in _json_candidates(text):
            try:
                return self._adapter.validate_json(candidate)
            except ValidationError as error:
                if misfit is None or misfit.errors()[0]["type"] == "json_invalid":
                    misfit = error
        try:
            return self._adapter.validate_python(text)  # a bare word may be a Literal, an Enum or a date
        except ValidationError as error:
            raise misfit or error from None


def output_type(kind: Any) -> OutputType:
    try:
        hash(kind)
    except TypeError:
        return OutputType(kind)
    return _cached_output_type(kind, repr(kind))


@lru_cache(maxsize=256)
def _cached_output_type(kind: Any, _spelling: str) -> OutputType:
    # `int | float` equals `float | int` but validates differently, so the spelling is part of the key.
    return OutputType(kind)


def without_thinking(text: str) -> str:
    return _THINKING.sub("", text, count=1)


def _json_candidates(text: str) -> Iterator[str]:
    """The text itself, then what models wrap their JSON in: a code fence, or a sentence."""
    yield text
    if len(fenced := text.split("```")) >= 3:
        yield fenced[1].removeprefix("json")
    if opener := re.search(r"[{\[]", text):
        yield text[opener.start() : text.rfind("}" if opener.group() == "{" else "]") + 1]
