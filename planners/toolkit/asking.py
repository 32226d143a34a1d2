"""Asking a role for text that it must not leave empty."""

from collections.abc import Callable
from typing import Any

from fanjoin.kernel.errors import InvalidOutput
from fanjoin.kernel.models.model import Message
from fanjoin.kernel.models.output import MAX_REPAIRS
from fanjoin.kernel.run import Run
from fanjoin.planners.toolkit.extraction import without_label
from fanjoin.planners.toolkit.reading import own_words


async def ask_for_text(
    run: Run,
    messages: list[Message],
    *,
    purpose: str,
    read: Callable[[str], str] = without_label,
    **options: Any,
) -> str:
    """Give what `read` finds in the reply. If it finds nothing, ask again."""
    for _ in range(1 + MAX_REPAIRS):
        reply = await run.ask(messages, purpose=purpose, **options)
        if text := read(reply):
            return text
        messages = [
            *messages,
            Message("assistant", own_words(reply)),
            Message("user", "That held no answer. Give one, as asked."),
        ]
    raise InvalidOutput(f"the {purpose!r} reply was still empty after {MAX_REPAIRS} repairs")
