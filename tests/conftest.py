"""Async tests run in virtual time. Those with threads or sockets are marked `real_time`, from `support`."""

import asyncio
import gc
import random
import secrets

import pytest
from hypothesis import HealthCheck, settings

from fanjoin.adapters.http.servers import SERVERS

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

pytest.register_assert_rewrite("support")

gc.set_threshold(50_000)  # at 700, much of the time goes on looking for cycles among objects still in use

asyncio.set_event_loop(None)  # or looptime would open a loop for the first sync test, and never close it


@pytest.fixture(autouse=True)
def no_real_provider(monkeypatch):
    for server in SERVERS.values():
        for name in (*server.key_variables, server.url_variable):
            monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


@pytest.fixture(autouse=True)
def seeded_jitter():
    random.seed(0)


def pytest_addoption(parser):
    parser.addoption("--eager-tasks", action="store_true", help="start tasks eagerly (Python 3.12 or later)")


@pytest.fixture(autouse=True, scope="session")
def task_factory(request):
    """With `--eager-tasks`, every loop gets the eager factory, including those that a test makes itself."""
    initialize = asyncio.BaseEventLoop.__init__

    def initialize_eager(loop):
        initialize(loop)
        loop.set_task_factory(asyncio.eager_task_factory)

    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--eager-tasks"):
            patch.setattr(asyncio.BaseEventLoop, "__init__", initialize_eager)
        yield


def pytest_collection_modifyitems(session):
    """By default looptime spins the idle loop 42 times before each jump. `in_virtual_time` does not."""
    session.add_marker(pytest.mark.looptime(noop_cycles=0))


def pytest_collection_finish():
    """Or each collection below would walk all that was imported, which takes longer than most tests."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def leaks_are_found_at_once(request):
    """Or an unclosed socket would fail whichever later test the collector happened to run in."""
    yield
    if request.node.get_closest_marker("looptime").args == (False,):
        gc.collect(1)  # the young generations, where the high threshold has left what this test made


@pytest.fixture
def shop():
    from support.tools import Workshop

    return Workshop()


@pytest.fixture(scope="session")
def postgres():
    """One cluster, since making it takes a second. Each test keeps to its own `schema`."""
    from support.servers import postgres_server

    with postgres_server() as server:
        yield server


@pytest.fixture
def schema():
    return f"test_{secrets.token_hex(4)}"
