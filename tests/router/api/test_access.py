"""Which key opens which route, and what a browser may do when there are none."""

import pytest

from tests.support.scripted_api import HELLO, MODEL, serve

FOR_OPERATORS = ["/", "/metrics", "/admin/cluster", "/admin/status"]


@pytest.mark.parametrize(
    ("api_keys", "admin_key", "operators", "clients"),
    [
        ({}, None, {"", "tenant", "admin"}, {"", "tenant", "admin"}),
        ({"a": "tenant"}, None, set(), {"tenant"}),
        ({}, "admin", {"admin"}, {"", "tenant", "admin"}),
        ({"a": "tenant"}, "admin", {"admin"}, {"tenant"}),
    ],
)
def test_each_key_opens_only_its_own_routes(api_keys, admin_key, operators, clients):
    with serve(api_keys, admin_key=admin_key) as api:
        for key in ("", "tenant", "admin"):
            headers = {"authorization": f"Bearer {key}"} if key else {}
            for path in [*FOR_OPERATORS, "/v1/models"]:
                response = api.http.get(path, headers=headers)
                allowed = key in (operators if path in FOR_OPERATORS else clients)
                assert response.status_code == (200 if allowed else 401), (key, path)
                assert allowed or not (MODEL in response.text or "decode-0" in response.text)


def test_all_of_a_tenants_keys_name_it():
    with serve({"a": ["old", "new"], "b": "other"}) as api:
        for key in ("old", "new", "other"):
            headers = {"authorization": f"Bearer {key}"}
            api.http.post("/v1/chat/completions", json={"messages": HELLO}, headers=headers)
        assert [job.tenant for job in api.backend.jobs] == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"origin": "https://site.example"}, "forbidden_origin"),
        ({"origin": "http://127.0.0.1:1"}, "forbidden_origin"),
        ({"origin": "null"}, "forbidden_origin"),
        ({"host": "rebound.example:8000", "origin": "http://rebound.example:8000"}, "forbidden_host"),
        ({"host": "localhost.rebound.example"}, "forbidden_host"),
        ({"host": "127.0.0.1.rebound.example"}, "forbidden_host"),
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, None),
        ({"host": "[::1]:8000"}, None),
        ({"host": "host.docker.internal:8000"}, None),
        ({"origin": "vscode-webview://abc"}, None),
    ],
)
def test_with_no_keys_other_sites_are_refused(api, headers, code):
    response = api.http.post("/v1/chat/completions", json={"messages": HELLO}, headers=headers)
    assert response.json().get("error", {}).get("code") == code
    assert len(api.backend.jobs) == (code is None)
    assert api.http.get("/admin/cluster", headers=headers).status_code == (403 if code else 200)
    assert api.http.get("/health", headers=headers).status_code == 200


@pytest.mark.parametrize("config", [{"api_keys": {"a": "key"}}, {"api_keys": {}, "allow_no_keys": True}])
def test_keys_or_the_users_word_allow_any_name(config):
    with serve(**config) as api:
        headers = {"host": "llm.example", "authorization": "Bearer key"}
        assert api.http.get("/v1/models", headers=headers).status_code == 200


def test_with_keys_only_the_probes_are_open():
    with serve({"a": "tenant"}, admin_key="admin") as api:
        asks = [(method, route.path_format) for route in api.app.routes for method in route.methods]
        opened = {path for method, path in asks if api.http.request(method, path).status_code != 401}
    assert opened == {"/health", "/ready"}
