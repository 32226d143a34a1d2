"""Finding the answer at the end of a model's reasoning, and telling when two answers are the same."""

import re
import unicodedata
from decimal import Decimal

from fanjoin.kernel.values import to_text

# From the surest mark to the least sure. The last place where one stands counts.
_MARKS = (
    re.compile(r"(?i)\bfinal answer\**\s{0,8}(?::|is\b:?)\**"),
    re.compile(r"(?m)^[ \t*]{0,8}(?:(?i:answer)\**:|A:)\**|^#### (?=[-$\d])"),
    re.compile(r"(?i)\bthe answer\b(?: \([^()\n]{0,40}\))? is\b:?"),
)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]{0,200}\}){1,200})\}")
_NUMBER = re.compile(
    r"(?<![\w.,])(?:\d{1,3}(?:,\d{3}){1,12}(?!,?\d)|\d{1,40}|(?=\.\d))(?:\.\d{1,40})?(?![.,]?\d)"
)
_CURRENCY = re.compile(r"\\?[$€£¥]\s?")


def extract_answer(text: str) -> str:
    """What follows the last mark such as `Final Answer:`, or else all of the text."""
    for mark in _MARKS:
        if (found := list(mark.finditer(text))) and (rest := text[found[-1].end() :].strip()):
            text = rest
            break
    boxed = _BOXED.findall(text)
    return str(boxed[-1]) if boxed else text.strip()


def vote_key(answer: object) -> str | None:
    """The answer without its case, spacing, closing marks and currency, and with numbers spelt one way."""
    text = unicodedata.normalize("NFKC", extract_answer(to_text(answer))).replace("−", "-")
    text = _NUMBER.sub(_plain_number, _CURRENCY.sub("", text.replace("**", "")))
    return " ".join(text.casefold().split()).strip("\"'`“”").rstrip(".!").strip("\"'`“” ") or None


def _plain_number(number: re.Match[str]) -> str:
    digits = f"{Decimal(number.group().replace(',', '') or 0):f}" if number.group() else ""
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def without_label(reply: str) -> str:
    """For a reply that should be the answer alone, but may open with a label all the same."""
    return re.sub(r"(?i)\A[\s*]*(?:final )?answer\**:\**", "", reply).strip()
