"""The routes that generate nothing, and API keys."""

import pytest

from tests.support.scripted_api import MODEL, WORKER, serve


def test_models(api):
    (listed,) = api.openai.models.list()
    assert (listed.id, listed.max_model_len) == (MODEL, 8192)
    assert api.openai.models.retrieve(MODEL) == listed


def test_an_unready_cluster_is_alive_and_says_why(api):
    assert api.http.get("/ready").status_code == 200
    api.backend.unready_reason = "decode-0 is compiling"
    del api.backend.max_context
    for response in (api.http.get("/ready"), api.post_chat()):
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert response.json()["error"]["message"] == "decode-0 is compiling"
    assert api.http.get("/health").status_code == api.http.get("/v1/models").status_code == 200


def test_cluster(api):
    assert api.http.get("/admin/cluster").json() == {"workers": [WORKER], "config_problem": None}


@pytest.mark.parametrize(("path", "status"), [("/docs", 404), ("/redoc", 404), ("/v1/completions", 405)])
def test_a_wrong_route_gets_an_openai_error(api, path, status):
    response = api.http.get(path)
    assert response.status_code == status
    assert f"GET {path}" in response.json()["error"]["message"]
    assert response.headers.get("allow") == ("POST" if status == 405 else None)


def test_keys_guard_every_route_but_the_probes_and_name_the_tenant():
    paths = [
        "/v1/chat/completions",
        "/v1/responses",
        "/v1/models",
        "/openapi.json",
        "/metrics",
        "/admin/cluster",
        "/other",
    ]
    wrong = [b"Bearer", b"Bearer key-", b"Bearer key-aa", b"Basic key-a", b"key-a", b"Bearer k\xff"]
    with serve({"alice": "key-a", "bob": "key-b"}) as api:
        assert api.http.get("/health").status_code == api.http.get("/ready").status_code == 200
        denied = [api.http.request(method, path) for path in paths for method in ("GET", "POST")]
        denied += [api.http.get("/v1/models", headers={"authorization": value}) for value in wrong]
        assert {(each.status_code, each.json()["error"]["code"]) for each in denied} == {
            (401, "invalid_api_key")
        }
        for key in ("key-b", "key-a"):
            api.openai.api_key = key
            api.chat(user="mallory")
        assert [job.tenant for job in api.backend.jobs] == ["bob", "alice"]


@pytest.mark.parametrize(
    ("admin_key", "key", "status"),
    [(None, "tenant's", 401), ("admin's", "tenant's", 401), ("admin's", "admin's", 409)],
)
def test_only_the_admin_may_drain_and_never_the_last_decode_worker(admin_key, key, status):
    with serve({"tenant": "tenant's"}, admin_key=admin_key) as api:
        reply = api.http.post("/admin/workers/decode-0/drain", headers={"authorization": f"Bearer {key}"})
    assert reply.status_code == status
