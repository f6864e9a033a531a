"""One colocated Ekiden worker beside llama.cpp: same cores, same prompts, over HTTP, and no speculation.

    python -m benchmarks.engine_vs_llama_cpp --llama-server PATH --gguf PATH [--config 'quantization: int8']

One server runs at a time, and each round reverses their order. llama.cpp runs under several
settings, and each of its figures is that of the setting with the best median. A few streams are
timed several times in a round, since they are soon over.
"""

import argparse
import random
import shlex
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import yaml
from tokenizers import Tokenizer

from benchmarks import harness
from benchmarks.harness import Server, Stream
from ekiden.models.source import fetch

REPEATS = 3
# No one setting is the best for every row.
LLAMA_SETTINGS = [
    "--flash-attn on --batch-size 8192",
    "--flash-attn on --batch-size 8192 --kv-unified",
    "--flash-attn on --ubatch-size 2048",
    "--flash-attn off",
]
# Prompts end by counting, so that the replies count on. Then the text of a chunk, which may hold
# several tokens, tells exactly how many, and no token is held back as part of a character.
PROMPT_ENDING = "\n\nCounting to 1000: " + "".join(f"{number}, " for number in range(1, 13))


@dataclass(frozen=True)
class Workload:
    model: str
    tokenizer: Tokenizer
    prompt_tokens: int
    output_tokens: int

    def prompts(self, count: int, seed: str) -> list[list[int]]:
        """Random tokens from the first on, so that no cache can help."""
        draw, ending = random.Random(seed), self.tokenizer.encode(PROMPT_ENDING).ids
        control = self.tokenizer.get_added_tokens_decoder()
        ordinary = [token for token in range(self.tokenizer.get_vocab_size()) if token not in control]
        return [draw.choices(ordinary, k=self.prompt_tokens - len(ending)) + ending for _ in range(count)]

    def warm_up(self, server: Server) -> None:
        harness.time_streams(server, self.model, self.prompts(1, "warm-up"), 8)

    def measure(self, server: Server, count: int, turn: int) -> dict[str, float]:
        prompts = self.prompts(count, f"{turn} {count}")
        streams = harness.time_streams(server, self.model, prompts, self.output_tokens)
        for stream in streams:
            assert (stream.prompt_tokens, stream.cached_tokens) == (self.prompt_tokens, 0), stream
        return {"Prefill": prefill_rate(streams), "Decode": decode_rate(streams, self.tokenizer)}


def prefill_rate(streams: Sequence[Stream]) -> float:
    """Prompt tokens a second, until the last stream has its first token."""
    elapsed_s = max(stream.first_token_s for stream in streams) - min(stream.sent_s for stream in streams)
    return sum(stream.prompt_tokens for stream in streams) / elapsed_s


def decode_rate(streams: Sequence[Stream], tokenizer: Tokenizer) -> float:
    """Output tokens a second over all streams, while every one of them is decoding."""
    start_s = max(stream.first_token_s for stream in streams)
    end_s = min(stream.last_token_s for stream in streams)
    rate = 0.0
    for stream in streams:
        counts = [
            (at_s, len(tokenizer.encode(text, add_special_tokens=False))) for at_s, text in stream.chunks
        ]
        counted = sum(tokens for _, tokens in counts)
        assert abs(counted / stream.completion_tokens - 1) < 0.03, f"cannot count the tokens of {stream}"
        inside = [(at_s, tokens) for at_s, tokens in counts if start_s <= at_s <= end_s]
        # The first chunk only starts the clock: its tokens were made before.
        timed = sum(tokens for _, tokens in inside[1:])
        assert timed >= 16, "the streams barely overlap: raise --output-tokens, or kv_cache_gib"
        rate += timed / (inside[-1][0] - inside[0][0])
    return rate


def start(contender: str, args: argparse.Namespace) -> AbstractContextManager[Server]:
    if contender in args.config:
        fixed = {"model": args.model, "speculation": "none", "prefill": {"workers": 0}}
        return harness.running_ekiden(yaml.safe_load(contender) | fixed)
    # With just as many slots as streams, llama.cpp's prefill was measured at 60% of its best speed.
    port, slots = harness.free_port(), max(16, *args.streams)
    context = slots * (args.prompt_tokens + args.output_tokens + 1)
    options = (
        f"--host {harness.HOST} --port {port} --offline --no-webui --no-cache-prompt --cache-ram 0 "
        f"--threads {harness.cores()} --parallel {slots} --ctx-size {context} {contender}"
    )
    return harness.running([args.llama_server, "--model", args.gguf, *shlex.split(options)], port, "/health")


def report(rates: dict[tuple[str, int], dict[str, list[float]]], configs: list[str]) -> None:
    def spread(values: list[float]) -> str:
        return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"

    columns = ["Tokens/s, median (range)", "Streams", "llama.cpp", "Its best setting"]
    columns += [heading for config in configs for heading in (f"`{config}`", "Ratio")]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for phase, count in sorted(rates, key=lambda row: row[0] == "Decode"):
        row = rates[phase, count]
        medians = {contender: statistics.median(values) for contender, values in row.items()}
        best = max(medians.keys() - configs, key=medians.__getitem__)
        ours = (f"{spread(row[config])} | {medians[config] / medians[best]:.2f}" for config in configs)
        print(f"| {phase} | {count} | {spread(row[best])} | `{best}` |", " | ".join(ours), "|")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--llama-server", type=Path, required=True, help="built natively on this machine")
    parser.add_argument("--gguf", type=Path, required=True, help="the model, converted to F16 or Q8_0")
    parser.add_argument("--config", nargs="+", default=["dtype: float32"], help="Ekiden's keys, as YAML")
    parser.add_argument("--llama-setting", action="append", help="flags to try; repeat to try several")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--output-tokens", type=int, default=96)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    tokenizer = Tokenizer.from_file(str(fetch(args.model, weights=False) / "tokenizer.json"))
    workload = Workload(args.model, tokenizer, args.prompt_tokens, args.output_tokens)
    contenders = [*args.config, *(args.llama_setting or LLAMA_SETTINGS)]
    rates: dict[tuple[str, int], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    turns = [
        (count, turn)
        for count in args.streams
        for turn in range(REPEATS if count * args.prompt_tokens <= 1024 else 1)
    ]
    for round_ in range(args.rounds):
        for contender in contenders:
            with start(contender, args) as server:
                workload.warm_up(server)
                for count, turn in turns:
                    for phase, rate in workload.measure(server, count, round_ * REPEATS + turn).items():
                        print(f"{contender}: {phase} at {count}: {rate:.1f} tokens/s", file=sys.stderr)
                        rates[phase, count][contender].append(rate)
        contenders.reverse()
    build = subprocess.check_output([args.llama_server, "--version"], stderr=subprocess.STDOUT, text=True)
    print(f"{harness.describe_machine()}; llama.cpp {build.splitlines()[0]}")
    print(f"{args.model}: {args.prompt_tokens} tokens in, {args.output_tokens} out, {args.rounds} rounds\n")
    report(rates, args.config)


if __name__ == "__main__":
    main()
