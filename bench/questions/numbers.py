"""Numbers as people write them, in any country. A spelling such as 1.234 has two readings."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

_MARKS = str.maketrans(
    dict.fromkeys("−–‐‒", "-")
    | dict.fromkeys("’‘ʼ`\N{ARABIC THOUSANDS SEPARATOR}", "'")
    | {"\N{ARABIC DECIMAL SEPARATOR}": "\N{MIDDLE DOT}", "\N{ARABIC PERCENT SIGN}": "%"}
)
_CURRENCY = (
    r"(?:[A-Z]{0,2}[$¢-¥֏؋৳฿៛₠-⃀]|[円元]|(?:kr|zł|Kc|Ft|Fr|Rs|Rp)\.?"
    r"|USD|EUR|GBP|JPY|CNY|RMB|INR|CHF|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|RUB|BRL|MXN|ZAR|KRW|TRY|SGD|HKD)"
)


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
        r"(?<!\d,)\d+,\d+(?![.,]?\d)",  # a decimal comma, unless it is in a list such as 1,2,3
        r"\d*\.\d+|\d+(?:·\d+)?",
    ]
)
NUMBER = re.compile(
    rf"(?<![A-Za-z\d.])(?P<opening>-?(?:{_CURRENCY} ?-?)?)(?P<digits>{_DIGITS})(?P<power>[eE][-+]?\d\d?)?"
)
"""Finds numbers in text that has been through `plain`."""

_BEFORE = re.compile(rf"(?:{_CURRENCY}|[ %+(])*")
_AFTER = re.compile(rf"(?P<minus>-?)(?:{_CURRENCY}|[ %)]|[.,]-{{1,2}}|\.$)*")  # 20- is negative; 20,- is not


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
    if not (_BEFORE.fullmatch(before) and (ending := _AFTER.fullmatch(after))):
        return None
    number = _read(found)
    negatives = tuple(-abs(each) for each in number.readings)
    if ending["minus"]:
        return number._replace(spelling=text, readings=negatives)
    if "(" in before and ")" in after and number.readings[0] > 0:  # an accountant's minus, or just brackets
        return number._replace(spelling=text, readings=(*number.readings, *negatives))
    return number


def respellings(text: str) -> Iterator[str]:
    """The text as it is, and then with its numbers in one spelling, for each way of reading them."""
    yield text
    yield NUMBER.sub(lambda found: f" {_read(found).readings[0]}", text)
    yield NUMBER.sub(lambda found: f" {_read(found).readings[-1]}", text)


def _read(found: re.Match[str]) -> Number:
    digits, power, sign = found["digits"], found["power"] or "", "-" * ("-" in found["opening"])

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
