"""What is written down about a request."""

import json
import logging

import pytest

from router.api.body import parse_body
from router.api.openai.chat import CHAT, ChatRequest
from router.api.openai.completions import COMPLETIONS
from router.api.query import make_jobs
from router.api.recent import Recent
from router.api.record import Record
from router.api.reply import Usage
from router.generation import JobError, Targets
from tests.support.scripted_api import MODEL, says, wait_until
from tests.support.text import encode, smollm2_text

PRIVATE = "rumpelstiltskin"
MESSAGES = [{"role": "user", "content": PRIVATE}]


def record(outcome="ok", **fields):
    return Record("id", "chat", "", "default", Targets(ttft_s=1, tpot_s=0.1), outcome, **fields)


@pytest.mark.parametrize(
    ("ended", "result"),
    [
        (record(ttft_s=1, tpot_s=0.1), "met"),
        (record(ttft_s=1), "met"),
        (record(ttft_s=1.1, tpot_s=0.1), "slow_ttft"),
        (record(ttft_s=1, tpot_s=0.2), "slow_tpot"),
        (record("overloaded"), "refused"),
        (record("unavailable"), "refused"),
        (record("shutting_down", ttft_s=0.5), "failed"),
        (record("generation_failed", ttft_s=0.5), "failed"),
        (record("cancelled", total_s=2), "slow_ttft"),
        (record("cancelled", total_s=0.5), None),
        (record("cancelled", ttft_s=0.5, total_s=9), None),
        (record("invalid_json", total_s=9), None),
    ],
)
def test_a_request_is_judged_against_its_own_targets(ended, result):
    assert ended.result == result


def test_recent_figures_cover_a_minute_and_the_history_five():
    now_s = [0]
    recent = Recent(lambda: now_s[0])
    for at in range(1, 100):
        recent.add(record(ttft_s=at / 100, usage=Usage(10, 5, 2, {"device": 4, "peer": 1})))
    recent.add(record("overloaded"))
    now_s[0] = 50
    summary = recent.summary()
    assert (summary["attainment"], summary["requests_per_s"], summary["cache_hit_rate"]) == (0.99, 2, 0.5)
    assert summary["cache_hit_rate_by_tier"] == {"device": 0.4, "host": 0, "peer": 0.1}
    assert (summary["ttft_p50_ms"], summary["ttft_p99_ms"]) == pytest.approx((500, 990), rel=0.01)

    now_s[0] = 70
    assert recent.summary()["attainment"] is recent.summary()["ttft_p50_ms"] is None
    assert [slot.get("met") for slot in recent.history()] == [*[None] * 45, 99, *[None] * 14]
    now_s[0] = 300
    assert not any(recent.history())


@pytest.fixture
def logged(caplog):
    """Straight from the router's loggers, which a test of a command may have cut off from the root."""
    logger = logging.getLogger("router")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.DEBUG, "router"):
        yield caplog
    logger.removeHandler(caplog.handler)


def test_each_request_leaves_a_line_under_its_id_and_none_of_its_text(api, logged):
    def line_of(response):
        wait_until(lambda: response.headers["x-request-id"] in logged.text)
        return json.loads(next(line for line in logged.messages if response.headers["x-request-id"] in line))

    api.backend.play(says(PRIVATE), JobError("overloaded", "Busy."), [KeyError(PRIVATE)])
    refusals = api.metric("ekiden_refusals_total", tenant="", reason="overloaded")
    served, refused, crashed = (line_of(api.post_chat(messages=MESSAGES, stream=True)) for _ in range(3))
    wrong = [{"model": PRIVATE}, {"messages": [{"role": PRIVATE}]}, {"stop": [PRIVATE], "n": PRIVATE}]
    assert [line_of(api.post_chat(**fields))["result"] for fields in wrong] == [None] * 3

    assert [line["result"] for line in (served, refused, crashed)] == ["met", "refused", "failed"]
    assert [served["stages_ms"][stage] for stage in ("queue", "prefill", "hand_off")] == [1, 2, 3]
    assert served["stages_ms"]["read"] <= served["ttft_ms"] <= served["total_ms"]
    assert (served["decode_worker"], served["completion_tokens"]) == ("decode-0", len(encode(PRIVATE)) + 1)
    assert api.metric("ekiden_refusals_total", tenant="", reason="overloaded") == refusals + 1
    assert "KeyError" in logged.text
    assert PRIVATE not in logged.text + api.http.get("/metrics").text + api.http.get("/admin/status").text


def test_prompts_stay_out_of_reprs():
    body = json.dumps({"messages": MESSAGES, "prompt": PRIVATE, "stop": PRIVATE}).encode()
    chat, text = (dialect.read(body, MODEL)[0] for dialect in (CHAT, COMPLETIONS))
    ((job, _),) = make_jobs(text, smollm2_text(), 100, "")
    assert PRIVATE not in repr([parse_body(body, ChatRequest), chat, chat.sources, text])
    assert str(encode(PRIVATE)) not in repr(job)
