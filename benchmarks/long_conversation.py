"""What a follow-up turn of a 100k-token conversation costs the router. About ten seconds.

    python -m benchmarks.long_conversation

An agent with 20 tools reads Python's own source files, some 700 tokens a turn. A real router serves it over
HTTP from a timed worker whose steps take no time. The yardstick is the CPU time of the tokenizer's quickest
call on the prompt's finished text.

    read        by the router's own clock: from the request's first bytes until its tokens go to the policy
    router CPU  all that the router's process spends on a turn: also hashing, dispatch, the reply and the log
    reply       the client's wait, with the worker's own work in it
"""

import argparse
import json
import statistics
import sysconfig
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil
from transformers import AutoTokenizer

from benchmarks.harness import HOST, Server, describe_machine, running_timed
from ekiden.models.source import fetch
from tests.support.templates import TEMPLATES

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = 100_000
FOLLOW_UPS = 40
RESULT_CHARS = 1900
CONFIG: dict[str, object] = {
    "hardware": "tpu-v6e",
    "prefill": {"workers": 0},
    "profile": {"step": {"fixed_s": 0, "stream_s": 0, "token_s": 1e-9, "context_s": 0, "pair_s": 0}},
}
Json = dict[str, Any]


class Agent:
    """Its conversation, in the terms of each API."""

    def __init__(self) -> None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
        self._source = "".join(path.read_text(encoding="utf-8") for path in files)
        keys = {f"key{at}": {"type": "string", "description": self._text(at, 100)} for at in range(5)}
        schema = {"type": "object", "properties": keys, "required": ["key0"]}
        self.tools = [
            {"name": f"tool{at}", "description": self._text(at, 600), "parameters": schema}
            for at in range(20)
        ]

    def _text(self, place: int, chars: int) -> str:
        return self._source[place * RESULT_CHARS :][:chars]

    def _steps(self, turns: int) -> Iterator[tuple[str, str, Json, str]]:
        """A call's id, the reasoning before it, its arguments and its result."""
        for at in range(turns):
            arguments = {"key0": f"src/module{at}.py", "key1": self._text(at + 1, 80)}
            yield f"call_{at}", self._text(at + 2, 200), arguments, self._text(at, RESULT_CHARS)

    def chat(self, task: str, turns: int, *, encode: Any = json.dumps) -> Json:
        messages: list[Json] = [{"role": "user", "content": task}]
        for id_, thought, arguments, result in self._steps(turns):
            call = {
                "id": id_,
                "type": "function",
                "function": {"name": "tool0", "arguments": encode(arguments)},
            }
            messages.append({"role": "assistant", "content": "", "reasoning": thought, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": id_, "content": result})
        tools = [{"type": "function", "function": tool} for tool in self.tools]
        return {"messages": messages, "tools": tools, "max_tokens": 1}

    def messages(self, task: str, turns: int) -> Json:
        messages: list[Json] = [{"role": "user", "content": task}]
        for id_, thought, arguments, result in self._steps(turns):
            call = {"type": "tool_use", "id": id_, "name": "tool0", "input": arguments}
            answer = {"type": "tool_result", "tool_use_id": id_, "content": result}
            messages.append(
                {"role": "assistant", "content": [{"type": "thinking", "thinking": thought}, call]}
            )
            messages.append({"role": "user", "content": [answer]})
        tools = [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in self.tools
        ]
        return {"messages": messages, "tools": tools, "max_tokens": 1}

    def responses(self, task: str, turns: int) -> Json:
        items: list[Json] = [{"role": "user", "content": task}]
        for id_, thought, arguments, result in self._steps(turns):
            items += [
                {
                    "type": "reasoning",
                    "summary": [],
                    "content": [{"type": "reasoning_text", "text": thought}],
                },
                {
                    "type": "function_call",
                    "call_id": id_,
                    "name": "tool0",
                    "arguments": json.dumps(arguments),
                },
                {"type": "function_call_output", "call_id": id_, "output": result},
            ]
        tools = [{"type": "function", **tool} for tool in self.tools]
        return {"input": items, "tools": tools, "max_output_tokens": 1}


def write_model(folder: Path, template: str) -> Any:
    """SmolLM2 with a long context, and a template that shows tools. Gives its tokenizer."""
    source = fetch(SMOLLM2, weights=False)
    tokenizer = AutoTokenizer.from_pretrained(source, model_max_length=2**18)
    tags = ("think", "tool_call", "tool_response")
    tokenizer.add_tokens([f"<{slash}{tag}>" for tag in tags for slash in ("", "/")])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    changes = {"max_position_embeddings": 2**18, "vocab_size": len(tokenizer)}
    (folder / "config.json").write_text(
        json.dumps(json.loads((source / "config.json").read_text()) | changes)
    )
    return tokenizer


def time_turns(router: Server, path: str, bodies: list[bytes]) -> tuple[float, float, float]:
    """For one turn: the mean time to read it, the router's mean CPU time, and the median wait for a reply."""
    process, waits_s = psutil.Process(router.pid), []
    with closing(HTTPConnection(HOST, router.port, timeout=60)) as connection:
        read_s, cpu_s = -total_read_s(connection), -sum(process.cpu_times()[:2])
        for body in bodies:
            sent_s = time.perf_counter()
            connection.request("POST", path, body, {"content-type": "application/json"})
            response = connection.getresponse()
            reply = response.read()
            waits_s.append(time.perf_counter() - sent_s)
            if response.status != 200:
                raise RuntimeError(f"The router answered {response.status}: {reply!r}")
        cpu_s += sum(process.cpu_times()[:2])
        read_s += total_read_s(connection)
    return read_s / len(bodies), cpu_s / len(bodies), statistics.median(waits_s)


def total_read_s(connection: HTTPConnection) -> float:
    time.sleep(0.05)  # a request is counted just after its reply is sent
    connection.request("GET", "/metrics")
    lines = connection.getresponse().read().decode().splitlines()
    return sum(float(line.split()[1]) for line in lines if 'stage_seconds_sum{stage="read"}' in line)


def prompt_text(tokenizer: Any, agent: Agent, turns: int) -> str:
    request = agent.chat("Go on.", turns, encode=dict)
    return str(tokenizer.apply_chat_template(request["messages"], request["tools"], tokenize=False))


def cpu_time_s(work: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(work, timer=time.process_time, number=1, repeat=5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--template", type=Path, help="a chat template's file; by default one like Qwen3.5's")
    template = parser.parse_args().template
    agent = Agent()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = write_model(Path(folder), template.read_text() if template else TEMPLATES["xml"])
        few, many = (len(tokenizer.encode(prompt_text(tokenizer, agent, turns))) for turns in (0, 100))
        turns = round(100 * (PROMPT_TOKENS - few) / (many - few))
        with running_timed(CONFIG | {"model": folder}, ["decode"]) as (router, _):
            text = prompt_text(tokenizer, agent, turns)
            usual_s = cpu_time_s(lambda: tokenizer.encode(text))
            full_s = cpu_time_s(lambda: tokenizer.backend_tokenizer.encode_batch_fast([text])[0].ids)
            print(f"{describe_machine()}; a timed worker")
            print(f"{len(tokenizer.encode(text)):,} tokens in {2 * turns + 1} messages")
            print(
                f"transformers' encode: {1000 * usual_s:.0f} ms; the quickest call: {1000 * full_s:.0f} ms\n"
            )
            columns = "".join(f"{name:>18}" for name in ("read", "router CPU", "reply"))
            print(f"{'ms; share of quickest':24}{'first read':>12}{columns}")
            for path, write in [
                ("/v1/chat/completions", agent.chat),
                ("/v1/messages", agent.messages),
                ("/v1/responses", agent.responses),
            ]:
                lengths = range(turns - FOLLOW_UPS // 2, turns + FOLLOW_UPS // 2 + 1)
                first, *later = (json.dumps(write(f"Explain {path}.", length)).encode() for length in lengths)
                first_s, *_ = time_turns(router, path, [first])
                shares = (f"{1000 * s:11.1f} {s / full_s:6.1%}" for s in time_turns(router, path, later))
                print(f"{path:24}{1000 * first_s:12.0f}{''.join(shares)}", flush=True)


if __name__ == "__main__":
    main()
