"""Holding back every call on a quota after a Retry-After, and ramping up afterwards. No I/O."""

import math

from fanjoin.dispatch.faults import Refused

_LONGEST = 3600.0  # one wrong header must not stop a service for days

# The ramp after a pause of a second or more. A shorter pause scales these times down.
FIRST_GAP = 0.05
HALF_LIFE = 0.2
HALVINGS = 8


def too_long(seconds: float) -> Refused:
    return Refused(f"throttled for {seconds:.0f} s more, which is past the deadline")


class Pause:
    """The time until which no call may start, and the spacing of the first calls after it."""

    def __init__(self) -> None:
        self.until = self.next_start = -math.inf
        self._scale = 0.0

    def begin(self, now: float, seconds: float) -> bool:
        """Pause for `seconds` from now, and tell whether that made the pause longer."""
        until = now + min(seconds, _LONGEST)
        if seconds <= 0 or until <= self.until:
            return False
        self.until = self.next_start = until
        self._scale = min(seconds, 1)
        return True

    def started(self, now: float) -> None:
        """Note that a call started. The gap to the next keeps halving, to avoid a thundering herd."""
        if self._scale and (halvings := (now - self.until) / (HALF_LIFE * self._scale)) < HALVINGS:
            self.next_start = now + FIRST_GAP * self._scale / 2**halvings
