"""A built-in workload, ready to run."""

import random
from collections.abc import Callable

from fanjoin.bench.questions.question import FollowUp, Question
from fanjoin.bench.simulation.conversation import conversation
from fanjoin.bench.simulation.enforcement import ProviderQuota
from fanjoin.bench.simulation.provider import CHARS_PER_TOKEN, Faults, Latency, SimulatedProvider
from fanjoin.bench.simulation.shapes import SHAPES, Problem
from fanjoin.bench.simulation.solver import Habits, Solver
from fanjoin.bench.simulation.world import ToolTime, slow_tool
from fanjoin.dispatch.checks import require_choice, require_count

_MAKERS: dict[str, Callable[[random.Random], Problem | list[Problem]]] = {
    **SHAPES,
    "conversation": conversation,
}
"""Each gives a question, or the turns of a conversation."""

WORKLOADS = tuple(_MAKERS)
ANSWER_TOKENS = 20


class Workload:
    """A set of `questions` of one shape, the `tools` they need, and a `provider` that answers them.

        work = Workload("eight-lookups")
        kernel = Kernel(Compiler(), model=work.provider.model(), tools=work.tools)
        result = await kernel.run(work.questions[0].text)

    The model serves `Compiler` in either protocol, `ReWOO` and native `ReAct`, in process or over HTTP.

    Args:
        size: How many questions there are, or conversations.
        thought_tokens: Written at the start of every reply.
        hedge: Whether the tools are hedged.
    """

    def __init__(
        self,
        name: str,
        *,
        size: int = 100,
        seed: int = 0,
        latency: Latency | None = None,
        tool_time: ToolTime | None = None,
        answer_tokens: int = ANSWER_TOKENS,
        thought_tokens: int = 0,
        chars_per_token: int = CHARS_PER_TOKEN,
        quota: ProviderQuota | None = None,
        faults: Faults | None = None,
        habits: Habits | None = None,
        hedge: bool = False,
    ) -> None:
        require_choice("the workload", name, WORKLOADS)
        require_count("size", size, least=1)
        require_count("answer_tokens", answer_tokens, least=1)
        require_count("thought_tokens", thought_tokens)
        shape, rng = _MAKERS[name], random.Random(f"{seed} {name}")
        made = [shape(rng) for _ in range(size)]
        turns = [turn for each in made for turn in enumerate(each if isinstance(each, list) else [each])]
        problems = [problem for _, problem in turns]
        facts = dict.fromkeys(step.fact for problem in problems for step in problem.steps)
        solver = Solver(
            problems,
            habits=habits or Habits(),
            answer_chars=answer_tokens * chars_per_token,
            thought_chars=thought_tokens * chars_per_token,
        )

        self.name, self.description = name, shape.__doc__ or name
        self.questions = [
            # Small talk has no right answer.
            (FollowUp if turn else Question)(
                problem.question, problem.true_answer() if problem.steps else None
            )
            for turn, problem in turns
        ]
        self.tools = [slow_tool(fact, tool_time or ToolTime(), seed=seed, hedge=hedge) for fact in facts]
        self.provider = SimulatedProvider(
            solver, latency=latency, quota=quota, faults=faults, chars_per_token=chars_per_token, seed=seed
        )
