import math

import pytest

from router.generation import JobError, Targets
from tests.support.scripted_api import HELLO, serve


@pytest.fixture(scope="module")
def api():
    config = {
        "slo": {"ttft_ms": 2000, "tpot_ms": 50},
        "classes": {"fast": {"ttft_ms": 500, "tpot_ms": 20}, "patient": {"tpot_ms": 100}},
        "tenants": {"basic": {"classes": ["default", "batch"]}, "nightly": {"classes": ["batch"]}},
    }
    with serve({name: name for name in ("gold", "basic", "nightly")}, **config) as running:
        yield running


def post(api, key, **headers):
    headers = {f"x-ekiden-{name.replace('_', '-')}": value for name, value in headers.items()}
    headers["authorization"] = f"Bearer {key}"
    return api.http.post("/v1/chat/completions", json={"messages": HELLO}, headers=headers)


@pytest.mark.parametrize(
    ("key", "headers", "targets"),
    [
        ("gold", {}, Targets(2, 0.05)),
        ("gold", {"class": "fast"}, Targets(0.5, 0.02)),
        ("gold", {"class": "patient"}, Targets(math.inf, 0.1)),
        ("gold", {"ttft_ms": "500"}, Targets(0.5, 0.05)),
        ("basic", {"tpot_ms": "80"}, Targets(2, 0.08)),
        ("basic", {"class": "batch"}, Targets(batch=True)),
        ("nightly", {}, Targets(batch=True)),
    ],
)
def test_targets_come_from_the_config_a_class_or_the_request(api, key, headers, targets):
    assert post(api, key, **headers).status_code == 200
    assert api.backend.jobs[-1].targets == targets


@pytest.mark.parametrize(
    ("key", "headers", "status", "cause"),
    [
        ("basic", {"class": "fast"}, 403, "classes are default, batch"),
        ("basic", {"ttft_ms": "500"}, 403, "no less than 2000"),
        ("gold", {"class": "fastest"}, 400, "leaves out `fastest`"),
        ("gold", {"tpot_ms": "nan"}, 400, "a number above 0"),
        ("gold", {"tpot_ms": "soon"}, 400, "a number above 0"),
    ],
)
def test_a_target_that_the_tenant_may_not_have_is_refused(api, key, headers, status, cause):
    reply = post(api, key, **headers)
    assert reply.status_code == status
    assert cause in reply.json()["error"]["message"]


def test_a_refusal_says_when_to_come_back(api):
    api.backend.play([JobError("overloaded", "Too busy.", retry_after_s=7)])
    reply = post(api, "gold")
    api.backend.reset()
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "7")
