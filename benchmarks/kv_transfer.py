"""How fast KV moves, and what that is worth to a request.

    python -m benchmarks.kv_transfer [--parts pools peer host] [--links grpc ...]

pools  each transport, pool to pool between real workers, beside a bare gRPC stream
peer   through HTTP: the hand-off, a follow-up turn, and a prefix pulled from another worker
host   through HTTP: a prefix read from the host tier
"""

import argparse
import random
from itertools import pairwise
from statistics import median
from urllib.request import urlopen

import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness import HOST, Server, Stream, describe_machine, running_ekiden, time_stream
from benchmarks.kv_pools import LINKS, MODEL, compare_with_bare_stream

PROMPT_TOKENS = 4096
PAGE_TOKENS = 16
PAGE_BYTES = 30 * 3 * 2 * PAGE_TOKENS * 64 * 4  # the model's layers, KV heads and head size, in float32
REPEATS = 6
# The prefill worker's pool holds one prompt, so two prompts in turn push each other out.
SMALL_POOL = {"kv_cache_gib": 0.177, "max_sequences": 1, "max_step_tokens": 512}
CONFIG = {
    "model": MODEL,
    "hardware": "cpu",
    "max_context": PROMPT_TOKENS + PAGE_TOKENS,
    "remote_prefill": "always",
    "decode": {"max_sequences": 1, "max_step_tokens": 16, "kv_cache_gib": 0.5},
}


def random_tokens(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(1000, 30000), k=count)


def ttft_s(stream: Stream) -> float:
    return stream.first_token_s - stream.sent_s


def moved_pages(server: Server, link: str) -> float:
    with urlopen(f"http://{HOST}:{server.port}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    samples = (sample for family in families for sample in family.samples)
    name, labels = "ekiden_kv_transfer_bytes_total", {"transport": link}
    return (
        sum(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels)) / PAGE_BYTES
    )


def report_hand_off(stream: Stream) -> None:
    first_gap_s, *gaps_s = (later - sooner for (sooner, _), (later, _) in pairwise(stream.chunks))
    added_s = first_gap_s - median(gaps_s)
    print(
        f"hand-off of {stream.prompt_tokens} tokens: prefill {ttft_s(stream):.2f} s, second token after "
        f"{first_gap_s * 1e3:.0f} ms, later ones {median(gaps_s) * 1e3:.0f} ms; "
        f"adds {added_s / ttft_s(stream):.1%}"
    )


def report_reuse(server: Server, link: str, prompts: list[list[int]], cold: list[Stream]) -> None:
    before = moved_pages(server, link)
    warm = [time_stream(server, MODEL, prompts[turn % 2], 1) for turn in range(REPEATS)]
    pages = (moved_pages(server, link) - before) / REPEATS
    cold_s, warm_s = min(map(ttft_s, cold)), median(map(ttft_s, warm))
    print(
        f"prefix over {link}: {pages:.0f} of {PROMPT_TOKENS // PAGE_TOKENS} pages moved, first token after "
        f"{warm_s * 1e3:.0f} ms against {cold_s:.2f} s recomputed: {cold_s / warm_s:.0f} times sooner "
        f"(slowest of {REPEATS}: {max(map(ttft_s, warm)) * 1e3:.0f} ms)"
    )


def measure_peer() -> None:
    prompts = [random_tokens(PROMPT_TOKENS, seed) for seed in (0, 1)]
    with running_ekiden({**CONFIG, "prefill": SMALL_POOL}) as server:
        for seed in (4, 5, 6):
            short = random_tokens(4 * 512, seed)
            report_hand_off(time_stream(server, MODEL, short, 8))
        before = moved_pages(server, "grpc")
        time_stream(server, MODEL, short + random_tokens(128, 3), 8)
        moved = moved_pages(server, "grpc") - before
        print(f"follow-up turn of 128 tokens ({128 // PAGE_TOKENS} pages): {moved:.0f} pages moved")

        cold = [time_stream(server, MODEL, prompt, 8) for prompt in prompts]
        report_hand_off(cold[-1])
        report_reuse(server, "grpc", prompts, cold)


def measure_host_tier() -> None:
    prompts = [random_tokens(PROMPT_TOKENS, seed) for seed in (0, 1)]
    with running_ekiden({**CONFIG, "prefill": {**SMALL_POOL, "host_cache_gib": 1}}) as server:
        cold = [time_stream(server, MODEL, prompt, 1) for prompt in prompts]  # one token: no hand-off
        report_reuse(server, "host", prompts, cold)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--parts", nargs="+", choices=["pools", "peer", "host"], default=["pools", "peer", "host"]
    )
    parser.add_argument("--links", nargs="+", choices=list(LINKS), default=list(LINKS))
    options = parser.parse_args()
    print(describe_machine())
    for link in options.links if "pools" in options.parts else ():
        uvloop.run(compare_with_bare_stream(link))
    if "peer" in options.parts:
        measure_peer()
    if "host" in options.parts:
        measure_host_tier()


if __name__ == "__main__":
    main()
