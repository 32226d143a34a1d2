"""The marks that set an answer apart from the reasoning before it. The last one counts."""

import re

LABEL = re.compile(r"""(?<![\w`"'“])(?:Final [Aa]nswer|FINAL ANSWER)\**:\**""")
"""The one mark that no ordinary answer holds, wherever in a line it stands."""

# Most reliable first.
_MARKS = (
    re.compile(r"(?im)\bfinal answer\**[ \t]{0,8}:\**|^[ \t*#]{0,8}final answer\**[ \t]*\r?$"),
    re.compile(r"(?m)^[ \t*]{0,8}(?:(?i:answer)\**:|A:)\**|^#### (?=[-$\d])"),
    re.compile(r"(?i)\bthe (?:final )?answer\b(?: \([^()\n]{0,40}\))? is\b:?"),
)
_WITHIN_A_LINE = re.compile(r"(?i:\banswer)\**:\**|(?<=[.?!] )A:|(?<= )#### (?=[-$\d])")
# What looks like a mark, and is only the first of several options or a remark on an answer.
_NO_MARK = re.compile(
    r"""[ \t*]{0,8}A:.{0,500}\n?[ \t*]{0,8}\bB:
      | [Tt]he\ (?:final\ )?answer\ is
        \ (?:correct|helpful|useful|clear|based\ on|(?:right|wrong)\ because)\b
      | (?:(?<=\b[Ww]hether\ )|(?<=\b[Ii]f\ ))the\ """,
    re.VERBOSE,
)
_CODE_BLOCK = r"```.*?```"
_JSON_STRING = r"""[{\[,:]\s{0,64}"(?:[^"\\\n]|\\.){0,10000}+"(?=\s{0,64}[,:}\]])"""
_QUOTATION = r"""(?<![^\s(])["“`](?!\s)[^"“”`\n]++(?<!\s)["”`]"""
_DATA = re.compile(f"{_CODE_BLOCK}|{_JSON_STRING}|{_QUOTATION}", re.DOTALL)
_BARE_VALUE = re.compile(r"\S+|[^a-z].*")
_CONCLUDES = re.compile(r"\b(?:so|therefore|thus|hence|actually),? \Z", re.IGNORECASE)
_CLOSES_BOLD = re.compile(r"\A[^*\n]*\*\*\.?(?:\n|\Z)")


def after_last_label(text: str) -> str:
    """For a reply that is the answer as a whole, unless it says otherwise."""
    if not LABEL.search(text):
        return text
    return _after_last(text, list(LABEL.finditer(_without_data(text))))


def after_last_mark(text: str) -> str:
    """For a reply that reasons first. Marks in quotations, JSON or code count only if all is fenced."""
    fence = text.strip()
    is_fenced = fence.startswith("```") and fence.endswith("```") and fence.count("```") == 2
    prose = _without_data(text.replace("```", "   ") if is_fenced else text)
    marks = [each for mark in (*_MARKS, _WITHIN_A_LINE) for each in mark.finditer(prose)]
    marks = [each for each in marks if not _NO_MARK.match(prose, each.start())]
    if final := max((each.end() for each in marks if each.re is _MARKS[0]), default=0):
        last = max(marks, key=lambda each: each.end())
        marks = [each for each in marks if each.end() <= final or (each is last and _corrects(each, final))]
    return _after_last(text, marks)


def _corrects(mark: re.Match[str], start: int) -> bool:
    """Whether a mark after `Final Answer:` gives a new answer, rather than being words of that one."""
    before, after = mark.string[start : mark.start()], mark.string[mark.end() :].strip()
    if "\n" in after or "Q:" in before:
        return False
    return bool(_BARE_VALUE.fullmatch(after) or _CONCLUDES.search(before))


def after_best_mark(text: str) -> str:
    """The rule of journal format 1: the last mark of the most reliable kind."""
    for mark in _MARKS:
        if (rest := _after_last(text, list(mark.finditer(text))[-1:])) != text:
            return rest
    return text


def _after_last(text: str, marks: list[re.Match[str]]) -> str:
    length = len(text.rstrip())
    if not (ends := [each.end() for each in marks if each.end() < length]):
        return text
    rest = text[max(ends) :].strip()
    return rest.replace("**", "", 1) if rest.count("**") % 2 and _CLOSES_BOLD.search(rest) else rest


def _without_data(text: str) -> str:
    """Of the same length."""
    return _DATA.sub(lambda found: "_" * len(found[0]), text)
