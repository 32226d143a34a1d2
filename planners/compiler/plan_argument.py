"""The argument of `run_plan`, decoded while its JSON is still arriving."""

import json
import re

from fanjoin.kernel.errors import Rejected

_HEAD = re.compile(r'\s*\{\s*"plan"\s*:\s*"')
# Whole characters only. An escape or a surrogate pair may be split between two pieces.
_CHARACTERS = re.compile(
    r"""(?: [^"\\]++ | \\["\\/bfnrt]
          | \\u[dD][89abAB][0-9a-fA-F]{2} \\u[0-9a-fA-F]{4}
          | \\u(?![dD][89abAB])[0-9a-fA-F]{4}
        )*+""",
    re.VERBOSE,
)
_MAX_WAITING_CHARS = 1000

_decode = json.JSONDecoder(strict=False).decode  # models leave line breaks unescaped


class PlanArgument:
    """A reader of `{"plan": "..."}`. What it cannot decode early, it leaves until the call is whole."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._waiting = ""
        self._in_string = False

    @property
    def text(self) -> str:
        """The plan, as far as it was given."""
        return "".join(self._texts)

    def feed(self, piece: str) -> str:
        """Take more of the JSON, and give more of the plan."""
        if len(self._waiting) > _MAX_WAITING_CHARS:
            return ""
        self._waiting += piece
        if not self._in_string:
            if not (head := _HEAD.match(self._waiting)):
                return ""
            self._in_string, self._waiting = True, self._waiting[head.end() :]
        sure = _CHARACTERS.match(self._waiting)
        assert sure is not None
        self._waiting = self._waiting[sure.end() :]
        self._texts.append(_decode(f'"{sure.group()}"'))
        return self._texts[-1]

    def close(self, arguments: str) -> str:
        """Take the whole JSON, and give the rest of the plan. Raises `Rejected`."""
        try:
            written = _decode(arguments)
        except (ValueError, RecursionError) as error:
            raise Rejected(f"bad arguments: they are not valid JSON: {error}") from None
        match written:
            case {"plan": str(plan), **others} if not others and plan.startswith(given := self.text):
                self._texts = [plan]
                return plan[len(given) :]
        raise Rejected('bad arguments: give only "plan", as one string')
