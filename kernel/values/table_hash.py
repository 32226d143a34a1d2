"""A hash of all that a long table holds. Digests and fingerprints take it in place of the rows."""

import hashlib
import pickle
from collections.abc import Iterator
from types import SimpleNamespace

from fanjoin.kernel.values.foreign import Rows

_MAX_REMEMBERED = 64

_remembered: dict[bytes, str] = {}
"""By the hash of the table's own pickle, which is far quicker to take."""


def table_hash(rows: Rows) -> str:
    *_, whole = hash_in_steps(rows)
    return whole


def hash_in_steps(rows: Rows) -> Iterator[str]:
    """The hash so far, after each slice, so that a caller can pause between them.

    Equal tables may be pickled differently, as after a resume, so it is their rows that are hashed. Only for
    a huge one would that take too long.
    """
    if rows.stored_hash is not None:
        yield rows.stored_hash
        return
    pickled, identity = pickle_hash(rows.source), hex(id(rows.source)).encode()
    if rows.is_huge:
        yield (pickled or identity).hex()
    elif pickled in _remembered:
        yield _remembered[pickled]
    else:
        hashed = hashlib.sha256()
        for part in rows.slices():
            hashed.update(pickle_hash(part) or identity)
            yield hashed.hexdigest()
        if pickled and pickled == pickle_hash(rows.source):  # a tool may have changed it during a pause
            if len(_remembered) >= _MAX_REMEMBERED:
                _remembered.clear()
            _remembered[pickled] = hashed.hexdigest()


def pickle_hash(value: object) -> bytes | None:
    """A library's own pickle is the quickest way to read all of its table. `None` if it has none."""
    hashed = hashlib.sha256()
    pickler = pickle.Pickler(SimpleNamespace(write=hashed.update), protocol=5)
    pickler.fast = True  # a memo would tell two equal texts from one that is held twice
    try:
        pickler.dump(value)
    except Exception:
        return None
    return hashed.digest()
