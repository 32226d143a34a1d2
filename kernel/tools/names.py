"""The names of tools and parameters, and the other ways in which models spell them."""

import re
from collections.abc import Collection
from functools import partial
from unicodedata import is_normalized, normalize

MAX_NAME_CHARS = 128
RESERVED_NAMES = ("join", "finish")

folded = partial(normalize, "NFKC")
"""A name as Python reads it in source code, where the micro sign is the Greek letter mu."""

# Chat templates list tools within a namespace, and models repeat it, or the template's marks after the name.
_DECORATED = re.compile(r"(?:(?:functions?|tools?|default_api)[.:])?(.*?)(?::\d+|<\|.*)?\Z", re.DOTALL)


def is_name_char(char: str) -> bool:
    """Whether a name may hold it. `\\w` is not enough: it lacks the vowel signs of many scripts."""
    return char.isalnum() or f"_{char}".isidentifier()


def is_tool_name(name: str) -> bool:
    """An identifier, which may also hold dots and hyphens."""
    starts_well = name[:1].isidentifier() or (name[:1].isalnum() and not name[:1].isdecimal())
    return starts_well and len(name) <= MAX_NAME_CHARS and all(c in ".-" or is_name_char(c) for c in name)


def callable_name(name: str) -> str:
    """The nearest to another library's name for a tool that a plan can call."""
    usable = "".join(char if char in ".-" or is_name_char(char) else "_" for char in name)
    return usable if is_tool_name(usable[:1]) and usable not in RESERVED_NAMES else f"tool_{usable}"


def known_name(written: str, names: Collection[str]) -> str | None:
    """The one of `names` that Python would take for `written`, if there is just one."""
    if written in names:
        return written
    wanted = folded(written)
    if is_normalized("NFKC", " ".join(names)):  # as is usual, and far quicker to tell than name by name
        return wanted if wanted in names else None
    alike = [name for name in names if folded(name) == wanted]
    return alike[0] if len(alike) == 1 else None


def tool_named(written: str, names: Collection[str]) -> str | None:
    """The one of `names` that a model means by `written`, such as `search` by `functions.search`."""
    return known_name(written, names) or known_name(_DECORATED.sub(r"\1", written[:500].strip()), names)
