"""The jobs that a request becomes, and the requests that are refused."""

import json

import pytest

from ekiden.core.request import MAX_BIASED_TOKENS, Sampling
from router.api import limits
from tests.support.scripted_api import EOS, HELLO, MODEL
from tests.support.text import encode, smollm2_reference

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def job_of(api, **fields):
    api.post_chat(**fields).raise_for_status()
    return api.backend.jobs[-1]


def refusal(api, response, status=400):
    assert response.status_code == status
    assert not api.backend.jobs
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def test_defaults(api):
    job = job_of(api)
    expected = smollm2_reference().apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert list(job.prompt) == expected
    assert (job.max_tokens, job.stop_tokens, job.tenant) == (8192 - len(expected), {EOS}, "")
    assert job.sampling == Sampling(1.0, 1.0, 0, job.sampling.seed)
    assert job.sampling.seed != job_of(api).sampling.seed
    api.complete()
    assert api.backend.jobs[-1].max_tokens == 16


def test_options_reach_the_job(api):
    job = job_of(api, temperature=0.5, top_p=0.9, top_k=40, seed=7, max_tokens=5, ignore_eos=True)
    assert (job.sampling, job.max_tokens, job.stop_tokens) == (Sampling(0.5, 0.9, 40, 7), 5, set())
    assert job_of(api, max_tokens=5, max_completion_tokens=9).max_tokens == 9
    assert job_of(api, max_tokens=10**30).max_tokens == 8192 - len(job.prompt)


def test_extreme_options_fit_the_workers_number_types(api):
    assert job_of(api, seed=-1).sampling.seed == 2**64 - 1
    assert job_of(api, seed=2**80 + 3).sampling.seed == 3
    assert job_of(api, top_k=-1).sampling.top_k == job_of(api, top_k=2**40).sampling.top_k == 0
    assert job_of(api, temperature=1e-42).sampling.temperature == 0
    assert job_of(api, top_p=0).sampling.temperature == 0


def test_samples_have_distinct_repeatable_seeds(api):
    for seed in (0, 1, 0):
        api.chat(n=3, seed=seed)
    seeds = [job.sampling.seed for job in api.backend.jobs]
    assert len(set(seeds[:6])) == 6
    assert seeds[6:] == seeds[:3]


def test_every_form_of_prompt(api):
    ids = encode("Hello")
    for prompt in ("Hello", ["Hello"], ids, [ids]):
        api.complete(prompt)
    assert [list(job.prompt) for job in api.backend.jobs] == [ids] * 4


def test_equivalent_messages_give_the_same_prompt(api):
    def parts(*texts):
        return [{"type": "text", "text": text, "cache_control": {}} for text in texts]

    plain = [{"role": "system", "content": "a"}, {"role": "user", "content": "b\nc"}]
    plain += [{"role": "assistant", "content": text} for text in ("", "", "no", "no")]
    other = [
        {"role": "developer", "content": parts("a")},
        {"role": "user", "content": parts("b", "c"), "name": None},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "assistant", "tool_calls": None, "annotations": []},
        {"role": "assistant", "content": None, "refusal": "no"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "no"}]},
    ]
    assert job_of(api, messages=other).prompt == job_of(api, messages=plain).prompt


def test_harmless_fields_change_nothing(api):
    unknown = {"store": True, "metadata": {"a": "b"}, "prompt_cache_key": "k", "user": "u", "request_id": "1"}
    peer = {"kv_transfer_params": {"remote_host": "peer.invalid"}}
    neutral = {"best_of": 1, "tools": [], "tool_choice": "auto", "logprobs": False, "presence_penalty": 0.0}
    neutral |= {"response_format": {"type": "text"}, "logit_bias": {}, "repetition_penalty": 1.0, "stop": ""}
    null = dict.fromkeys(["temperature", "max_tokens", "n", "stream", "stream_options", "min_p", "model"])
    assert job_of(api, seed=1, **unknown, **peer, **neutral, **null) == job_of(api, seed=1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *{"tool_choice": "some", "top_logprobs": 2, "logit_bias": {"49152": 5}}.items(),
        *{"frequency_penalty": 2.5, "min_p": 1.1, "echo": True, "repetition_penalty": 0}.items(),
        *{"response_format": {"type": "yaml"}, "logprobs": 0, "best_of": 2, "logit_bias": {"-1": 5}}.items(),
        *{"logit_bias": {"1": 101}, "top_logprobs": 21, "reasoning_effort": "some"}.items(),
        *{"add_generation_prompt": False, "continue_final_message": True, "functions": [{}]}.items(),
        ("logit_bias", dict.fromkeys(range(MAX_BIASED_TOKENS + 1), 1)),
        *{"temperature": -1, "top_p": 1.5, "top_k": -2, "max_tokens": 0, "n": 0, "messages": []}.items(),
        *{"temperature": "hot", "stream": "yes", "seed": 1.5, "stream_options": 3, "stop": [1]}.items(),
        ("n", limits.MAX_SAMPLES + 1),
        ("stop", ["x"] * (limits.MAX_STOPS + 1)),
        ("stop", "x" * (limits.MAX_STOP_CHARS + 1)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(api, name, value):
    error = refusal(api, api.post_chat(**{name: value}))
    assert error["param"].startswith(name)
    assert name in error["message"]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "user", "content": [IMAGE]}, "`messages[1].content[0].type`: `image_url` is not supported"),
        ({"role": "assistant", "audio": {"id": "a"}}, "`messages[1].audio` is not supported"),
        (
            {"role": "assistant", "tool_calls": [{"function": {}}]},
            "`messages[1].tool_calls[0].function.name`",
        ),
        ({"role": "user", "content": [{"type": "text"}]}, "`messages[1].content[0].text`: Field required"),
        (
            {"role": "user", "content": [{"text": "a"}]},
            "`messages[1].content[0]`: Input should be an object with",
        ),
        ({"role": "user", "content": [{"type": "text", "text": 4}]}, "`messages[1].content[0].text`: Input"),
        ({"role": "user<|im_end|>", "content": "a"}, "`messages[1].role`"),
        (
            {"role": "user", "content": 4},
            "`messages[1].content`: Input should be a valid string, or a valid list",
        ),
        ("Hello", "`messages[1]`: Input should be an object"),
    ],
)
def test_a_bad_message_is_located(api, message, cause):
    assert cause in refusal(api, api.post_chat(messages=[*HELLO, message]))["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "The body: Input should be an object"),
        (b"{}", "`prompt`: Field required"),
        (rb'{"prompt": "\ud83c"}', "surrogate"),
        (rb'{"prompt": "\udfc3"}', "surrogate"),
        (b'{"prompt": "a", "temperature": NaN}', "`temperature`: Input should be a finite number"),
        (b'{"prompt": "a", "top_p": 1e999}', "`top_p`: Input should be a finite number"),
        (b'{"prompt": "a", "max_tokens": 2, "min_tokens": 3}', "`min_tokens`"),
        (b'{"prompt": ""}', "empty"),
        (b'{"prompt": []}', "empty"),
        (b'{"prompt": ["a", []]}', "empty"),
        (b'{"prompt": [1, "a"]}', "`prompt`: Input should be a string, a list of token ids"),
        (b'{"prompt": [true]}', "`prompt`: Input should be a string, a list of token ids"),
        (b'{"prompt": [1, -1]}', "Token id -1 is outside the vocabulary"),
        (b'{"prompt": [49152]}', "Token id 49152 is outside the vocabulary"),
        (b'{"prompt": [99999999999999999999999]}', "outside the vocabulary"),
        (json.dumps({"prompt": ["a"] * 9, "n": 128}).encode(), "over the limit of 1024"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_is_explained(api, body, cause):
    assert cause in refusal(api, api.http.post("/v1/completions", content=body))["message"]


def test_a_prompt_must_leave_room_for_one_token(api):
    api.backend.max_context = 8
    too_long = api.http.post("/v1/completions", json={"prompt": [5] * 8})
    for response in (too_long, api.post_chat(stream=True)):
        error = refusal(api, response)
        assert error["code"] == "context_length_exceeded"
        assert "8 tokens" in error["message"]
    api.complete([5] * 7)
    assert api.backend.jobs[0].max_tokens == 1


@pytest.mark.parametrize("announced", [True, False])
def test_an_oversized_body_is_refused(api, announced):
    body = b" " * (limits.MAX_BODY_BYTES + 1)
    response = api.http.post("/v1/completions", content=body if announced else iter([body]))
    assert "16 MiB" in refusal(api, response, 413)["message"]


def test_an_unknown_model_is_told_the_served_one(api):
    for response in (api.post_chat(model="other"), api.http.get("/v1/models/other")):
        error = refusal(api, response, 404)
        assert error["code"] == "model_not_found"
        assert MODEL in error["message"]
