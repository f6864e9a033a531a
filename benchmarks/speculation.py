"""What speculation gains where a reply repeats its prompt, and what it loses elsewhere.

    python -m benchmarks.speculation

Two servers of one decode worker each run side by side, one with `speculation: none`. They take turns at
the same greedy requests. Speed is the tokens after each reply's first, over the time that they took.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import openai

from benchmarks import harness

NOTICE = (
    "The night train to the coast leaves from platform four at a quarter past ten. Passengers who have "
    "booked a berth should show their tickets to the attendant, who will wake them half an hour before "
    "their stop. The dining car closes at midnight and opens again at six. Bicycles travel in the last "
    "carriage, and must be collected as soon as the train has arrived."
)
LETTER = (
    "Dear Maria, thank you for the parcel, which arrived on Tuesday. The tea was very welcome, and the "
    "children have already finished the biscuits. We hope to visit you in the spring, once the roof has "
    "been mended and the lambs are out in the field. Please give our love to your mother. Yours, Peter"
)
CODE = '''```python
def total_price(items, tax):
    """Add up a basket."""
    total = 0
    for item in items:
        if item.in_stock:
            total += item.price * item.quantity
    if total > 100:
        total = total * 0.95
    return round(total * (1 + tax), 2)
```'''
RECORD = (
    '{"name": "Harbour Library", "city": "Leith", "open": true, "floors": 3, "rooms": ["reading room", '
    '"map room", "music room"], "contact": {"phone": "555 0134", "desk": "ground floor, by the stairs"}}'
)
REPEATING = {
    "Quote a notice": f"Repeat this text word for word.\n\n{NOTICE}",
    "Correct a letter": f"Correct the spelling in this text.\n\n{LETTER.replace('arrived', 'arived')}",
    "Rename a variable": f"Rename the variable total to amount in this code.\n\n{CODE}",
    "Edit JSON": f"Change floors to 4 in this JSON, and give all of it.\n\n{RECORD}",
}
OTHER = {
    "Explain": "Explain why the sky is blue.",
    "Tell a story": "Write a story about a lighthouse keeper.",
    "Advise": "How should I prepare for a job interview?",
    "Write code": "Write a Python function that checks whether a number is prime.",
}
CROWD = 16


class Reply(NamedTuple):
    text: str
    tokens: int
    decode_s: float


def ask(client: openai.OpenAI, model: str, question: str, max_tokens: int) -> Reply:
    pieces, times, tokens = [], [], 0
    for chunk in client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": question}],
        max_tokens=max_tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    ):
        if chunk.usage:
            tokens = chunk.usage.completion_tokens
        elif piece := chunk.choices[0].delta.content:
            pieces.append(piece)
        if pieces:
            times.append(time.perf_counter())
    return Reply("".join(pieces), tokens, times[-1] - times[0])


def compare(
    name: str, questions: Sequence[str], clients: Sequence[openai.OpenAI], options: argparse.Namespace
) -> float:
    """Print a row, and give the median of the rounds' ratios."""

    def turn(client: openai.OpenAI) -> tuple[float, list[str]]:
        with ThreadPoolExecutor(len(questions)) as threads:
            replies = list(
                threads.map(lambda one: ask(client, options.model, one, options.tokens), questions)
            )
        speed = sum(reply.tokens - 1 for reply in replies) / sum(reply.decode_s for reply in replies)
        return speed, [reply.text for reply in replies]

    speeds = []
    same: list[bool] = []
    for round_ in range(options.rounds):
        order = -1 if round_ % 2 else 1
        (plain, expected), (guessing, texts) = [turn(client) for client in clients[::order]][::order]
        speeds.append((plain, guessing, guessing / plain))
        same += map(str.__eq__, expected, texts)
    plain, guessing, ratio = map(statistics.median, zip(*speeds, strict=True))
    cells = (
        name,
        len(questions),
        f"{plain:.1f}",
        f"{guessing:.1f}",
        f"{ratio:.2f}",
        f"{sum(same)} of {len(same)}",
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return float(ratio)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=96, help="the most in a reply")
    options = parser.parse_args()
    print(f"{harness.describe_machine()}; {options.model}\n")
    config = {"model": options.model, "dtype": "float32", "prefill": {"workers": 0}}
    with (
        harness.running_ekiden(config | {"speculation": "none"}) as plain,
        harness.running_ekiden(config) as guessing,
    ):
        clients = [
            openai.OpenAI(base_url=f"http://{harness.HOST}:{server.port}/v1", api_key="-", max_retries=0)
            for server in (plain, guessing)
        ]
        for client in clients:
            ask(client, options.model, "Name some rivers.", 32)
        print("| Task | Streams | Without, tokens/s a stream | With | Ratio | Same text |")
        print("|---|---|---|---|---|---|")
        ratios = [
            statistics.geometric_mean([compare(name, [one], clients, options) for name, one in tasks.items()])
            for tasks in (REPEATING, OTHER)
        ]
        everything = [*REPEATING.values(), *OTHER.values()]
        compare("All of those", everything * (CROWD // len(everything)), clients, options)
    print(
        f"\nOne stream, geometric mean: {ratios[0]:.2f} on quoting and editing, {ratios[1]:.2f} on the rest."
    )


if __name__ == "__main__":
    main()
