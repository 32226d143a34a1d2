"""Whether an answer, which may be a whole sentence, gives the expected one."""

import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import product

from fanjoin.bench.questions.numbers import (
    NUMBER,
    Number,
    as_number,
    currencies,
    numbers_in,
    plain,
    respellings,
)
from fanjoin.bench.questions.question import NumericAnswer, Question
from fanjoin.kernel.values.convert import to_text
from fanjoin.planners.toolkit.extraction import extract_answer

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese, where each sign counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+[+#]*")
_RESTATED = re.compile(r"(?i)\A\W*(?:between|of|out of|among)\b[^:\n]{0,200}?\b(?:and|or)\b[^,:\n]*[,:]")
_CONCLUDES = re.compile(r"(?i)[.\n]\s|\b(?:so|therefore|thus|hence)\b")
_ARTICLES = ("a", "an", "the")
_VERDICTS = {"yes": True, "true": True, "no": False, "false": False}


def is_right(question: Question, answer: object, *, tolerance: float = 0) -> bool:
    """A number may be off by the share `tolerance`, or else by what rounding to its last digit hides.

    An expected number with two readings is right in either. `ambiguities` names those.
    """
    said, asked = _said(answer), plain(question.text)
    return any(
        _gives_number(said, number, asked, tolerance)
        if (number := _expected_number(each))
        else _gives_text(said, plain(each), asked)
        for each in _accepted(question)
        if not _differs_in_currency(said, plain(each))
    )


def ambiguities(question: Question, answer: object = None) -> Iterator[str]:
    """A phrase for each number that has two readings: in the expected answer, or in one that may give it."""
    for each in _accepted(question):
        expected = _expected_number(each)
        unclear = [
            number for number in ([expected] if expected else numbers_in(plain(each))) if number.is_ambiguous
        ]
        for number in unclear:
            yield f"the expected {number.spelling} may be {_either(number)}"
        if expected and not unclear:
            for number in numbers_in(_said(answer)):
                in_english = number._replace(readings=number.readings[:1])
                if _fits(number, expected, 0) and not _fits(in_english, expected, 0):
                    yield f"a reply's {number.spelling} may be {_either(number)}"


def _either(number: Number) -> str:
    return " or ".join(map(str, sorted(number.readings)))


def _said(answer: object) -> str:
    text = plain(extract_answer(to_text(answer)))
    is_numeric = isinstance(answer, float | Decimal)
    # A float's dot is a decimal point. With an exponent, it cannot be read as anything else.
    return f"{text}e0" if is_numeric and re.fullmatch(r"-?\d+\.\d{3}", text) else text


def _accepted(question: Question) -> tuple[str, ...]:
    return (question.answer,) if isinstance(question.answer, str) else question.answer or ()


def _expected_number(expected: str) -> Number | None:
    if isinstance(expected, NumericAnswer):
        return Number(expected, (Decimal(expected),))
    return as_number(plain(expected).strip())


def _differs_in_currency(said: str, expected: str) -> bool:
    given, wanted = currencies(said), currencies(expected)
    return bool(given and wanted) and given.isdisjoint(wanted)


def _gives_text(said: str, expected: str, asked: str) -> bool:
    words, wanted = _words(said), _words(expected)
    if not wanted:  # such as the option "A"
        return said.casefold().strip("(). ") == expected.casefold().strip("(). ")
    if len(wanted) == 1 and wanted[0] in _VERDICTS:
        verdict = next((_VERDICTS[word] for word in words[:1] + words[-1:] if word in _VERDICTS), None)
        return verdict == _VERDICTS[wanted[0]]
    if _find(wanted, _words(asked)) is None:
        pairs = list(product(respellings(expected), respellings(said)))
        is_quantity = NUMBER.match(expected) and len(numbers_in(expected)) == 1
        if not is_quantity:  # or "200 km" would be found in "34.200 km"
            pairs.append((expected, said))
        return any(_find(_words(part), _words(whole)) is not None for part, whole in pairs)
    return _chooses(said, wanted, asked)


def _chooses(said: str, wanted: list[str], asked: str) -> bool:
    """The question offers a choice, and "B is older than A" names both. The first that is named counts."""
    names = {word for word in _words(asked, str) if word[0].isupper() and word.casefold() not in wanted}
    for part in (_conclusion(said), _RESTATED.sub("", said), said):
        if (place := _find(wanted, _words(part))) is not None:
            return names.isdisjoint(_words(part, str)[:place])
        if not names.isdisjoint(_words(part, str)):
            break
    return False


def _conclusion(said: str) -> str:
    """What follows the figures in "A has 5 and B has 7, so B is larger"."""
    figures = list(NUMBER.finditer(said))
    mark = _CONCLUDES.search(said, figures[-1].end()) if len(figures) > 1 else None
    return said[mark.end() :] if mark else ""


def _gives_number(said: str, expected: Number, asked: str, tolerance: float) -> bool:
    """Numbers that repeat the question's are passed over. Of the others, the first or the last must fit."""
    numbers = numbers_in(said)
    given = {value for each in numbers_in(asked) for value in each.readings} - set(expected.readings)
    numbers = [each for each in numbers if each.readings[0] not in given] or numbers
    return any(_fits(each, expected, tolerance) for each in numbers[:1] + numbers[-1:])


def _fits(number: Number, expected: Number, tolerance: float) -> bool:
    """Models mostly write English, so a reply's 2,400 must not pass for 2 by being read as 2.4.

    Its other reading counts only if the file has decimal commas, or if that is the expected digit for digit.
    """
    values = number.readings if expected.has_decimal_comma else number.readings[:1]
    for wanted in expected.readings:
        rounding = Decimal(5).scaleb(int(wanted.as_tuple().exponent) - 1)
        margin = max(abs(wanted) * Decimal(tolerance), rounding)
        if any(abs(each - wanted) <= margin for each in values) or _same_digits(number.readings[-1], wanted):
            return True
    return False


def _same_digits(one: Decimal, other: Decimal) -> bool:
    return one.as_tuple() == other.as_tuple()


def _words(text: str, case: Callable[[str], str] = str.casefold) -> list[str]:
    return [case(word) for word in _WORD.findall(text) if word.casefold() not in _ARTICLES]


def _find(wanted: list[str], words: list[str]) -> int | None:
    return next((place for place in range(len(words)) if words[place : place + len(wanted)] == wanted), None)
