"""Sample, vote, and stop when the rest could not change the outcome."""

import math
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from fanjoin.dispatch.checks import require_choice
from fanjoin.kernel.callbacks import awaited
from fanjoin.kernel.errors import Exhausted, RunError
from fanjoin.kernel.models.model import Model
from fanjoin.kernel.run import Planner, Run, require_planner
from fanjoin.planners.one_call import ChainOfThought
from fanjoin.planners.toolkit.extraction import vote_key
from fanjoin.planners.toolkit.judging import choice
from fanjoin.planners.toolkit.prompting import conversation, data_section, numbered_list
from fanjoin.planners.toolkit.settings import check_settings, require_functions
from fanjoin.planners.voting.tally import Group, Tally

MATCH = (
    "Decide whether the new answer to the question says the same as one of the numbered answers. "
    "Reply with that answer's number, or with 0 if it differs from all of them."
)
ARBITRATE = "The numbered answers to the question disagree. Reply with the number of the one that is right."

# Journals hold this name, so it must never change.
_STORED_NAME = "_Poll._sample"


@dataclass(frozen=True)
class SelfConsistency:
    """A planner that runs `inner` several times at once, without writes, and takes a vote."""

    inner: Planner = field(default_factory=ChainOfThought)
    _: KW_ONLY
    samples: int = 5
    key: Callable[[Any], object] = vote_key
    """`key(answer)` is the vote. `None` abstains."""
    stop: Literal["lead", "beta"] | None = "lead"
    wave: int | None = None
    """How many samples run at a time. By default, all."""
    weight: Literal["logprob"] | Callable[[Any], float] | None = None
    """A sample's confidence, from 0 to 1: the mean probability of its tokens, or `weight(answer)`."""
    skip_above: float | None = None
    """The first sample runs alone, and is the answer if its confidence is at least this."""
    temperature: float | None = 0.7
    model: Model | None = None
    match_model: Model | None = None
    """If given, it decides whether answers with different keys are the same."""
    arbiter_model: Model | None = None
    """If given, it chooses whenever the samples disagree."""
    match_prompt: str = field(default=MATCH, repr=False)
    arbiter_prompt: str = field(default=ARBITRATE, repr=False)

    def __post_init__(self) -> None:
        check_settings(self, samples=1, wave=1)
        require_planner(self.inner)
        require_functions(self, "key")
        require_choice("stop", self.stop, ("lead", "beta", None))
        if not callable(self.weight):
            require_choice("weight", self.weight, ("logprob", None))
        if self.skip_above is not None and not 0 <= self.skip_above <= 1:
            raise ValueError(f"skip_above must be a confidence from 0 to 1, not {self.skip_above!r}")

    async def solve(self, run: Run, question: str) -> Any:
        return await _Sampling(self, run, question).solve()


class _Sampling:
    """The state of one self-consistency run: its votes, and the samples that failed."""

    def __init__(self, settings: SelfConsistency, run: Run, question: str) -> None:
        self._settings, self._run, self._question = settings, run, question
        self._tally = Tally()
        self._failures: dict[int, RunError] = {}

    async def solve(self) -> Any:
        run, settings = self._run, self._settings
        run.note(stopped_by=await self._collect())
        if not (ranking := self._tally.ranking):
            if len(self._failures) == self._tally.taken:
                failures = (self._failures[sample] for sample in sorted(self._failures))
                raise min(failures, key=lambda failure: failure.partial is None)
            raise Exhausted(f"none of {self._tally.taken} samples gave an answer to vote on")
        if len(ranking) == 1 or settings.arbiter_model is None:
            return ranking[0].answer
        chosen = ranking[
            await self._pick(ranking, settings.arbiter_prompt, settings.arbiter_model, "arbitrate") - 1
        ]
        run.note(arbiter_chose=chosen.answer)
        return chosen.answer

    async def _collect(self) -> str | None:
        """Gives the rule that stopped the sampling early, if one did."""
        settings, tally = self._settings, self._tally
        skip_above = math.inf if settings.skip_above is None else settings.skip_above
        for numbers in self._waves():
            async with self._run.as_completed(self._sample, numbers, name=_STORED_NAME) as outcomes:
                async for index, outcome in outcomes:
                    confidence = await self._count(numbers[index], outcome)
                    self._run.note(
                        tally=tally.summary(), samples=tally.taken, abstained=sorted(tally.abstained)
                    )
                    if tally.taken == settings.samples:
                        return None
                    if tally.taken == 1 and confidence is not None and confidence >= skip_above:
                        return "confidence"
                    if settings.stop == "lead" and tally.cannot_be_caught(settings.samples - tally.taken):
                        return "lead"
                    if settings.stop == "beta" and tally.is_confident():
                        return "beta"
            if self._run.exhausted:
                break
        return None

    def _waves(self) -> Iterator[list[int]]:
        settings = self._settings
        numbers, size = list(range(settings.samples)), settings.wave or settings.samples
        if settings.skip_above is not None:
            yield [numbers.pop(0)]
        for start in range(0, len(numbers), size):
            yield numbers[start : start + size]

    async def _sample(self, run: Run, _: int) -> tuple[Any, float | None]:
        """An answer, and its confidence if that is known."""
        settings = self._settings
        by_logprob = settings.weight == "logprob" or (
            settings.weight is None and settings.skip_above is not None
        )
        answer = await run.solve(
            settings.inner,
            self._question,
            tools=run.tools.without_writes(),
            model=settings.model,
            output=run.output,
            temperature=settings.temperature,
            logprobs=by_logprob,
        )
        if callable(settings.weight):
            if not 0 <= (confidence := await awaited(settings.weight(answer))) <= 1:
                raise ValueError(f"weight must give a confidence from 0 to 1, not {confidence!r}")
            return answer, confidence
        logprob = run.model_calls[-1].logprob if by_logprob and run.model_calls else None
        return answer, None if logprob is None else math.exp(min(logprob, 0))

    async def _count(self, sample: int, outcome: tuple[Any, float | None] | Exception) -> float | None:
        settings, tally = self._settings, self._tally
        if isinstance(outcome, Exception):
            if not isinstance(outcome, RunError):
                raise outcome
            self._failures[sample] = outcome
        if isinstance(outcome, Exception) or (key := await awaited(settings.key(outcome[0]))) is None:
            tally.abstain(sample)
            return None
        answer, confidence = outcome
        group = tally.group_of(key)
        if group is None and settings.match_model is not None and (ranking := tally.ranking):
            new = data_section("New answer", answer)
            number = await self._pick(
                ranking, settings.match_prompt, settings.match_model, "match", new, least=0
            )
            group = ranking[number - 1] if number else None
        tally.vote(
            sample, answer, 1 if settings.weight is None or confidence is None else confidence, key, group
        )
        self._run.keep(tally.ranking[0].answer)
        return confidence

    async def _pick(
        self, groups: list[Group], prompt: str, model: Model, purpose: str, more: str = "", least: int = 1
    ) -> int:
        answers = f"Answers:\n{numbered_list(group.answer for group in groups)}"
        messages = conversation(self._run, prompt, f"Question:\n{self._question}", answers, more)
        return int(
            await self._run.ask(messages, output=choice(least, len(groups)), model=model, purpose=purpose)
        )
