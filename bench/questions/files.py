"""Reading a file of questions."""

import io
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from fanjoin.bench.questions import records, tables
from fanjoin.bench.questions.question import QUESTION_NAMES, BadLine, Question, places_of, with_follow_ups

_OPENS_JSON = re.compile(r'\s*(?:\[\s*)?\{\s*"|\s*\[\s*"')
_FENCE = re.compile(r"\A```\w*$|^```\s*\Z", re.MULTILINE)  # around what was pasted from a chat
_COMMENT = re.compile(r"#+(?:\s|$)")


def read_questions(path: str | os.PathLike[str]) -> list[Question]:
    """Read text with a question a line, JSON lines, a JSON list, or a table with a header.

    Records or rows with the same `conversation` are its turns, and each after the first is a `FollowUp`.

    Raises:
        ValueError: The file cannot be read, or holds no questions. The message names the line.
    """
    path = Path(path).expanduser()
    try:
        questions = list(_parse(_decode(path.read_bytes()), path.suffix.lower()))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except BadLine as error:
        raise ValueError(f"{path}, {error}") from None
    if not questions:
        raise ValueError(f"{path} holds no questions")
    return questions


def _decode(data: bytes) -> str:
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace").read()
    if unreadable := re.search("[\0\ufffd]", text):
        line = text.count("\n", 0, unreadable.start()) + 1
        cause = "holds a NUL, so it is not text" if unreadable[0] == "\0" else "is not UTF-8"
        raise BadLine(line, f"this {cause}; save the file as UTF-8 text (in a spreadsheet, CSV UTF-8)")
    # Files that were joined have a BOM each, and old programs end theirs with Ctrl-Z.
    return _FENCE.sub("", text.replace("\ufeff", "").rstrip("\x1a"))


def _parse(text: str, suffix: str) -> Iterable[Question]:
    if suffix in (".json", ".jsonl", ".ndjson") or _OPENS_JSON.match(text):
        return with_follow_ups(records.read(text))
    if suffix in (".csv", ".tsv") or tables.has_columns(text):
        return with_follow_ups(tables.read(text))
    lines = [line.strip() for line in text.split("\n")]
    return [
        Question(line)
        for line in lines
        if line and not _COMMENT.match(line) and not places_of(QUESTION_NAMES, [line])
    ]
