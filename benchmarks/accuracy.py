"""What the narrow types cost in accuracy. None of them is a default.

    python -m benchmarks.accuracy [--parts perplexity drift] [--model NAME]

perplexity  a real model on Python's reference manual, with FP8 KV and with 8-bit weights
drift       one Gated DeltaNet layer on random inputs, with its state in bfloat16, a token at a time
"""

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray
from tokenizers import Tokenizer

from benchmarks.harness import describe_machine
from ekiden.config.schema import Config
from ekiden.core.layout import StateLayout
from ekiden.core.settings import EngineSettings
from ekiden.core.step import Limits, Span, StepPlan, StepShape
from ekiden.models.source import fetch
from ekiden.models.spec import read_spec
from ekiden.ops.delta_rule import DeltaInputs, DeltaWeights, State
from ekiden.ops.xla_delta_rule import XlaDeltaRule
from ekiden.runner.build import build_runner
from ekiden.runner.devices import claim_devices
from ekiden.runner.packing import batch_words, unpack_batch

TOPICS = ("execmodel", "assignment", "function")
PASSAGE_TOKENS = 768
ROWS = 128
PAGE_TOKENS = 16
VARIANTS: list[dict[str, Any]] = [{}, {"kv_dtype": "fp8"}, {"quantization": "int8"}, {"quantization": "fp8"}]

DRIFT_TOKENS = 8192
DRIFT_WINDOW = 128  # tokens over which an error is averaged
# A head for each: how strongly a token overwrites the state, and over how many tokens the state fades.
HEADS = list(itertools.product((0.5, 0.02), (100, 1_000, 10_000)))


def log_probabilities(settings: EngineSettings, passages: list[list[int]]) -> Iterator[NDArray[np.float32]]:
    """After each token but a passage's last, `ROWS` at a time.

    Every token is a span of its own, so that it gives logits. A step writes all its KV before it attends.
    """
    runner = build_runner(
        settings, claim_devices("cpu", 1), lambda _: [StepShape(ROWS, ROWS)], lambda _: None
    )
    pages = range(PASSAGE_TOKENS // PAGE_TOKENS)
    for passage, first in itertools.product(passages, range(0, PASSAGE_TOKENS, ROWS)):
        spans = [Span(row, first + row, 1, [passage[first + row]], pages, None) for row in range(ROWS)]
        [step] = runner.packer.pack(StepPlan(spans))
        yield np.asarray(jax.nn.log_softmax(runner.forward(step)))


def report_perplexity(model: str) -> None:
    tokenizer = Tokenizer.from_file(str(fetch(model, weights=False) / "tokenizer.json"))
    passages = [tokenizer.encode(" ".join(topics[name].split())).ids[: PASSAGE_TOKENS + 1] for name in TOPICS]
    targets = np.array(passages)[:, 1:].reshape(-1, ROWS)
    base = EngineSettings(model, max_context=PASSAGE_TOKENS, page_size=PAGE_TOKENS, max_sequences=ROWS)
    if read_spec(fetch(model, weights=False)).recurrence:
        raise SystemExit(f"{model} has recurrent layers, whose tokens cannot each be a span.")
    exact = list(log_probabilities(base, passages))
    print(f"{model}, {len(passages)} passages of {PASSAGE_TOKENS} tokens, float32 arithmetic")
    for variant in VARIANTS:
        blocks = log_probabilities(replace(base, **variant), passages) if variant else exact
        scores = [
            (-own[range(ROWS), wanted], (np.exp(best) * (best - own)).sum(1), own.argmax(1) == best.argmax(1))
            for own, best, wanted in zip(blocks, exact, targets, strict=True)
        ]
        loss, divergence, agreement = np.mean(scores, axis=(0, 2))
        name = "".join(f"{key}: {value}" for key, value in variant.items()) or "defaults"
        print(
            f"  {name:20} perplexity {np.exp(loss):.3f}, KL divergence {divergence:.4f} nats, "
            f"the same likeliest token {agreement:.1%}"
        )


def layer_outputs(state_dtype: str) -> NDArray[np.float32]:
    """[tokens, heads, value_dim]. The state is rounded after every token, as it is while decoding."""
    layout = StateLayout(1, len(HEADS), len(HEADS), 128, 128, 3, state_dtype, "float32")
    rule, random, (beta, memory) = XlaDeltaRule(layout), np.random.default_rng(0), np.array(HEADS).T
    convolution = random.normal(0, 0.5, (layout.taps + 1, layout.channels))
    weights = DeltaWeights(*map(jnp.asarray, (convolution, -np.log(memory), np.log(np.e - 1) + 0 * memory)))
    qkv, noise = (
        random.normal(size=(DRIFT_TOKENS, 1, layout.channels)),
        random.normal(0, 0.5, (2, DRIFT_TOKENS, 1, len(HEADS))),
    )
    inputs = DeltaInputs(*map(jnp.asarray, (qkv, np.log(beta / (1 - beta)) + noise[0], noise[1])))
    shape, one = StepShape(1, 1), jnp.ones((), jnp.int32)
    _, idle = unpack_batch(jnp.zeros(batch_words(shape, 1), jnp.int32), shape, Limits(1, 1, 2), one[None])

    def take(
        state: State[jax.Array], token: tuple[jax.Array, DeltaInputs]
    ) -> tuple[State[jax.Array], jax.Array]:
        at = token[0][None]
        batch = idle._replace(positions=at, kv_lens=at + 1, cu_q_lens=jnp.arange(2), decodes=one, spans=one)
        out, state = rule.advance(token[1], weights, state, batch)
        return state, out[0]

    empty = jax.tree.map(jnp.zeros_like, rule.state_shapes(1))
    return np.asarray(lax.scan(take, empty, (jnp.arange(DRIFT_TOKENS), inputs))[1])


def report_drift() -> None:
    exact = layer_outputs("float32")
    errors, ends = layer_outputs("bfloat16") - exact, (DRIFT_TOKENS // 16, DRIFT_TOKENS // 4, DRIFT_TOKENS)
    print(f"state_dtype: bfloat16, the error of a head's output after {', '.join(map(str, ends))} tokens")
    for head, (beta, memory) in enumerate(HEADS):
        windows = [(slice(end - DRIFT_WINDOW, end), head) for end in ends]
        shares = (np.linalg.norm(errors[window]) / np.linalg.norm(exact[window]) for window in windows)
        print(
            f"  beta {beta:4}, fading over {memory:5} tokens:", "  ".join(f"{share:6.2%}" for share in shares)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--parts", nargs="+", choices=["perplexity", "drift"], default=["perplexity", "drift"]
    )
    parser.add_argument("--model", default=Config().model, help="one without recurrent layers")
    args = parser.parse_args()
    print(describe_machine())
    if "perplexity" in args.parts:
        report_perplexity(args.model)
    if "drift" in args.parts:
        report_drift()


if __name__ == "__main__":
    main()
