"""Finds a tool's arguments in a user's message, with a perceptron that labels each token in turn."""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

from fanjoin.kernel.prediction.fields import digest, ends, shape

MAX_FEATURES = 50_000
MAX_LABELS = 32
MAX_TOKENS = 200
STEP = 0.6

# Thai, Chinese, Japanese and Korean put no space around a name, so each character is a token.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_LETTERS = rf"(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])+"
_TOKEN = re.compile(rf"(?:(?<!\w)-(?=\d))?{_LETTERS}(?:(?:[-.@/:+]|,(?=\d{{3}}\b)){_LETTERS})*|\S")
_NUMBER = re.compile(r"-?\d{1,15}(,\d{3}){0,4}(\.\d{1,15})?")


def _number(text: str) -> float | None:
    return (float if "." in text else int)(text.replace(",", "")) if _NUMBER.fullmatch(text) else None


# A label is "B" (begins) or "I" (inside), then how the span becomes a value, then the parameter's name.
_OUTSIDE = "O"
_CONVERSIONS: dict[str, Callable[[str], Any]] = {"=": str, "#": _number, "a": str.lower, "A": str.upper}
LABEL = r"^(O|[BI][=#aA].*)$"


class Perceptron:
    """Weights by feature and label. Its updates are passive-aggressive, which makes margins comparable."""

    def __init__(self, rows: Iterable[tuple[int, dict[str, float]]] = ()) -> None:
        self.rows = OrderedDict(rows)

    def scores(self, features: Iterable[int]) -> dict[str, float]:
        scores: dict[str, float] = {}
        for row in filter(None, map(self.rows.get, features)):
            for label, weight in row.items():
                scores[label] = scores.get(label, 0.0) + weight
        return scores

    def update(self, features: Sequence[int], changes: dict[str, float]) -> None:
        """Change the scores that these features give by so much."""
        for feature in features:
            row = self.rows.setdefault(feature, {})
            self.rows.move_to_end(feature)
            for label, change in changes.items():
                row[label] = row.pop(label, 0.0) + change / len(features)
            while len(row) > MAX_LABELS:
                del row[next(iter(row))]
        while len(self.rows) > MAX_FEATURES:
            self.rows.popitem(last=False)


class Message:
    """A user's message in tokens, with the hashed features of each and of the whole."""

    def __init__(self, text: str) -> None:
        self.text = ends(text)
        self.lower = self.text.lower()
        spans = [match.span() for match in _TOKEN.finditer(self.text)]
        if len(spans) > MAX_TOKENS:
            del spans[MAX_TOKENS // 2 : -MAX_TOKENS // 2]
        self.spans = spans
        self.tokens = [self.text[start:end] for start, end in spans]
        self.words = [token.lower() for token in self.tokens]
        self.shapes = [*map(shape, self.tokens)]

    @cached_property
    def features(self) -> list[int]:
        pairs = map(" ".join, pairwise(["", *self.words, ""]))
        shapes = (f"shape {each}" for each in self.shapes if not each.isalpha())
        return list(dict.fromkeys(map(digest, [*self.words, *pairs, *shapes])))

    @cached_property
    def token_features(self) -> list[list[int]]:
        texts = (
            self.words,
            [word[:3] for word in self.words],
            [word[-3:] for word in self.words],
            self.shapes,
        )
        words, starts, endings, shapes = ([0, 0, *map(digest, each), 0, 0] for each in texts)
        features = []
        for at in range(2, len(words) - 2):
            far_left, left, word, right, far_right = words[at - 2 : at + 3]
            before, own, after = shapes[at - 1 : at + 2]
            parts = (
                *(
                    0,
                    word,
                    own,
                    word,
                    starts[at],
                    endings[at],
                    far_left,
                    left,
                    right,
                    far_right,
                    before,
                    after,
                ),
                *((left, word), (word, right), (far_left, left), (right, far_right), (left, own)),
                (before, own, after),
            )
            # Unlike that of a string, the hash of a tuple of numbers is the same in every process.
            features.append([hash(part) & 0xFFFFFFFF for part in enumerate(parts)])
        return features

    def find(self, value: Any) -> list[tuple[int, int, str]]:
        """Each run of tokens that gives the value: its first, its last, and the conversion."""
        if isinstance(value, int | float) and not isinstance(value, bool):
            return [(at, at, "#") for at, token in enumerate(self.tokens) if _number(token) == value]
        if not isinstance(value, str) or len(value) > len(self.text) or value.lower() not in self.lower:
            return []
        lasts = {end: index for index, (_, end) in enumerate(self.spans)}
        found = []
        for first, (start, _) in enumerate(self.spans):
            if (last := lasts.get(start + len(value), -1)) >= first:
                text = self.text[start : start + len(value)]
                found += [(first, last, how) for how in "=aA" if _CONVERSIONS[how](text) == value][:1]
        return found


class Tagger(Perceptron):
    """Tags for one tool at a time, since two tools may take the same words."""

    def tag(self, message: Message, tool: str) -> tuple[dict[str, list[Any]], float]:
        """The values of each parameter in order, and the narrowest margin by which a label won."""
        spans: list[tuple[str, int, int]] = []
        label, margin = _OUTSIDE, 1.0
        for index, (start, end) in enumerate(message.spans):
            scores = {_OUTSIDE: 0.0} | self.scores(_features(message, index, tool, label))
            allowed = [each for each in scores if each[0] != "I" or each[1:] == label[1:]]
            label, *others = sorted(allowed, key=scores.__getitem__, reverse=True)
            margin = min(margin, scores[label] - (scores[others[0]] if others else 0.0))
            if label != _OUTSIDE:
                spans.append((label[1:], spans.pop()[1] if label[0] == "I" else start, end))
        values: dict[str, list[Any]] = {}
        for name, start, end in spans:
            if (value := _CONVERSIONS[name[0]](message.text[start:end])) is not None:
                values.setdefault(name[1:], []).append(value)
        return values, margin

    def learn(self, message: Message, tool: str, arguments: Iterable[tuple[str, Any]]) -> None:
        labels: dict[int, str] = {}
        repeats: set[int] = set()
        # The longest go first, or "York" could take a part of "New York".
        for name, value in sorted(arguments, key=lambda argument: -len(str(argument[1]))):
            runs = [(range(first, last + 1), how) for first, last, how in message.find(value)]
            repeats.update(index for run, _ in runs for index in run)
            for run, how in [each for each in runs if labels.keys().isdisjoint(each[0])][:1]:
                labels |= {index: ("I" if index > run.start else "B") + how + name for index in run}
        for index in range(len(message.tokens)):
            if index in repeats and index not in labels:
                continue
            right = labels.get(index, _OUTSIDE)
            features = _features(message, index, tool, labels.get(index - 1, _OUTSIDE))
            scores = {_OUTSIDE: 0.0} | self.scores(features)
            own = scores.pop(right, 0.0)
            rival = max(scores, key=scores.__getitem__, default=None)
            loss = 1 - own + (scores[rival] if rival else 0.0)
            if loss > 0.1:
                step = min(loss / 2, STEP)
                self.update(features, {right: step} | ({rival: -step} if rival else {}))


def _features(message: Message, index: int, tool: str, previous: str) -> list[int]:
    seed, own = digest(tool), message.token_features[index]
    after = digest(previous, seed)
    # The bias, the word and its shape also pair with the label before.
    return [feature ^ seed for feature in own] + [feature ^ after for feature in own[:3]]
