"""The commonest line of a plan, read by two patterns: `1. search("Oslo", 3, near=$2)`.

Its arguments are whole numbers, references without a path, and strings without an escape, a dollar sign
or a parenthesis. The general readers would make the same of it, at three times the cost.
"""

import re

from fanjoin.planners.language.arguments import Arguments
from fanjoin.planners.language.strings import NUMBER, Ref

# Every part is optional, because the scanner waits for as long as the text so far matches. It must not wait
# after `join(` or `finish(`, which take effect at once.
SIMPLE_LINE = re.compile(
    r"""\n? (?:(?P<number>[0-9]{1,9}) (?:\. (?:\ (?:(?!(?i:join|finish)\()(?P<name>[^\W\d][\w.-]{0,127})
    (?:\( (?P<arguments>[^()\n]{0,256}) (?:\) (?P<end>(?=\n))? )?)?)?)?)?)?""",
    re.VERBOSE,
)
_ARGUMENT = re.compile(
    rf"""(?:([A-Za-z_]\w{{0,63}})=)?
    (?: (0|-?[1-9][0-9]{{0,17}}) | \$({NUMBER}) | "([^"\\$]*)" | '([^'\\$]*)' ) (?:,\ ?|\Z)""",
    re.VERBOSE | re.ASCII,
)


def simple_arguments(text: str) -> Arguments | None:
    """`None` unless they are all simple, and in a valid order."""
    found, at = Arguments([], {}), 0
    while at < len(text):
        if not (argument := _ARGUMENT.match(text, at)):
            return None
        keyword, number, task, string, single_quoted = argument.groups()
        value = int(number) if number else Ref(int(task)) if task else string or single_quoted or ""
        if keyword and keyword not in found.keywords:
            found.keywords[keyword] = value
        elif found.keywords:
            return None
        else:
            found.positional.append(value)
        at = argument.end()
    return found
