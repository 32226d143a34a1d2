"""The commonest line of a plan, read by two patterns: `1. search("Oslo", 3, near=[$2, $3])`.

Its arguments are whole numbers, references without a path, strings without an escape, a dollar sign or a
parenthesis, and flat lists of these. The general readers make the same of it, at several times the cost.
"""

import re

from fanjoin.planners.language.arguments import Arguments
from fanjoin.planners.language.statements import Call
from fanjoin.planners.language.strings import NUMBER, Ref

# Every part is optional, because the scanner waits for as long as the text so far matches. It must not wait
# after `join(` or `finish(`, which take effect at once.
SIMPLE_LINE = re.compile(
    r"""\n? (?:(?P<number>[0-9]{1,9}) (?:\. (?:\ (?!(?i:join|finish)\()
    (?P<call>[-.0-9A-Z_a-z]{0,128} (?:\( [^()\n]{0,256} \)?)?) (?P<end>(?=\n))? )?)?)?""",
    re.VERBOSE,
)
_ARGUMENT = re.compile(
    rf"""(?:([A-Za-z_]\w{{0,63}}+)=)?
    (?: (0|-?[1-9][0-9]{{0,17}}) | \$({NUMBER}) | ("[^"\\$\0-\x1f]*"|'[^'\\$\0-\x1f]*')
      | \[([^][]*)\] ) (?:,\ ?|\)\Z)""",
    re.VERBOSE | re.ASCII,
)


def simple_call(number: int, text: str) -> Call | None:
    """Read `name(...)`. Gives `None` unless its arguments are all simple, and in a valid order."""
    name, _, rest = text.partition("(")
    arguments = _arguments(rest) if name.isascii() and rest[-1:] == ")" else None
    return None if arguments is None else Call(number, name, arguments, None, text)


def _arguments(text: str) -> Arguments | None:
    """The last character of `text` is the closing parenthesis."""
    positional, keywords, at, end = [], {}, 0, len(text) - 1
    while at < end:
        if not (argument := _ARGUMENT.match(text, at)):
            return None
        keyword, number, task, string, items = argument.groups()
        if items is None:
            value: object = int(number) if number else Ref(int(task)) if task else string[1:-1]
        elif (inner := _arguments(f"{items})")) and not inner.keywords:
            value = inner.positional
        else:
            return None
        if keyword and keyword not in keywords:
            keywords[keyword] = value
        elif keywords:
            return None
        else:
            positional.append(value)
        at = argument.end()
    return Arguments(positional, keywords)
