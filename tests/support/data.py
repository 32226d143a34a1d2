"""Recordings kept with the tests, and public data sets that are read where they lie."""

import gzip
import json
import os
from pathlib import Path

import pytest

from support import REPOSITORY

PUBLIC = Path(os.environ.get("FANJOIN_DATA", REPOSITORY.parent / "shared" / "data"))


def own(name):
    return _rows(REPOSITORY / "tests" / "data" / name)


def public(name):
    if not (PUBLIC / name).exists():
        pytest.skip(f"the public data set {name} is absent; set FANJOIN_DATA to the folder that holds it")
    return _rows(PUBLIC / name)


def _rows(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]
