"""The characters of names, for patterns. `\\w` lacks the vowel signs of Hindi, Thai and other scripts."""

import re

from fanjoin.kernel.tools.names import is_name_char

# Unicode has such signs only in these blocks. Going through all of it would slow down every import.
_BLOCKS = (range(0xB7, 0x3100), range(0xA600, 0xAC00), range(0xFB00, 0x10000))
_HIGHER_PLANES = "\U00010000-\U0001efff\U000e0100-\U000e01ef"


def _signs() -> str:
    """As ranges, since a pattern compiles faster so."""
    others = re.findall(r"\W", "".join(chr(code) for block in _BLOCKS for code in block))
    codes = {ord(char) for char in others if is_name_char(char)}
    firsts, lasts = (sorted(code for code in codes if code + step not in codes) for step in (-1, 1))
    return "".join(f"{chr(first)}-{chr(last)}" for first, last in zip(firsts, lasts, strict=True))


NAME_CHARS = rf"\w{_signs()}{_HIGHER_PLANES}"
"""To stand within brackets."""

NAME_START = r"(?:[^\W\d]|[\u1885\u1886\u2118\u212e])"
IDENTIFIER = rf"{NAME_START}[{NAME_CHARS}]{{0,127}}"
TOOL_NAME = rf"{NAME_START}[{NAME_CHARS}.-]{{0,127}}"
