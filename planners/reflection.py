"""Draft, critique, revise."""

import json
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from fanjoin.kernel.models.model import Message, Model
from fanjoin.kernel.run import Planner, Run, require_planner
from fanjoin.planners.toolkit.asking import ask_for_text
from fanjoin.planners.toolkit.extraction import without_label
from fanjoin.planners.toolkit.judging import Critique
from fanjoin.planners.toolkit.prompting import answer_section, conversation
from fanjoin.planners.toolkit.settings import check_settings

CRITIQUE = (
    "Review the draft as a reply to the task. Name its most important faults and how to mend them, "
    "and score it from 0 (useless) to 10 (nothing to improve)."
)
REVISE = (
    "Rewrite the draft so that it meets the critique, and keep what was right. "
    "Reply with the new version alone."
)

_MAX_DRAFT_CHARS = 200_000

# Journals hold this name, so it must never change.
_STORED_NAME = "_ask"


async def _ask(run: Run, question: str) -> Any:
    return await _write(run, conversation(run, "", question), purpose="draft")


async def _write(run: Run, messages: list[Message], **options: Any) -> Any:
    if run.output not in (None, str):
        return await run.ask(messages, output=run.output, **options)
    return await ask_for_text(run, messages, read=str, may_be_empty=True, **options)


@dataclass(frozen=True)
class Reflection:
    """A planner that revises `inner`'s draft while a critic sees it improve, and gives the best one."""

    inner: Planner = _ask
    _: KW_ONLY
    rounds: int = 2
    """The most revisions."""
    min_gain: float = 0.5
    """On the critic's scale of 0 to 10. A revision that gains less is the last."""
    good_enough: float = 9
    writer_model: Model | None = None
    critic_model: Model | None = None
    critic_prompt: str = field(default=CRITIQUE, repr=False)
    reviser_prompt: str = field(default=REVISE, repr=False)

    def __post_init__(self) -> None:
        check_settings(self, rounds=1)
        require_planner(self.inner)
        for name in ("min_gain", "good_enough"):
            if not 0 <= getattr(self, name) <= 10:
                raise ValueError(f"{name} must be from 0 to 10, not {getattr(self, name)!r}")

    async def solve(self, run: Run, question: str) -> Any:
        task = f"Task:\n{question}"
        name = _STORED_NAME if self.inner is _ask else None
        best = draft = await run.solve(
            self.inner, question, name=name, model=self.writer_model, output=run.output
        )
        run.keep(best)
        scores: list[float] = []
        while True:
            shown = answer_section(run, "Draft", draft, _MAX_DRAFT_CHARS)
            messages = conversation(run, self.critic_prompt, task, shown)
            critique = await run.ask(messages, output=Critique, model=self.critic_model, purpose="critique")
            gain = critique.score - max(scores) if scores else self.min_gain
            if gain > 0:
                run.keep(best := draft)
            scores.append(critique.score)
            run.note(scores=scores)
            if gain < self.min_gain or critique.score >= self.good_enough or len(scores) > self.rounds:
                return best
            advice = answer_section(run, "Critique", critique.feedback)
            messages = conversation(run, self.reviser_prompt, task, shown, advice)
            revised = await _write(run, messages, model=self.writer_model, purpose="revise")
            draft = _as_text(revised, shown) if isinstance(revised, str) else revised


def _as_text(revised: str, shown: str) -> str:
    """A reviser that was shown the draft as a JSON string may reply with one."""
    text = without_label(revised)
    if text.startswith('"') and shown.startswith('Draft:\n"') and "\\n" in shown:
        with suppress(ValueError):
            return str(json.loads(text))
    return text
