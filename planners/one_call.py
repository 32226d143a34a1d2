"""The strategies that reason within one reply. They use no tools."""

from dataclasses import dataclass, field

from fanjoin.kernel.models.model import Model
from fanjoin.kernel.run import Run
from fanjoin.planners.toolkit.asking import ask_and_extract
from fanjoin.planners.toolkit.extraction import extract_answer
from fanjoin.planners.toolkit.prompting import conversation
from fanjoin.planners.toolkit.settings import check_settings

_ENDING = 'End with a line that holds "Final Answer: " and then the answer alone.'

STEP_BY_STEP = f"Work the user's question out in small steps, and write each one down. {_ENDING}"
PLAN_FIRST = (
    "First list what the user's question gives and what it asks, and write a short plan. "
    f"Then follow the plan step by step, checking each calculation. {_ENDING}"
)


@dataclass(frozen=True, kw_only=True)
class ChainOfThought:
    """A planner whose model reasons step by step. The answer is taken from the end of its reply."""

    model: Model | None = None
    prompt: str = field(default=STEP_BY_STEP, repr=False)

    def __post_init__(self) -> None:
        check_settings(self)

    async def solve(self, run: Run, question: str) -> str:
        messages = conversation(run, self.prompt, question, run.output_request)
        reasoning, answer = await ask_and_extract(run, messages, extract_answer, "reason", model=self.model)
        run.note(reasoning=reasoning.strip())
        return answer


@dataclass(frozen=True, kw_only=True)
class PlanAndSolve(ChainOfThought):
    """A chain of thought that begins with a plan."""

    prompt: str = field(default=PLAN_FIRST, repr=False)
