import pytest

from tests.support.scripted_api import serve, wait_until
from tests.support.text import chat_text


@pytest.fixture(scope="session")
def open_api():
    with serve(api_keys={}) as api:
        yield api


@pytest.fixture
def api(open_api):
    """Whatever a test does, it must leave no request open and no generation running."""
    open_api.backend.reset()
    yield open_api
    wait_until(lambda: open_api.metric("ekiden_requests_in_flight") == 0)
    wait_until(open_api.backend.all_closed)


@pytest.fixture
def agent(api, monkeypatch):
    """With a model that reasons and calls tools as Qwen3 does."""
    monkeypatch.setattr(api.service, "text", chat_text("hybrid"))
    return api
