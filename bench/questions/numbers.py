"""Numbers as people write them, in any country. A spelling such as 1.234 has two readings."""

import re
import unicodedata
from decimal import Decimal
from functools import partial
from typing import NamedTuple

_MARKS = str.maketrans(
    dict.fromkeys("−–‐‒", "-")
    | dict.fromkeys("’‘ʼ\N{ARABIC THOUSANDS SEPARATOR}", "'")
    | {"\N{ARABIC DECIMAL SEPARATOR}": "\N{MIDDLE DOT}", "\N{ARABIC PERCENT SIGN}": "%"}
)
_DOLLARS = "USD|CAD|AUD|NZD|SGD|HKD|MXN|BRL"
_CODES = f"{_DOLLARS}|EUR|GBP|JPY|CNY|RMB|INR|CHF|SEK|NOK|DKK|PLN|CZK|HUF|RUB|ZAR|KRW|TRY"
_CODES_OF_SIGN = {"$": _DOLLARS, "€": "EUR", "£": "GBP"}
_CURRENCY = rf"(?:[A-Z]{{0,2}}[$¢-¥֏؋৳฿៛₠-⃀]|[円元]|(?:kr|zł|Kc|Ft|Fr|Rs|Rp)\.?|{_CODES})"


def _grouped(separator: str, points: str) -> str:
    """Digits in threes, in India's twos, or in East Asia's fours. One group of four would be a fraction."""
    s = re.escape(separator)
    groups = rf"\d{{0,2}}(?:{s}\d{{3}})+|\d?(?:{s}\d\d)+{s}\d{{3}}|\d{{0,3}}(?:{s}\d{{4}}){{2,}}"
    end = rf"(?!{s}?\d)" if separator in ".," else r"(?!\d)"
    return rf"[1-9](?:{groups})(?:[{points}]\d+|{end})"


_DIGITS = "|".join(
    [
        _grouped(",", ".·"),
        _grouped(".", ","),
        *(_grouped(each, ".,·") for each in "' _"),
        # A decimal comma, unless it is in a list such as 1,2,3 or a pair such as (3,4).
        r"(?<!\d,)(?!(?<=[(\[])\d+,\d+[)\]])\d+,\d+(?![.,]?\d)",
        r"\d*\.\d+|\d+(?:·\d+)?",
    ]
)
NUMBER = re.compile(
    rf"(?<![A-Za-z\d.])(?P<opening>(?:(?<![%€])-)?(?:{_CURRENCY} ?-?)?)"  # 10%-20% is a range
    rf"(?P<digits>{_DIGITS})(?P<power>[eE][-+]?\d\d?)?"
    rf"(?P<minus>(?<=[.,]\d\d)-(?![\w-]| ?{_CURRENCY}? ?\d))?"  # as accounting programs write -12.50: 12.50-
)
"""Finds numbers in text that has been through `plain`."""

_BEFORE = re.compile(rf"(?:{_CURRENCY}|[ %+(])*")
_AFTER = re.compile(rf"(?:{_CURRENCY}|[ %)]|[.,]-{{1,2}}|\.$)*")  # 20,- is twenty


class Number(NamedTuple):
    """A number that was found in a text."""

    spelling: str
    readings: tuple[Decimal, ...]
    """If there are two, the first is the English one."""
    has_decimal_comma: bool = False
    """Whether its spelling shows that its writer uses one."""

    @property
    def is_ambiguous(self) -> bool:
        return len(self.readings) > 1


def plain(text: str) -> str:
    """The text without accents or invisible marks, with one kind of digit, space, minus and apostrophe."""
    return "".join(
        str(unicodedata.decimal(each, each))
        for each in unicodedata.normalize("NFKD", text).translate(_MARKS)
        if not unicodedata.combining(each) and unicodedata.category(each) != "Cf"
    )


def numbers_in(text: str) -> list[Number]:
    return [_read(found) for found in NUMBER.finditer(text)]


def as_number(text: str) -> Number | None:
    """The number, if the text holds nothing else but a currency or a percent sign."""
    found = NUMBER.search(text)
    if found is None:
        return None
    before, after = text[: found.start()], text[found.end() :]
    if not (_BEFORE.fullmatch(before) and _AFTER.fullmatch(after)):
        return None
    number = _read(found)
    if "(" in before and ")" in after and number.readings[0] > 0:  # an accountant's minus, or just brackets
        return number._replace(
            spelling=text, readings=(*number.readings, *(-each for each in number.readings))
        )
    return number


def currencies(text: str) -> set[str]:
    """The codes of the currencies that the text may name."""
    named = re.findall(rf"[$€£]|(?<![A-Za-z])(?:{_CODES})(?![A-Za-z])", text)
    return {code for each in named for code in _CODES_OF_SIGN.get(each, each).split("|")}


def respellings(text: str) -> set[str]:
    """The text for each way of reading its numbers, with each as one word in one spelling: 1234p5."""

    def word(found: re.Match[str], reading: int) -> str:
        if found["digits"].isdigit():  # the zeros of "Agent 007" matter
            return found[0]
        return found["opening"] + str(abs(_read(found).readings[reading])).replace(".", "p")

    return {NUMBER.sub(partial(word, reading=each), text) for each in (0, -1)}


def _read(found: re.Match[str]) -> Number:
    digits, power = found["digits"], found["power"] or ""
    sign = "-" if "-" in found["opening"] or found["minus"] else ""

    def value(point: str) -> Decimal:
        return Decimal(sign + re.sub(rf"[^\d{point}]", "", digits).replace(point, ".") + power)

    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", digits) and not power:
        return Number(found[0], (value("."), value(",")))
    marks = re.findall(r"[.,·]", digits)
    if not marks:
        return Number(found[0], (value("."),))
    # The last mark is the decimal point, unless it repeats. Then it groups, and the other one would be.
    point = marks[-1] if marks.count(marks[-1]) == 1 else {".": ",", ",": "."}[marks[-1]]
    return Number(found[0], (value(point),), has_decimal_comma=point == ",")
