"""What transformers computes in float32, as scripts/write_references.py recorded it."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_FOLDER = Path(__file__).parent.parent / "references"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class TinyReference:
    prompt: list[int]
    continuation: list[int]  # greedy, and free of stop tokens
    logits: np.ndarray  # [prompt + continuation, vocabulary]; row i predicts token i + 1


@dataclass(frozen=True)
class ChatReference:
    messages: list[dict[str, str]]
    prompt: list[int]  # the messages through the model's template
    continuation: list[int]  # greedy, and free of stop tokens
    text: str  # the continuation, decoded


def tiny_reference(family):
    """For the checkpoint that `checkpoints.write_checkpoint(family, folder)` writes."""
    with np.load(_FOLDER / f"{family}.npz") as saved:
        return TinyReference(saved["prompt"].tolist(), saved["continuation"].tolist(), saved["logits"])


def chat_references():
    """For REAL_MODEL. The last prompt has over 600 tokens."""
    lines = (_FOLDER / "smollm2-135m-instruct.jsonl").read_text().splitlines()
    return [ChatReference(**json.loads(line)) for line in lines]
