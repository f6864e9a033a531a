"""transformers' side of engine_vs_transformers.py. It runs in an environment that has torch, and not Ekiden.

It reads a job as JSON, saves a model with random weights, and prints what it has measured as JSON.
"""

import json
import sys
import time
from typing import Any

import torch
import transformers

BATCH = 4  # prompts, taken one at a time and then together


def load(job: dict[str, Any]) -> Any:
    """The checkpoint is in bfloat16, as published ones are."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**job["config"])
    models: Any = transformers.AutoModelForCausalLM
    models.from_config(config, dtype=torch.bfloat16).save_pretrained(job["folder"])
    return models.from_pretrained(job["folder"], dtype=torch.float32)


def timed(model: Any, tokens: Any, **options: Any) -> tuple[Any, float]:
    started_s = time.perf_counter()
    output = model(tokens, **options)
    output.logits.argmax(-1)
    return output, time.perf_counter() - started_s


def measure(model: Any, job: dict[str, Any]) -> tuple[dict[str, list[float]], list[float], list[float]]:
    """Tokens a second in prefill, by batch size, and in decode; and the first prompt's logits."""
    prompts, steps = torch.tensor(job["prompts"][:BATCH]), torch.tensor(job["steps"])
    prefill: dict[str, list[float]] = {}
    for batch in (*prompts.split(1), prompts):
        output, elapsed_s = timed(model, batch, logits_to_keep=1)
        prefill.setdefault(f"batch of {len(batch)}", []).append(batch.numel() / elapsed_s)
    cache = output.cache
    cache.reorder_cache(torch.arange(steps.shape[1]) % len(prompts))  # spares it the other streams' prefills
    decode = [len(tokens) / timed(model, tokens[:, None], cache=cache)[1] for tokens in steps]
    return prefill, decode, output.logits[0, -1].tolist()


def main() -> None:
    job = json.load(sys.stdin)
    torch.set_num_threads(job["threads"])
    model = load(job)
    rates: dict[str, dict[str, list[float]]] = {"Prefill": {}, "Decode": {}}
    for experts in ("eager", "grouped_mm") if "num_experts" in job["config"] else ("",):
        if experts:
            model.set_experts_implementation(experts)
        with torch.inference_mode():
            prefill, decode, logits = measure(model, job)
        label = f"sdpa, {experts} experts" if experts else "sdpa"
        rates["Prefill"] |= {f"{label}, {batch}": values for batch, values in prefill.items()}
        rates["Decode"][label] = decode
    versions = f"transformers {transformers.__version__}, torch {torch.__version__}"
    json.dump({"rates": rates, "logits": logits, "versions": versions}, sys.stdout)


if __name__ == "__main__":
    main()
