"""Lowering a cap on replies that the user did not choose, for a server that refuses so large a one."""

import re

from fanjoin.kernel.errors import ModelError
from fanjoin.kernel.models.model import Request, estimate_input_tokens

_LOWER_CAPS = (8192, 4096)
_NAMES_THE_CAP = re.compile(r"max.?(?:completion|output|new)?.?tokens", re.IGNORECASE)


class CapCeiling:
    """The largest caps that one model's server has not refused."""

    def __init__(self) -> None:
        self._from_prompt: dict[int, int] = {}
        """Each lower cap, with the tokens of the shortest prompt that needs it."""

    def apply(self, cap: int, request: Request) -> int:
        prompt = estimate_input_tokens(request) if self._from_prompt else 0
        return min([cap, *(lower for lower, least in self._from_prompt.items() if prompt >= least)])

    def learn(self, request: Request, error: ModelError) -> bool:
        """Tell whether the next request would have a lower cap."""
        cap = request.max_tokens or 0
        lower = next((each for each in _LOWER_CAPS if each < cap), None)
        is_over_quota = error.fault.kind == "refused"  # OpenAI and Groq count the cap towards a quota
        if not lower or not (
            is_over_quota or _NAMES_THE_CAP.search(error.reason) or str(cap) in error.reason
        ):
            return False
        # Where prompt and cap are too much only together, shorter prompts keep their room for reasoning.
        least = estimate_input_tokens(request) if error.fault.context_full or is_over_quota else 0
        self._from_prompt[lower] = min(least, self._from_prompt.get(lower, least))
        return True
