"""A model in the roles of proposer and judge."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from fanjoin.kernel.errors import InvalidOutput
from fanjoin.kernel.model_calls.reply import Reply
from fanjoin.kernel.models.model import Message, Model
from fanjoin.kernel.models.output import MAX_REPAIRS
from fanjoin.kernel.run import Run
from fanjoin.kernel.values.quoting import one_line
from fanjoin.planners.language.labels import skip_thinking
from fanjoin.planners.language.scanner import WHITESPACE, Parser, Reading
from fanjoin.planners.language.stray_calls import tries_to_call
from fanjoin.planners.toolkit.asking import ask_for_text
from fanjoin.planners.toolkit.judging import Score, choice
from fanjoin.planners.toolkit.prompting import conversation, numbered_list, section
from fanjoin.planners.toolkit.reading import ReplyReading
from fanjoin.planners.tree.problem import Emit, Path

PROPOSE = (
    "You are solving the user's problem one step at a time, and write only the next step. "
    'A step that completes the solution is written as "Final Answer: " and the answer.'
)
JUDGE = "You judge partial solutions to the user's problem by how likely they are to lead to a right answer."

_LIST = "Write up to {count} different next steps, one per line, and nothing else."
_SAMPLE = "Write the next step, and nothing else."
_LAST = 'This is the last step, so it must begin with "Final Answer: ".'
_SCORE = "Score these steps from 0 (hopeless or wrong) to 10 (sure to be right)."
_VOTE = "Reply with the number of the most promising candidate."

# Journals hold these names, so they must never change.
_STORED_SAMPLE_NAME = "Thinkers.sample_thoughts.<locals>.sample"
_STORED_JUDGE_NAME = "Thinkers._poll.<locals>.<lambda>"

_ANYTHING = re.compile(r".*", re.DOTALL)
_LONE_TAG = re.compile(r"</?(?:tool|function)_calls?>")
_BULLET = re.compile(r"(?:[-*•]|\d{1,3}[.)])\s+")
_ANSWER = re.compile(r"(?im)^\W{0,8}final answer\b")


def is_answer(thought: object) -> bool:
    return isinstance(thought, str) and bool(_ANSWER.search(thought))


class _ThoughtParser(Parser[str]):
    """A parser that gives each line of a reply as one thought, without its bullet or number."""

    def _read(self) -> Reading[None]:
        while (yield from self.scanner.skip(WHITESPACE)):
            if not (yield from skip_thinking(self.scanner)):
                line = (yield from self.scanner.rest_of_line()).strip()
                if is_answer(line) and line.rstrip("*: ").lower().endswith("final answer"):
                    rest = [line, "\n"]  # the answer is on the lines below
                    while piece := (yield from self.scanner.piece(_ANYTHING)):
                        rest.append(piece)
                    line = "".join(rest).strip()
                # A fence is no thought, nor is a heading such as "Possible steps:".
                if not (line.startswith("```") or line.rstrip("*").endswith(":")):
                    self._found.append(line[bullet.end() :] if (bullet := _BULLET.match(line)) else line)


@dataclass(frozen=True, kw_only=True)
class ModelRoles:
    """The model's proposer and judge for one question. `TreeOfThoughts` explains the settings."""

    question: str
    has_goal: bool
    """Whether the caller gave a `solved` function."""
    depth: int
    branches: int
    judges: int
    temperature: float | None
    proposer_model: Model | None
    judge_model: Model | None
    proposer_prompt: str
    judge_prompt: str

    async def list_thoughts(self, run: Run, path: Path, emit: Emit) -> None:
        messages = self._proposing(run, path, _LIST.format(count=self.branches))
        for _ in range(1 + MAX_REPAIRS):
            async with run.stream(messages, model=self.proposer_model, purpose="propose") as reply:
                if await self._emit_lines(run, reply, path, emit):
                    return
            messages += [
                Message("assistant", "(nothing)"),
                Message(
                    "user",
                    "Your reply held no usable step. "
                    + (_LAST if self._is_last(path) else _LIST.format(count=self.branches)),
                ),
            ]
        raise InvalidOutput(f"the 'propose' reply still held no step after {MAX_REPAIRS} repairs")

    async def _emit_lines(self, run: Run, reply: Reply, path: Path, emit: Emit) -> bool:
        """Emit the reply's thoughts, and tell whether it had any. Retry if it breaks before the first."""
        while True:
            reading, emitted = ReplyReading(run, reply, lambda _: _ThoughtParser()), 0
            async for thought in reading:
                # A step may well name a tool, for the caller's own judge to act on.
                names = run.tools.names if is_answer(thought) or self._is_last(path) else ()
                is_call = reply.recorded_format != 1 and (
                    tries_to_call(thought, names) or bool(_LONE_TAG.fullmatch(thought))
                )
                # A broken line may be cut short.
                if reading.broken is None and self._fits(path, thought) and not is_call:
                    emit(emitted, thought)
                    if (emitted := emitted + 1) == self.branches:
                        break
            if emitted or reading.broken is None:
                return bool(emitted)
            if not reply.retry():
                raise reading.broken

    async def sample_thoughts(self, run: Run, path: Path, emit: Emit) -> None:
        messages = self._proposing(run, path, _SAMPLE)

        def read(reply: str) -> str:
            return reply.strip() if self._fits(path, reply) else ""

        async def sample(run: Run, index: int) -> None:
            options: dict[str, Any] = {"model": self.proposer_model, "temperature": self.temperature}
            emit(index, await ask_for_text(run, messages, purpose="propose", read=read, **options))

        await run.map(sample, range(self.branches), name=_STORED_SAMPLE_NAME)

    async def score(self, run: Run, path: Path) -> float:
        """The judges' mean score for a path, from 0 to 1."""
        scores = await self._ask_judges(
            run, Score, section("Steps", "\n".join(one_line(str(each)) for each in path)), _SCORE
        )
        return sum(scores) / len(scores) / 10

    async def vote(self, run: Run, paths: list[Path]) -> list[float]:
        """Each candidate's share of the votes."""
        if len(paths) == 1:
            return [1]
        candidates = numbered_list(" / ".join(map(str, path)) for path in paths)
        votes = Counter(
            await self._ask_judges(run, choice(1, len(paths)), f"Candidates:\n{candidates}", _VOTE)
        )
        return [votes[number] / votes.total() for number in range(1, len(paths) + 1)]

    async def _ask_judges(self, run: Run, output: object, *texts: str) -> list[float]:
        messages = conversation(run, self.judge_prompt, self.question, *texts)
        temperature = self.temperature if self.judges > 1 else None
        return await run.map(
            lambda run, _: run.ask(
                messages, output=output, model=self.judge_model, purpose="judge", temperature=temperature
            ),
            range(self.judges),
            name=_STORED_JUDGE_NAME,
        )

    def _is_last(self, path: Path) -> bool:
        return len(path) + 1 == self.depth

    def _fits(self, path: Path, thought: str) -> bool:
        """Whether a thought may follow `path`. With no `solved`, the last step must be a final answer."""
        return is_answer(thought) or not self._is_last(path) or self.has_goal

    def _proposing(self, run: Run, path: Path, request: str) -> list[Message]:
        last = _LAST if self._is_last(path) else ""
        steps = section("Steps so far", numbered_list(path))
        return conversation(run, self.proposer_prompt, self.question, steps, request, last)
