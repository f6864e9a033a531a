"""Qwen3-8B's shape in bfloat16 with random weights, on one device of whatever kind JAX has.

    python -m benchmarks.accelerator [--torch-python PATH]
    python -m benchmarks.accelerator --layers 1 --prompt-tokens 16 --reply-tokens 8 --rounds 1    # on a CPU

The real scheduler drives the real runner, with no server and no speculation. Decode is set against the
device's measured memory bandwidth and prefill against its measured matrix rate, and both against
transformers' continuous batching. Each figure is the best of its rounds. The weights take 16 GB of TMPDIR.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from benchmarks.harness import describe_machine
from decode_worker.role import DecodeRole
from ekiden.config.sizes import engine_sizes
from ekiden.core.messages import Start
from ekiden.core.request import Request, Sampling, token_array
from ekiden.core.runner import Pending, Runner
from ekiden.core.settings import EngineSettings
from ekiden.core.step import Span, StepPlan, StepResult
from ekiden.cost.estimate import Installation
from ekiden.cost.hardware import PROFILES
from ekiden.cost.model import StepCosts, attention_pairs
from ekiden.cost.shape import read_shape
from ekiden.runner.build import build_runner
from ekiden.runner.devices import claim_devices, hardware_of
from ekiden.scheduler.scheduler import Scheduler
from ekidenctl.check.measure import seconds

Times: TypeAlias = NDArray[np.float64]
"""[request, token]: when each came, in seconds since its batch was handed in."""

STREAMS, PREFILLS = 64, 16
HIDDEN, FFN, HEAD_DIM, HEADS, KV_HEADS, VOCAB_SIZE = 4096, 12_288, 128, 32, 8, 151_936
CONFIG = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "hidden_size": HIDDEN,
    "intermediate_size": FFN,
    "head_dim": HEAD_DIM,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 40_960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000,
    "tie_word_embeddings": False,
}
_LAYER = {
    "input_layernorm": (HIDDEN,),
    "self_attn.q_proj": (HEADS * HEAD_DIM, HIDDEN),
    "self_attn.k_proj": (KV_HEADS * HEAD_DIM, HIDDEN),
    "self_attn.v_proj": (KV_HEADS * HEAD_DIM, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HEADS * HEAD_DIM),
    "self_attn.q_norm": (HEAD_DIM,),
    "self_attn.k_norm": (HEAD_DIM,),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (FFN, HIDDEN),
    "mlp.up_proj": (FFN, HIDDEN),
    "mlp.down_proj": (HIDDEN, FFN),
}
_ENDS = {"model.embed_tokens": (VOCAB_SIZE, HIDDEN), "model.norm": (HIDDEN,), "lm_head": (VOCAB_SIZE, HIDDEN)}
_RANDOM_WEIGHTS = 1_000_003  # a prime, so that no two rows of a matrix that repeats them are alike


class Batch(NamedTuple):
    prompts: list[list[int]]
    reply_tokens: int


def write_model(folder: Path, layers: int) -> None:
    """A file for each layer, so that the host need not hold them all."""
    rng = np.random.default_rng(0)

    def tensor(shape: tuple[int, ...]) -> NDArray[Any]:
        numbers = rng.normal(0, 0.02, _RANDOM_WEIGHTS) if len(shape) > 1 else np.ones(1)
        return np.resize(numbers.astype(jnp.bfloat16), shape)

    shards = [{f"model.layers.{at}.{name}": shape for name, shape in _LAYER.items()} for at in range(layers)]
    files: dict[str, str] = {}
    for number, shard in enumerate([*shards, _ENDS]):
        tensors = {f"{name}.weight": tensor(shape) for name, shape in shard.items()}
        save_file(tensors, folder / f"{number}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))


def measure_ceilings(step_tokens: int) -> tuple[float, float]:
    """Bytes and operations a second, by plain JAX: ceilings that owe nothing to Ekiden's own forms."""
    random = partial(jax.random.normal, jax.random.key(0), dtype=jnp.bfloat16)
    x, weights = random((step_tokens, HIDDEN)), random((HIDDEN, FFN))
    flops = 2 * x.size * FFN / seconds(jax.jit(jnp.matmul), x, weights)
    table = jnp.ones((HIDDEN, 128 * 1024))  # 2 GiB
    reads = jax.jit(lambda table: table.max(axis=1)), jax.jit(lambda table: table[:1, :HIDDEN] @ table)
    return table.nbytes / min(seconds(read, table) for read in reads), flops


def serve(runner: Runner, costs: StepCosts, batch: Batch) -> Times:
    """As a worker's loop does, each plan is made while the last one runs."""
    scheduler = Scheduler(runner.info, [DecodeRole()], costs, 30)
    times_s: dict[str, list[float]] = {}
    running: deque[Pending[StepResult]] = deque()
    began_s = time.perf_counter()
    for index, prompt in enumerate(batch.prompts):
        length = len(prompt) + batch.reply_tokens
        request = Request(str(index), token_array(prompt), length, Sampling(), frozenset(), b"")
        scheduler.handle(Start(request), began_s)
    while True:
        scheduler.tick(now := time.perf_counter())
        while len(running) < 2 and (plan := scheduler.plan(now)):
            running.append(runner.submit(plan))
        if not running:
            return np.array(list(times_s.values()))
        scheduler.apply(running.popleft()(), now := time.perf_counter())
        for output in scheduler.take_outputs():
            if output.error:
                raise RuntimeError(output.error)
            times_s.setdefault(output.id, []).append(now - began_s)


def prefill_rate(prompt_tokens: int, times_s: Times) -> float:
    return float(len(times_s) * prompt_tokens / times_s.max())


def decode_rate(times_s: Times) -> float:
    """While every stream runs and no prompt does, by the steps of the stream that began last."""
    latest_s = times_s[times_s[:, 0].argmax()]
    steps_s = latest_s[latest_s <= times_s[:, -1].min()]
    if len(steps_s) < 2:
        raise RuntimeError("Some streams ended before the others began. Raise --reply-tokens.")
    return float(len(times_s) / np.diff(steps_s).mean())


def overall_rate(times_s: Times) -> float:
    return float(times_s.size / times_s.max())


def ask_peer(python: Path, job: dict[str, object]) -> Any:
    command = [python, Path(__file__).with_name("batching_peer.py")]
    return json.loads(subprocess.check_output(command, input=json.dumps(job), text=True))


def compare(folder: Path, args: argparse.Namespace) -> None:
    prompt, reply, rng = args.prompt_tokens, args.reply_tokens, np.random.default_rng(0)
    kinds = [(PREFILLS, 1), (1, reply), (STREAMS, reply)]
    batches = [
        Batch(rng.integers(VOCAB_SIZE, size=(streams, prompt)).tolist(), tokens)
        for streams, tokens in kinds * args.rounds
    ]
    shape, probe = read_shape(folder), batches[0].prompts[0][:16]
    settings = EngineSettings(
        str(folder), dtype="bfloat16", speculation="none", max_context=prompt + reply, max_sequences=STREAMS
    )
    peer = None
    if args.torch_python:  # first, since JAX keeps an accelerator's memory once it has started
        step_tokens = engine_sizes(settings, shape, "cpu")[1].max_step_tokens
        job = {"folder": str(folder), "probe": probe, "batches": batches, "step_tokens": step_tokens}
        peer = ask_peer(args.torch_python, job)

    [device] = claim_devices("auto", 1)
    layout, limits = engine_sizes(settings, shape, device.platform)
    bytes_per_s, flops = measure_ceilings(limits.max_step_tokens)
    runner = build_runner(settings, [device], DecodeRole().shapes, partial(print, file=sys.stderr))
    installation = Installation(shape, layout, 2, PROFILES[hardware_of(device)], 1, 1)
    sides = [[serve(runner, installation.step_costs(), batch) for batch in batches]]
    if peer:
        [step] = runner.packer.pack(StepPlan([Span(0, 0, len(probe), probe, [0], Sampling())]))
        if np.corrcoef(np.asarray(runner.forward(step))[0], peer["logits"])[0, 1] < 0.98:
            raise RuntimeError("The two compute different models.")
        sides.append(list(map(np.array, peer["times_s"])))

    def row(name: str, kind: int, rate: Callable[[Times], float], most: float = 0) -> None:
        own, *others = (max(map(rate, side[kind :: len(kinds)])) for side in sides)
        beside = "".join(f" {other:,.1f} | {own / other:.2f} |" for other in others)
        print(f"| {name} | {own:,.1f} | {f'{own / most:.0%}' if most else ''} |{beside}")

    attention = 4 * shape.layers * HEADS * HEAD_DIM * attention_pairs(0, prompt)
    last_only = (3 * FFN + HEADS * HEAD_DIM) * HIDDEN  # the last layer ends for a prompt's last token alone
    token_flop = 2 * (shape.dense_weights - last_only)
    token_flop += (attention + 2 * (shape.output_weights + last_only)) / prompt
    print(f"{device.device_kind}; {describe_machine()}{'; ' + peer['versions'] if peer else ''}")
    print(f"Layers: {shape.layers}; prompts of {prompt} tokens and replies of {reply}")
    print(f"Ceilings: {bytes_per_s / 1e9:,.1f} GB/s and {flops / 1e12:,.3f} TFLOP/s\n")
    print("| Tokens/s | Ekiden | Of the ceiling |" + " transformers | Ratio |" * bool(peer))
    print("|---" * (1 + 2 * len(sides)) + "|")
    row("Prefill", 0, partial(prefill_rate, prompt), flops / token_flop)
    for kind, streams in (1, 1), (2, STREAMS):
        kv_bytes = streams * (prompt + reply / 2) * installation.token_bytes
        step_bytes = 2 * (shape.dense_weights + shape.output_weights) + kv_bytes
        row(f"Decode, {streams} at once", kind, decode_rate, streams * bytes_per_s / step_bytes)
    row(f"Replies of {STREAMS} requests, prefill included", 2, overall_rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--torch-python", type=Path, help="has torch and transformers")
    for name, default in {"layers": 36, "prompt-tokens": 1024, "reply-tokens": 128, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    with tempfile.TemporaryDirectory() as folder:
        args = parser.parse_args()
        write_model(Path(folder), args.layers)
        compare(Path(folder), args)


if __name__ == "__main__":
    main()
