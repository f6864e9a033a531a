"""Whether schema-constrained replies are valid, and how much they slow the streams beside them.

    python -m benchmarks.structured_output

Both go through `ekiden serve`. For the slowdown, plain streams are timed beside as many others, which are
plain in one round and constrained in the next. So the batch is the same, and only the grammars differ.
"""

import argparse
import json
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jsonschema
import openai

from benchmarks import harness

Schema = dict[str, Any]

THINGS = "a city", "a book", "a recipe", "a planet", "a train", "a football match", "a bug report"
NAMES = "name", "kind", "size", "tags", "owner", "ready", "código", "created at", "score", 'the "best" part'
LEAVES: list[Schema] = [
    {"type": "string"},
    {"type": "string", "minLength": 2, "maxLength": 12},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "integer", "minimum": -5, "maximum": 300},
    {"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": 5},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"type": "boolean"},
    {"type": ["integer", "null"]},
    {"enum": ["red", "green", "青", 7]},
    {"const": "fixed"},
    {"$ref": "#/$defs/point"},
]
STREAMS = 4  # of each kind
TIMED_TOKENS = 48


def random_value(draw: random.Random, depth: int) -> Schema:
    match draw.random() if depth else 1:
        case share if share < 0.15:
            return random_object(draw, depth - 1)
        case share if share < 0.3:
            return {"type": "array", "items": random_value(draw, depth - 1), "minItems": 1, "maxItems": 2}
        case share if share < 0.4:
            return {"anyOf": draw.sample(LEAVES, 2)}
    return draw.choice(LEAVES)


def random_object(draw: random.Random, depth: int) -> Schema:
    names = draw.sample(NAMES, draw.randint(1, 3))
    return {
        "type": "object",
        "properties": {name: random_value(draw, depth) for name in names},
        "required": names[: draw.randint(1, 3)],
        "additionalProperties": False,
    }


def random_schema(draw: random.Random) -> Schema:
    point = {"type": "array", "prefixItems": [{"type": "integer"}] * 2, "items": False, "minItems": 2}
    return random_object(draw, 2) | {"$defs": {"point": point}}


def ask(client: openai.OpenAI, model: str, number: int, schema: Schema | None, **options: Any) -> Any:
    if schema:
        options["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    question = f"Describe {THINGS[number % len(THINGS)]} in JSON, briefly."
    return client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": question}], seed=number, **options
    )


def check_reply(client: openai.OpenAI, model: str, number: int) -> str:
    schema = random_schema(random.Random(number))
    [choice] = ask(client, model, number, schema, temperature=number % 2, max_tokens=96).choices
    if choice.finish_reason != "stop":
        return "cut off"
    try:
        reply = json.loads(choice.message.content)
        jsonschema.validate(reply, schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError) as error:
        print(f"Reply {number} is invalid: {choice.message.content!r}\n{error}")
        return "invalid"
    return "valid"


def token_gap_s(client: openai.OpenAI, model: str, round_: int, *, constrained: bool) -> float:
    """The plain streams' mean time per token, while every stream is decoding."""

    def stream(number: int) -> list[float]:
        items = random_schema(random.Random(round_ * STREAMS + number))
        endless = {"type": "array", "minItems": TIMED_TOKENS, "$defs": items.pop("$defs"), "items": items}
        schema = endless if constrained and number >= STREAMS else None
        options = {"max_tokens": TIMED_TOKENS, "temperature": 0, "extra_body": {"ignore_eos": not schema}}
        return [time.perf_counter() for _ in ask(client, model, number, schema, stream=True, **options)]

    with ThreadPoolExecutor(2 * STREAMS) as threads:
        streams = list(threads.map(stream, range(2 * STREAMS)))
    # The first chunks are the role and the prefill's token, and the last says why the reply ended.
    start_s, end_s = max(times[3] for times in streams), min(times[-2] for times in streams)
    shared = [[time_s for time_s in times if start_s <= time_s <= end_s] for times in streams[:STREAMS]]
    return statistics.median((times[-1] - times[0]) / (len(times) - 1) for times in shared)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--replies", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5, help="of each kind, for the slowdown")
    options = parser.parse_args()
    model = options.model
    print(f"{harness.describe_machine()}; {model}\n")
    with harness.running_ekiden({"model": model}) as server:
        client = openai.OpenAI(base_url=f"http://{harness.HOST}:{server.port}/v1", api_key="-", max_retries=0)
        with ThreadPoolExecutor(32) as threads:
            counts = Counter(threads.map(lambda n: check_reply(client, model, n), range(options.replies)))
        print(
            f"Of {options.replies} replies, {counts['valid']} are valid, {counts['invalid']} are invalid and "
            f"{counts['cut off']} were cut off at max_tokens.",
            flush=True,
        )
        rounds = [
            [token_gap_s(client, model, round_, constrained=kind) for kind in (False, True)]
            for round_ in range(options.rounds)
        ]
    plain_s, beside_s = map(statistics.median, zip(*rounds, strict=True))
    changes = sorted(beside / plain - 1 for plain, beside in rounds)
    print(
        f"{STREAMS} plain streams take {1000 * plain_s:.1f} ms a token beside {STREAMS} plain ones, and "
        f"{1000 * beside_s:.1f} ms beside {STREAMS} constrained ones. The median change of a round is "
        f"{statistics.median(changes):+.1%}, from {changes[0]:+.1%} to {changes[-1]:+.1%}."
    )
    raise SystemExit(counts["invalid"] > 0)


if __name__ == "__main__":
    main()
