"""The conversation before this run, as a model is shown it."""

from fanjoin.kernel.models.model import Message
from fanjoin.kernel.run import Run


def earlier_turns(run: Run, *, native: bool = False) -> list[Message]:
    """`native` says that the request offers the run's tools for native calls."""
    return run.earlier_turns(native=native)
