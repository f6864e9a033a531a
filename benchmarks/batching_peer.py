"""transformers' side of accelerator.py. It runs in an environment that has torch, and not Ekiden.

It reads a job as JSON, and prints as JSON when each token of each batch came.
"""

import json
import sys
from typing import Any

import torch
import transformers

_PAGE_TOKENS = 256  # its default


def serve(model: Any, prompts: list[list[int]], reply_tokens: int, step_tokens: int) -> list[list[float]]:
    options: dict[str, int] = {}
    if model.device.type == "cpu":  # its defaults would take most of the host's memory
        pages = len(prompts) * (2 + (len(prompts[0]) + reply_tokens) // _PAGE_TOKENS)
        options = {"max_batch_tokens": step_tokens, "num_blocks": pages}
    library: Any = transformers
    outputs = model.generate_batch(
        prompts,
        library.GenerationConfig(max_new_tokens=reply_tokens, do_sample=False, eos_token_id=-1),
        library.ContinuousBatchingConfig(**options),
        record_timestamps=True,
    ).values()
    if [len(output.timestamps) for output in outputs] != [reply_tokens] * len(prompts):
        raise RuntimeError("transformers did not finish every request")  # it only logs its failures
    began_s = min(output.created_time for output in outputs)  # after it has warmed up
    return [[time_s - began_s for time_s in output.timestamps] for output in outputs]


def main() -> None:
    job = json.load(sys.stdin)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    models: Any = transformers.AutoModelForCausalLM
    model = models.from_pretrained(job["folder"], dtype=torch.bfloat16).to(device)
    with torch.inference_mode():
        logits = model(torch.tensor([job["probe"]], device=device), logits_to_keep=1).logits[0, -1].tolist()
    times_s = [serve(model, prompts, tokens, job["step_tokens"]) for prompts, tokens in job["batches"]]
    versions = f"transformers {transformers.__version__}, torch {torch.__version__} on {device.type}"
    json.dump({"times_s": times_s, "logits": logits, "versions": versions}, sys.stdout)


if __name__ == "__main__":
    main()
