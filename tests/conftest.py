"""Async tests run in virtual time. Those with threads or sockets are marked `real_time`, from `support`."""

import random

import pytest
import pytest_asyncio
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

pytest.register_assert_rewrite("support")


def pytest_collection_modifyitems(items):
    for item in items:
        if not pytest_asyncio.is_async_test(item):  # looptime would open a loop for it, and never close it
            item.add_marker(pytest.mark.looptime(False))


@pytest.fixture(autouse=True)
def no_real_provider(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


@pytest.fixture(autouse=True)
def seeded_jitter():
    random.seed(0)


@pytest.fixture
def shop():
    from support.tools import Workshop

    return Workshop()
