from uuid import uuid4

import pytest

from tests.support.kube_api import Namespace, api_server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as running:
        yield running


@pytest.fixture
def api(server):
    return Namespace(server, f"test-{uuid4().hex[:6]}")
