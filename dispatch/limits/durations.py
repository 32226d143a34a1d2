"""How long runs take once a quota has begun to serve them, and so when it is too late to begin. No I/O."""

from collections import deque

_RECENT_RUNS = 50


class Durations:
    """The durations of the recent runs of one kind.

    Both thresholds are seconds left, for a run that `had` so many when it joined the queue. They are below
    that, so no estimate, however wrong, counts against a run that has not had to wait.
    """

    def __init__(self) -> None:
        self._recent: deque[tuple[float, bool]] = deque(maxlen=_RECENT_RUNS)
        self._shortest = self._median = self._longest = 0.0

    def observe(self, seconds: float, *, has_finished: bool) -> None:
        self._recent.append((seconds, has_finished))
        finished = sorted([seconds for seconds, has_finished in self._recent if has_finished]) or [0]
        self._shortest, self._median = finished[0], finished[len(finished) // 2]
        self._longest = max(self._recent)[0]

    def at_risk_below(self, had: float) -> float:
        """A run at risk only loses its place, so this is generous. Each run that times out raises it."""
        return max(min(max(2 * self._longest, 0.1 * had), 0.9 * had), self.hopeless_below(had))

    def hopeless_below(self, had: float) -> float:
        """A hopeless run is seldom served, so this is cautious: it counts only runs that finished."""
        return max(self._shortest if self._shortest < 0.9 * had else had / 2, min(self._median, had / 4))
