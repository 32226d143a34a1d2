"""`Prefetcher`: what has been learnt from runs, and how it is kept."""

import json
import os
import secrets
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fanjoin.dispatch.checks import require_count, require_instance
from fanjoin.kernel.conversation.recording import turn_key
from fanjoin.kernel.prediction.steps import Said, Step
from fanjoin.kernel.prefetch.steps import steps_of_tasks
from fanjoin.kernel.trace.reading import Source, read_traces

VERSION = 1

_MAX_GUESSES = 20
_RUNS_PER_CHECK = 100


@dataclass(frozen=True, kw_only=True)
class PrefetchStats:
    """Counts of guesses. Those of a run under way may be neither used nor unused yet."""

    started: int = 0
    used: int = 0
    """Those whose result a task took, or a model was shown."""
    unused: int = 0


class Prefetcher:
    """Learns which reads follow which words and results, and starts them before the model asks.

    It guesses only at tools with `prefetch=True`. Use it from one event loop at a time.

    Args:
        show: Have a model call wait for the likely reads, and show them to it as calls already made.
        max_guesses: The most guesses that a run has started and not used.
    """

    def __init__(self, *, show: bool = False, max_guesses: int = _MAX_GUESSES) -> None:
        require_instance("show", show, bool)
        require_count("max_guesses", max_guesses, least=1)
        # Imported here, so that a program without a prefetcher does not pay for it.
        from fanjoin.kernel.prediction.predictor import Predictor

        self.show, self.max_guesses = show, max_guesses
        self._predictor = Predictor()
        self._counts = Counter[str]()
        self._runs = 0

    def stats(self) -> PrefetchStats:
        """The counts since this object was made."""
        return PrefetchStats(**self._counts)

    def _next_run_may_show(self) -> bool:
        """A model does not ask for what it is shown, so only a run that hides tells if a habit has ended."""
        self._runs += 1
        return self.show and self._runs % _RUNS_PER_CHECK != 0

    def learn(self, traces: Source | Iterable[Source]) -> None:
        """Learn from finished runs, oldest first: results, their traces, or the paths of saved ones."""
        conversations: dict[str | None, Sequence[Step]] = {}
        for trace in read_traces(traces, may_be_none=True):
            earlier = conversations.get(trace.follows, ())
            turn: list[Step] = [Said(trace.question), *steps_of_tasks(trace.tasks)]
            conversations[turn_key(trace.follows, trace.question)] = [*earlier, *turn]
            if trace.status == "finished":
                # A trace does not say which tools may be guessed. That is decided when a run begins.
                reads = {each.tool for each in turn if not isinstance(each, Said) and each.is_read}
                self._predictor.learn(earlier, turn, {name: {} for name in reads})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write what has been learnt as JSON. The file is replaced whole, so a reader never sees half."""
        path = Path(path)
        unfinished = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
        try:
            unfinished.write_text(json.dumps({"version": VERSION, "learnt": self._predictor.to_json()}))
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, show: bool = False, max_guesses: int = _MAX_GUESSES
    ) -> Self:
        """Read what `save` wrote. The file holds no options, so give them again."""
        prefetcher = cls(show=show, max_guesses=max_guesses)
        try:
            match json.loads(Path(path).read_bytes()):
                case {"version": int(version)} if version > VERSION:
                    raise ValueError(
                        f"its version is {version}, and this fanjoin reads {VERSION}; upgrade it"
                    )
                case {"version": int(), "learnt": dict(learnt)}:
                    prefetcher._predictor = prefetcher._predictor.from_json(learnt)
                case _:
                    raise ValueError("it was not written by Prefetcher.save")
        except (ValueError, RecursionError) as error:
            raise ValueError(f"cannot load a prefetcher from {path}: {error}") from None
        return prefetcher
