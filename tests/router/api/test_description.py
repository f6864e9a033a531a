"""The OpenAPI description, and requests that schemathesis makes from it."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from tests.support.agent_scripts import TWO_CALLS, writes
from tests.support.scripted_api import ASKS, FUZZ_EXAMPLES, scored

CHECKS = [schemathesis.checks.not_a_server_error, content_type_conformance, response_schema_conformance]


@pytest.fixture(scope="module")
def schema(open_api):
    return schemathesis.openapi.from_dict(open_api.http.get("/openapi.json").json())


def test_the_description_is_valid_and_has_every_route(open_api, schema):
    schema.validate()
    assert set(schema.raw_schema["paths"]) == {route.path_format for route in open_api.app.routes}


@pytest.mark.timeout(0 if FUZZ_EXAMPLES > 10 else 300)
@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_no_request_gets_a_500_or_a_reply_unlike_the_description(agent, schema, mode):
    agent.backend.play(scored(writes(TWO_CALLS, batch=20)))
    served = set()
    for operation in (result.ok() for result in schema.get_all_operations()):
        if mode.is_negative and not operation.body:
            continue

        @settings(
            max_examples=FUZZ_EXAMPLES,
            derandomize=True,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(generation_mode=mode))
        def send(case):
            if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
                del case.body["model"]  # or nearly all would end at a 404
            case.headers.clear()  # or at a latency target that is refused
            if case.call_and_validate(base_url=agent.url, checks=CHECKS).status_code == 200:
                served.add(case.path)

        send()
    assert mode.is_negative or served >= set(ASKS)
