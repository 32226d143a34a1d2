"""What the tests share."""

from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]

real_time = pytest.mark.looptime(False)
