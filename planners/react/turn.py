"""One reply of a ReAct model, whatever its protocol: some actions, or an answer."""

from abc import abstractmethod
from dataclasses import dataclass, field

from fanjoin.kernel.models.model import Message, Opaque
from fanjoin.planners.language.answers import AnswerReader, AnswerSink
from fanjoin.planners.language.arguments import Arguments
from fanjoin.planners.language.scanner import Parser


@dataclass(frozen=True, slots=True)
class Action:
    """A tool call that the model asked for, or the `fault` that keeps it from running."""

    name: str
    arguments: Arguments = field(default_factory=Arguments)
    fault: str | None = None

    @property
    def is_task(self) -> bool:
        """Whether it counts towards the limit on a turn's calls."""
        return True


class Turn(Parser[Action]):
    """The parser of one ReAct reply, which gives its actions and collects its answer."""

    def __init__(self, sink: AnswerSink | None) -> None:
        super().__init__()
        self._answer = AnswerReader(self.scanner, sink)

    @property
    def answer(self) -> str:
        """The reply's text, which is the answer only if the turn has no action."""
        return self._answer.text

    @abstractmethod
    def messages(self, observations: list[str], opaque: tuple[Opaque, ...]) -> list[Message]:
        """The turn as it stands in the history, with one observation for each action that was taken.

        `opaque` is what the provider wants back with native calls.
        """
