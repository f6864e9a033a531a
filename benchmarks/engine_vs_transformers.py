"""Ekiden's runner beside transformers' own forward pass: one checkpoint of random weights, in float32.

    python -m benchmarks.engine_vs_transformers --torch-python PATH

Neither side has a server. Both give logits for a prompt's last token only, and choose greedily. Streams
are fed random tokens, since random weights would soon repeat one and so touch few experts. Each of
transformers' figures is that of the setting with the best median. It runs without torch.compile.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from decode_worker.role import DecodeRole
from ekiden.core.request import Sampling
from ekiden.core.settings import EngineSettings
from ekiden.core.step import Limits, Span, StepPlan, StepShape, smallest_shape
from ekiden.runner.build import build_runner
from ekiden.runner.devices import claim_devices

STREAMS, PROMPT_TOKENS, DECODE_STEPS = 16, 512, 12
_EXPERTS = {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 384}
_SMALL = {"hidden_size": 1024, "num_hidden_layers": 8, "vocab_size": 32_768, "num_key_value_heads": 2}
_HYBRID = {
    "num_attention_heads": 8,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        **_SMALL | _HYBRID,
        "num_hidden_layers": 24,
        "intermediate_size": 3584,
        "vocab_size": 248_320,
        "tie_word_embeddings": True,
    },
    "qwen3.5-moe": {
        "model_type": "qwen3_5_moe_text",
        **_SMALL | _HYBRID | _EXPERTS,
        "shared_expert_intermediate_size": 384,
    },
    "qwen3-moe": {"model_type": "qwen3_moe", **_SMALL | _EXPERTS, "num_attention_heads": 16, "head_dim": 128},
}


def measure_ekiden(job: dict[str, Any]) -> tuple[dict[str, list[float]], np.ndarray[Any, Any]]:
    """Tokens a second, and the first prompt's logits. The steps have the shapes that a worker would use."""
    width = (PROMPT_TOKENS + DECODE_STEPS) // 16 + 1

    def span(slot: int, start: int, tokens: list[int]) -> Span:
        return Span(slot, start, len(tokens), tokens, range(slot * width, (slot + 1) * width), Sampling())

    plans = {
        "Prefill": [[span(slot, 0, prompt)] for slot, prompt in enumerate(job["prompts"])],
        "Decode": [
            [span(slot, PROMPT_TOKENS + step, [token]) for slot, token in enumerate(tokens)]
            for step, tokens in enumerate(job["steps"])
        ],
    }

    def shapes(limits: Limits) -> list[StepShape]:
        every = sorted(DecodeRole().shapes(limits))
        return [smallest_shape(every, limits, steps[0]) for steps in plans.values()]

    settings = EngineSettings(job["folder"], dtype="float32", page_size=16, max_context=4096)
    runner = build_runner(settings, claim_devices("cpu", 1), shapes, lambda line: None)
    [first] = runner.packer.pack(StepPlan(plans["Prefill"][0]))
    logits = np.asarray(runner.forward(first))[0]

    def rate(spans: list[Span]) -> float:
        started_s = time.perf_counter()
        runner.submit(StepPlan(spans))()
        return sum(span.length for span in spans) / (time.perf_counter() - started_s)

    return {phase: [rate(spans) for spans in steps] for phase, steps in plans.items()}, logits


def compare(name: str, args: argparse.Namespace) -> tuple[list[str], str]:
    """The table's rows for one model, and the peer's versions."""
    config, random = MODELS[name] | json.loads(args.config), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        job = {
            "config": config,
            "folder": folder,
            "threads": harness.cores(),
            "prompts": random.integers(config["vocab_size"], size=(STREAMS, PROMPT_TOKENS)).tolist(),
            "steps": random.integers(config["vocab_size"], size=(DECODE_STEPS, STREAMS)).tolist(),
        }
        command = [args.torch_python, Path(__file__).with_name("transformers_peer.py")]
        peer = json.loads(subprocess.check_output(command, input=json.dumps(job), text=True))
        own, logits = measure_ekiden(job)
    np.testing.assert_allclose(logits, peer["logits"], atol=2e-3, err_msg="The two compute different models.")

    def spread(values: list[float]) -> str:
        return f"{statistics.median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"

    rows = []
    for phase, settings in peer["rates"].items():
        medians = {setting: statistics.median(values) for setting, values in settings.items()}
        best = max(medians, key=medians.__getitem__)
        ratio = statistics.median(own[phase]) / medians[best]
        rows.append(
            f"| {name} | {phase} | {spread(own[phase])} | {spread(settings[best])} | {ratio:.2f} | {best} |"
        )
        print(rows[-1], file=sys.stderr)
    return rows, peer["versions"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--torch-python", type=Path, required=True, help="has torch and transformers")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--config", default="{}", help="JSON: keys of config.json to change in each model")
    args = parser.parse_args()
    results = [compare(name, args) for name in args.models]
    print(f"{harness.describe_machine()}; {results[0][1]}")
    print(f"Prompts of {PROMPT_TOKENS} tokens; decode with {STREAMS} streams\n")
    print("| Model | Tokens/s, median (range) | Ekiden | transformers | Ratio | transformers' best setting |")
    print("|---|---|---|---|---|---|")
    print("\n".join(row for rows, _ in results for row in rows))


if __name__ == "__main__":
    main()
