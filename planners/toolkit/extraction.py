"""Finding the answer at the end of a model's reasoning, and telling when two answers are the same."""

import json
import re
import unicodedata

from fanjoin.kernel.values.convert import to_json, to_text
from fanjoin.planners.language.answer_marks import after_best_mark, after_last_mark

_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]{0,200}\}){1,200})\}")
_NUMBER = re.compile(
    r"(?<![\w.,])(?:\d{1,3}(?:,\d{3}){1,12}(?!,?\d)|\d{1,40}|(?=\.\d))(?:\.\d{1,40})?(?![.,]?\d)"
)
_SHORT_ANSWER = 100
_CURRENCY = re.compile(r"\\?[$€£¥]\s?")


def extract_answer(text: str, is_format_1: bool = False) -> str:
    """What follows the last mark such as `Final Answer:`, or else all of the text."""
    text = after_best_mark(text) if is_format_1 else after_last_mark(text)
    boxed = _BOXED.findall(text)
    return str(boxed[-1]) if boxed else text.strip()


def vote_key(answer: object) -> str | None:
    """The answer without its case, spacing, closing marks and currency, and with numbers spelt one way."""
    if not isinstance(answer, str | int | float):
        return json.dumps(to_json(answer), sort_keys=True)
    text = unicodedata.normalize("NFKC", extract_answer(to_text(answer))).replace("−", "-").replace("**", "")
    first = text.partition("\n\n")[0].strip()
    if len(first) <= _SHORT_ANSWER and not first.endswith(":"):  # what follows a short answer is a sign-off
        text = first
    text = _NUMBER.sub(_plain_number, _CURRENCY.sub("", text))
    return " ".join(text.casefold().split()).strip("\"'`“”").rstrip(".!").strip("\"'`“” ") or None


def _plain_number(number: re.Match[str]) -> str:
    whole, _, fraction = number.group().replace(",", "").partition(".")
    if number.start() <= 1 or not fraction.strip("0"):  # "3.10" after a word may be a version
        fraction = fraction.rstrip("0")
    return f"{int(whole or 0)}.{fraction}".removesuffix(".") if number.group() else ""


def without_label(reply: str) -> str:
    """For a reply that should be the answer alone, but may open with a label all the same."""
    return re.sub(r"(?i)\A[\s*]*(?:final )?answer\**:\**", "", reply).strip()
