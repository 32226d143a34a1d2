"""The names that a model may have meant by one that is unknown."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property

_SUGGESTED = 5
_COMPARED = 12
_MAX_VOTES = 2000


class NearestNames:
    """A search whose cost does not grow with the number of names.

    Comparing two names is slow, so only those are compared that share most of the wanted one's trigrams
    (runs of three letters). The rarest trigrams count first, as they tell most.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def to(self, wanted: str) -> list[str]:
        import difflib  # slow to import

        wanted = wanted.lower()
        candidates = self._names if len(self._names) <= _COMPARED else self._candidates(wanted)
        return difflib.get_close_matches(wanted, candidates, n=_SUGGESTED, cutoff=0)

    def _candidates(self, wanted: str) -> Sequence[str]:
        votes, left = Counter[str](), _MAX_VOTES
        for names in sorted((self._by_trigram.get(each, []) for each in _trigrams(wanted)), key=len):
            if (left := left - len(names)) < 0 and votes:
                break
            votes.update(names[:_MAX_VOTES])
        return [name for name, _ in votes.most_common(_COMPARED)] or self._names[:_COMPARED]

    @cached_property
    def _by_trigram(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in sorted(self._names, key=len):  # of those with equal votes, the shortest is nearest
            for each in _trigrams(name.lower()):
                index[each].append(name)
        return index


def _trigrams(name: str) -> dict[str, None]:
    padded = f"  {name} "
    return {padded[at : at + 3]: None for at in range(len(padded) - 2)}
