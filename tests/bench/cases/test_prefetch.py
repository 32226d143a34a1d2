"""The prefetcher's figures on recorded runs. They are replayed in virtual time, so they never vary."""

import re

import pytest

from fanjoin.bench.cases import prefetch
from support import data

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def public_data(monkeypatch):
    data.public("tau_traces/test.jsonl.gz")  # skips without the data
    monkeypatch.setenv("FANJOIN_DATA", str(data.PUBLIC))


def figures(rows):
    return {measure: float(re.match(r"[\d.]+", figure)[0]) for measure, figure, _ in rows}


def test_retail_conversations_reach_their_targets():
    found = figures(prefetch.tau("retail"))
    assert found["Reads started early, hidden"] >= 70
    assert found["Guesses that the record does not ask for, hidden"] <= 30
    assert found["The answer's first token in runs that read, shown"] >= 1.25
