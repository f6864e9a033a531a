"""How long the default cluster takes to be ready, cold and warm, and how much memory it then holds.

    python -m benchmarks.start_up

The model is downloaded first. Memory is summed over every process of the cluster, after traffic.
"""

import argparse
import random
import tempfile

import psutil

from benchmarks import harness
from ekiden.models.source import fetch

GIB = 1 << 30
# (streams, prompt tokens, output tokens): every size of batch and of chunk, and a long context.
TRAFFIC = [(1, 24, 16), (3, 100, 16), (16, 512, 32), (32, 40, 32), (1, 2048, 8)]


def send_traffic(server: harness.Server, model: str) -> None:
    draw = random.Random(0)
    for streams, prompt_tokens, output_tokens in TRAFFIC:
        prompts = [draw.choices(range(100, 300), k=prompt_tokens) for _ in range(streams)]
        harness.time_streams(server, model, prompts, output_tokens)


def resident_gib(pid: int) -> tuple[float, float]:
    """The sum of the resident sets, and the same with each shared page counted once."""
    parent = psutil.Process(pid)
    memories = [process.memory_full_info() for process in (parent, *parent.children(recursive=True))]
    return sum(memory.rss for memory in memories) / GIB, sum(memory.pss for memory in memories) / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    fetch(model, weights=True)
    print(f"{harness.describe_machine()}; {model}\n")
    print("| Compile cache | Ready, s | Resident, GiB | With shared pages counted once, GiB |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as cache:
        for state in ("Cold", "Warm"):
            with harness.running_ekiden({"model": model, "compile_cache": cache}) as server:
                send_traffic(server, model)
                summed_gib, shared_gib = resident_gib(server.pid)
                print(f"| {state} | {server.ready_s:.0f} | {summed_gib:.2f} | {shared_gib:.2f} |", flush=True)


if __name__ == "__main__":
    main()
