"""Whether an answer, which may be a whole sentence, gives the expected one."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal

from fanjoin.bench.questions.question import Question
from fanjoin.kernel.values.convert import to_text
from fanjoin.planners.toolkit.extraction import extract_answer

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese, where each sign counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+[+#]*")
_NUMBER = re.compile(
    r"(?<![A-Za-z\d.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d\d?)?"
)
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_RESTATED = re.compile(r"(?i)\A\W*(?:between|of|out of|among)\b[^:\n]{0,200}?\b(?:and|or)\b[^,:\n]*[,:]")
_CONCLUDES = re.compile(r"(?i)[.\n]\s|\b(?:so|therefore|thus|hence)\b")
_ARTICLES = ("a", "an", "the")
_VERDICTS = {"yes": True, "true": True, "no": False, "false": False}


def is_right(question: Question, answer: object, *, tolerance: float = 0) -> bool:
    """A number may be off by the share `tolerance`, or else by what rounding to its last digit hides."""
    said = _plain(extract_answer(to_text(answer)))
    accepted = [question.answer] if isinstance(question.answer, str) else question.answer or ()
    return any(_gives(said, _plain(each), _plain(question.text), tolerance) for each in accepted)


def _gives(said: str, expected: str, asked: str, tolerance: float) -> bool:
    if readings := _readings(expected):
        return any(_gives_number(said, each, asked, tolerance) for each in readings)
    words, wanted = _words(said), _words(expected)
    if not wanted:  # such as the option "A"
        return said.casefold().strip("(). ") == expected.casefold().strip("(). ")
    if len(wanted) == 1 and wanted[0] in _VERDICTS:
        verdict = next((_VERDICTS[word] for word in words[:1] + words[-1:] if word in _VERDICTS), None)
        return verdict == _VERDICTS[wanted[0]]
    if _find(wanted, _words(asked)) is None:
        return _find(wanted, words) is not None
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
    figures = list(_NUMBER.finditer(said))
    mark = _CONCLUDES.search(said, figures[-1].end()) if len(figures) > 1 else None
    return said[mark.end() :] if mark else ""


def _gives_number(said: str, expected: Decimal, asked: str, tolerance: float) -> bool:
    """Numbers that repeat the question's are passed over. Of the others, the first or the last must fit."""
    numbers, given = _numbers(said), _numbers(asked)
    numbers = [each for each in numbers if each not in given or each == expected] or numbers
    rounding = Decimal(5).scaleb(int(expected.as_tuple().exponent) - 1)
    margin = max(abs(expected) * Decimal(tolerance), rounding)
    return any(abs(each - expected) <= margin for each in numbers[:1] + numbers[-1:])


def _readings(expected: str) -> list[Decimal]:
    """The numbers that the text may mean. A spreadsheet's 1,339 may be 1339 or 1.339."""
    text = expected.strip("$€£% ")
    readings = _numbers(text) if _NUMBER.fullmatch(text) else []
    return readings + ([Decimal(text.replace(",", "."))] if _DECIMAL_COMMA.fullmatch(text) else [])


def _numbers(text: str) -> list[Decimal]:
    return [Decimal(each.replace(",", "")) for each in _NUMBER.findall(text)]


def _plain(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text.replace("−", "-"))
    return "".join(each for each in letters if not unicodedata.combining(each))


def _words(text: str, case: Callable[[str], str] = str.casefold) -> list[str]:
    return [case(word) for word in _WORD.findall(text) if word.casefold() not in _ARTICLES]


def _find(wanted: list[str], words: list[str]) -> int | None:
    return next((place for place in range(len(words)) if words[place : place + len(wanted)] == wanted), None)
