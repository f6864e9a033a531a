"""Record in tests/references/ what transformers computes in float32, so that the tests need no torch.

Run it from the repository's root, in an environment of its own:

    pip install torch transformers accelerate ml-dtypes
    python -m scripts.write_references [FAMILY ...]
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import checkpoints

FOLDER = Path(__file__).parent.parent / "tests" / "references"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Tests demand equal tokens, so no choice may be close enough for rounding to change it.
MIN_MARGIN = 2e-3

RACE_LOG = " ".join(
    f"Runner {leg} covered {5 + leg * 7 % 17} kilometres in {20 + leg * 13 % 50} minutes."
    for leg in range(1, 41)
)
CHATS = [
    [{"role": "user", "content": "Explain how a relay race works."}],
    [
        {"role": "system", "content": "You are a patient cooking teacher."},
        {"role": "user", "content": "What is crème brûlée?"},
        {"role": "assistant", "content": "A baked custard under burnt sugar."},
        {"role": "user", "content": "Give me the steps to make it."},
    ],
    [{"role": "user", "content": "Write a Python function that reverses a linked list."}],
    [{"role": "user", "content": f"{RACE_LOG}\n\nWrite a long newspaper report about this race."}],
]


def load(model):
    """With no GPU, transformers widens an FP8 checkpoint's matrices as it loads them."""
    loaded, report = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), f"transformers expects another layout: {report}"
    return loaded


def greedy(model, prompt, count, stop_tokens):
    tokens, cache, new = [], None, prompt
    for _ in range(count):
        output = model(torch.tensor([new]), cache=cache, use_cache=True)
        best = output.logits[0, -1].topk(2)
        assert best.values[0] - best.values[1] > MIN_MARGIN, "a near tie: choose another prompt"
        cache, new = output.cache, [int(best.indices[0])]
        tokens += new
    assert stop_tokens.isdisjoint(tokens), "the reply ends early: choose another prompt"
    return tokens


def write_tiny(family):
    random = np.random.RandomState(1)
    with tempfile.TemporaryDirectory() as folder:
        model = load(checkpoints.write_checkpoint(family, Path(folder)))
        for _ in range(20):
            prompt = random.randint(len(checkpoints.CONTROL_TOKENS), checkpoints.VOCAB_SIZE, 70).tolist()
            continuation = greedy(model, prompt, 24, checkpoints.STOP_TOKENS)
            if len(set(continuation)) >= 16:
                break
        else:
            raise AssertionError("replies so repetitive would hide faults")
        logits = model(torch.tensor([prompt + continuation])).logits[0].numpy()
    np.savez(FOLDER / f"{family}.npz", prompt=prompt, continuation=continuation, logits=logits)


def write_chats():
    model, tokenizer = load(REAL_MODEL), AutoTokenizer.from_pretrained(REAL_MODEL)
    lines = []
    for messages in CHATS:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        continuation = greedy(model, prompt, 32, {tokenizer.eos_token_id})
        text = tokenizer.decode(continuation)
        chat = {"messages": messages, "prompt": prompt, "continuation": continuation, "text": text}
        lines.append(json.dumps(chat) + "\n")
    (FOLDER / "smollm2-135m-instruct.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    with torch.inference_mode():
        for family in sys.argv[1:] or checkpoints.FAMILIES:
            write_tiny(family)
        if not sys.argv[1:]:
            write_chats()
