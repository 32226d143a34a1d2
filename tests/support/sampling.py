"""Tests with many cases run twice: `make test` takes a sample, and `make test-slow` takes them all."""

import pytest
from hypothesis import given, settings

sample_or_whole = pytest.mark.parametrize(
    "whole", [pytest.param(False, id="sample"), pytest.param(True, id="whole", marks=pytest.mark.slow)]
)


def slow(*values, **options):
    """One case of `parametrize` that is left to `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def for_all(*strategies, examples):
    """Like `given`. The sample is a fifth of the examples."""

    def decorate(check):
        @sample_or_whole
        def test(whole):
            settings(max_examples=examples if whole else examples // 5)(given(*strategies)(check))()

        return test

    return decorate
