"""The HTTP API on a loopback port, over a backend that plays a script."""

import asyncio
import json
import math
import os
import socket
import threading
import time
import warnings
from contextlib import contextmanager
from functools import cached_property
from itertools import count

import anthropic
import httpx
import openai
import uvicorn
import uvloop
from prometheus_client import CollectorRegistry

from ekiden.config.schema import Config
from ekiden.core.request import Logprobs
from router.api.app import create_app
from router.api.service import Service
from router.generation import JobError, Journey, Progress
from tests.support.text import encode, smollm2_text

MODEL = "org/model"
EOS = 2
HELLO = [{"role": "user", "content": "Hello"}]
ASKS = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 100},
    "/v1/responses": {"input": "Hello"},
}
ADMIT = object()
FUZZ_EXAMPLES = int(os.environ.get("EKIDEN_FUZZ_EXAMPLES", "10"))  # set it higher for a long run
WORKER = {"id": "decode-0", "role": "decode", "state": "ready", "problem": None}
WORKER |= {"running": 3, "waiting": 1, "pages_in_use": 25, "pages": 100}


class Gate:
    """A script waits here until the test opens it, or for `after_s`."""

    def __init__(self, after_s=math.inf):
        self._after_s = after_s

    def open(self):
        self._after_s = 0

    async def wait(self):
        began_s = time.monotonic()
        while time.monotonic() - began_s < self._after_s:  # noqa: ASYNC110
            await asyncio.sleep(0.002)


HANG = Gate()


def says(text, *, batch=1, finish="stop", encode=encode):
    """The script of a reply that gives `batch` tokens at a time."""
    tokens = encode(text) + ([EOS] if finish == "stop" else [])
    batches = [tokens[start : start + batch] for start in range(0, len(tokens), batch)]
    return [step(each, finish if each is batches[-1] else None) for each in batches]


def step(tokens, finish=None, cached_tokens=0):
    return Progress(tokens, finish, cached_tokens, "prefill-0", "decode-0")


def scored(script):
    """Token number n gets the log-probability -n, and A and B are always the likeliest."""
    places, top = count(), encode("A") + encode("B")
    return [
        each._replace(logprobs=[Logprobs(-float(next(places)), top, [-0.5, -1.5]) for _ in each.tokens])
        for each in script
    ]


def events_of(response):
    lines = response.raise_for_status().text.split("\n")
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


class ScriptedGeneration:
    """Each item of a script is a `Progress` to return, an exception to raise, a `Gate` or `ADMIT`."""

    def __init__(self, script):
        self._script = iter(script)
        self.closed = False
        self.journey = Journey()

    async def next(self):
        await asyncio.sleep(0)
        item = next(self._script)
        if item is ADMIT:
            self.journey.queued_s = 0.001
            return await self.next()
        if isinstance(item, Gate):
            await item.wait()
            return await self.next()
        if isinstance(item, Exception):
            raise item
        self.journey = Journey(0.001, 0.002, 0.003, cached_tokens={"host": item.cached_tokens})
        return item

    def close(self):
        self.closed = True


class ScriptedBackend:
    def __init__(self):
        self.reset()

    def reset(self):
        self.unready_reason = None
        self.max_context = 8192
        self.waiting = 0
        self.workers = [WORKER]
        self.jobs = []
        self.generations = []
        self.play(says("Hi there"))

    def play(self, *scripts):
        """Jobs take the scripts in turn, and the last one is repeated. A bare `JobError` refuses its job."""
        self._scripts = list(scripts)

    def generate(self, job):
        script = self._scripts.pop(0) if len(self._scripts) > 1 else self._scripts[0]
        if isinstance(script, JobError):
            raise script
        self.jobs.append(job)
        self.generations.append(ScriptedGeneration(script))
        return self.generations[-1]

    def describe_workers(self):
        return self.workers

    def all_closed(self):
        return all(generation.closed for generation in self.generations)


class Api:
    def __init__(self, address, service, app):
        self.app = app
        self.address = address
        self.service, self.backend, self.registry = service, service.backend, service.registry
        self.url = url = f"http://{address[0]}:{address[1]}"
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=20)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=20)

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key="unused", max_retries=0, timeout=20)

    def chat(self, messages=HELLO, **options):
        return self.openai.chat.completions.create(model=MODEL, messages=messages, **options)

    def complete(self, prompt="Hello", **options):
        with warnings.catch_warnings(
            action="ignore", category=DeprecationWarning
        ):  # the client's, of this API
            return self.openai.completions.create(model=MODEL, prompt=prompt, **options)

    def post_chat(self, **fields):
        return self.post("/v1/chat/completions", **fields)

    def post(self, path, **fields):
        return self.http.post(path, json={"model": MODEL, **ASKS[path], **fields})

    def last_prompt(self):
        return b"".join(map(self.service.text.token_bytes, self.backend.jobs[-1].prompt)).decode()

    def metric(self, name, **labels):
        return self.registry.get_sample_value(name, labels) or 0


@contextmanager
def serve(api_keys, **config):
    settings = Config(model=MODEL, api_keys=api_keys, **config)
    service = Service(ScriptedBackend(), smollm2_text(), settings, lambda: "", CollectorRegistry())
    app = create_app(service)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        api = Api(listener.getsockname(), service, app)

        async def run():
            api.loop = asyncio.get_running_loop()
            await server.serve([listener])

        thread = threading.Thread(target=uvloop.run, args=[run()], daemon=True)
        thread.start()
        try:
            with api.http, api.openai:
                yield api
        finally:
            server.should_exit = True
            thread.join()
