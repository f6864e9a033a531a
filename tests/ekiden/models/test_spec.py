import json
import math
from dataclasses import replace

import pytest

from ekiden.core.errors import EkidenError
from ekiden.cost.shape import read_shape
from ekiden.models.rope_spec import Rope
from ekiden.models.spec import ModelSpec, read_spec
from tests.support.checkpoints import CONFIGS, write_checkpoint


@pytest.fixture
def spec_of(tmp_path):
    def read(family="llama", **changes):
        (tmp_path / "config.json").write_text(json.dumps(CONFIGS[family] | changes))
        return read_spec(tmp_path)

    return read


def test_each_family_is_read(tmp_path):
    llama = ModelSpec(
        family="llama",
        layers=2,
        hidden=128,
        heads=8,
        kv_heads=2,
        head_dim=16,
        ffn=192,
        vocab_size=384,
        max_positions=512,
        norm_eps=1e-5,
        rope=Rope(10_000, "llama3", 8, 64, low_freq_factor=1, high_freq_factor=4),
        qkv_bias=False,
        out_bias=False,
        mlp_bias=False,
        qk_norm=False,
        tied_embeddings=False,
        stop_tokens=frozenset({0, 2}),  # 0 is only in generation_config.json
    )
    yarn = Rope(1_000, "yarn", 4, 128, attention_factor=1 + 0.1 * math.log(4))
    qwen2 = replace(llama, family="qwen2", rope=yarn, qkv_bias=True, tied_embeddings=True)
    qwen3 = replace(llama, family="qwen3", rope=Rope(50_000), head_dim=32, qk_norm=True, norm_eps=1e-6)
    read = {read_spec(write_checkpoint(family, tmp_path / family)) for family in ("llama", "qwen2", "qwen3")}
    assert read == {llama, qwen2, qwen3}


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"type": "linear", "factor": 2},
        {"rope_type": "yarn", "factor": 2, "beta_fast": 16, "attention_factor": None},
        CONFIGS["llama"]["rope_scaling"],
    ],
)
def test_both_spellings_of_rope_agree(spec_of, scaling):
    old = spec_of(rope_theta=5e5, rope_scaling=scaling).rope
    new = spec_of(rope_theta=None, rope_scaling=None, rope_parameters=scaling | {"rope_theta": 5e5}).rope
    assert old == new
    assert (old.theta, old.factor) == (5e5, scaling.get("factor", 1))


def test_yarn_lengthens_the_context(spec_of, tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    assert spec_of("qwen2", rope_scaling=scaling).rope.factor == 4
    assert read_shape(tmp_path).max_positions == 2048


@pytest.mark.parametrize(
    ("family", "biases"),
    [("llama", (True, True, True)), ("qwen2", (True, False, False)), ("qwen3", (True, True, False))],
)
def test_bias_flags_count_only_where_the_family_reads_them(spec_of, family, biases):
    spec = spec_of(family, attention_bias=True, mlp_bias=True)
    assert (spec.qkv_bias, spec.out_bias, spec.mlp_bias) == biases


def test_qwen3_5_may_be_nested_or_not_and_leave_out_what_transformers_assumes(spec_of, tmp_path):
    nested, text = spec_of("qwen3_5_moe"), CONFIGS["qwen3_5_moe"]["text_config"]
    assert (nested.recurrent_layers, nested.expert_layers, nested.stop_tokens) == ((0, 2), (0, 1, 2, 3), {2})
    short = {"layer_types": None, "full_attention_interval": 2, "rope_parameters": {"rope_theta": 1000}}
    (tmp_path / "config.json").write_text(json.dumps(text | short))
    assert read_spec(tmp_path) == nested


def test_a_model_that_cannot_be_run_can_be_priced(spec_of, tmp_path):
    with pytest.raises(EkidenError, match="MixtralForCausalLM"):
        spec_of(architectures=["MixtralForCausalLM"], num_local_experts=4, num_experts_per_tok=2)
    assert read_shape(tmp_path).expert_weights == 2 * 4 * 3 * 128 * 192


def test_null_means_the_default(spec_of):
    spec = spec_of(architectures=None, num_key_value_heads=None, head_dim=None, eos_token_id=None)
    assert (spec.family, spec.kv_heads, spec.head_dim, spec.stop_tokens) == ("llama", 8, 16, frozenset())


def test_a_window_that_no_layer_uses_is_accepted(spec_of):
    assert spec_of("qwen2", use_sliding_window=True, max_window_layers=2) == spec_of("qwen2")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*LlamaForCausalLM, Qwen2.*Qwen3"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "SequenceClassification is not supported"),
        ({"architectures": None, "model_type": "mamba"}, "mamba is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config .awq.*bfloat16"),
        ({"quantization_config": {"quant_method": "fp8"}}, "fp8 without .* weight_block_size"),
        ({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, "fp8 as e5m2"),
        ({"layer_types": ["mamba", "full_attention"]}, "layer type mamba"),
        ({"layer_types": ["linear_attention"] * 2}, "at least one of them full_attention"),
        ({"num_experts": 2, "num_experts_per_tok": 3}, "cannot choose 3 of 2"),
        ({"use_sliding_window": True, "max_window_layers": 1}, "sliding-window.*full attention"),
        ({"use_sliding_window": True, "layer_types": ["sliding_attention"] * 2}, "sliding-window"),
        ({"hidden_act": "gelu"}, "gelu.*silu"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic.*default, linear, llama3, yarn"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "linear"}}, "'factor' is missing"),
        ({"hidden_size": None}, "'hidden_size' is missing"),
        ({"num_attention_heads": 0}, "num_attention_heads must be a positive"),
        ({"num_key_value_heads": 3}, "8 attention heads cannot share 3"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(spec_of, changes, message):
    with pytest.raises(EkidenError, match=message):
        spec_of("qwen2", **changes)


@pytest.mark.parametrize("content", ["{", "[1]"])
def test_a_broken_config_names_its_file(tmp_path, content):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(EkidenError, match=r"Cannot read .*config\.json"):
        read_spec(tmp_path)
