"""The HTTP API on a loopback port, over a backend that plays a script."""

import asyncio
import socket
import threading
import time
import warnings
from contextlib import contextmanager

import httpx
import openai
import uvicorn
from prometheus_client import CollectorRegistry

from ekiden.config.schema import Config
from router.api.app import create_app
from router.generation import JobError, Progress
from tests.support.text import encode, smollm2_text

MODEL = "org/model"
EOS = 2
HELLO = [{"role": "user", "content": "Hello"}]
HANG = object()


def says(text, *, batch=1, finish="stop"):
    """The script of a reply that gives `batch` tokens at a time."""
    tokens = encode(text) + ([EOS] if finish == "stop" else [])
    batches = [tokens[start : start + batch] for start in range(0, len(tokens), batch)]
    return [step(each, finish if each is batches[-1] else None) for each in batches]


def step(tokens, finish=None, cached_tokens=0):
    return Progress(tokens, finish, cached_tokens, "prefill-0", "decode-0")


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


class ScriptedGeneration:
    """Each item of a script is a `Progress` to return, an exception to raise, or `HANG`."""

    def __init__(self, script):
        self._script = iter(script)
        self.closed = False

    async def next(self):
        await asyncio.sleep(0)
        item = next(self._script)
        if item is HANG:
            await asyncio.Event().wait()
        if isinstance(item, Exception):
            raise item
        return item

    def close(self):
        self.closed = True


class ScriptedBackend:
    def __init__(self):
        self.reset()

    def reset(self):
        self.unready_reason = None
        self.max_context = 8192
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
        return [{"id": "decode-0", "role": "decode", "state": "ready"}]

    def all_closed(self):
        return all(generation.closed for generation in self.generations)


class Api:
    def __init__(self, address, backend, registry):
        self.address = address
        self.backend = backend
        self.registry = registry
        url = f"http://{address[0]}:{address[1]}"
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=20)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=20)

    def chat(self, messages=HELLO, **options):
        return self.openai.chat.completions.create(model=MODEL, messages=messages, **options)

    def complete(self, prompt="Hello", **options):
        with warnings.catch_warnings(
            action="ignore", category=DeprecationWarning
        ):  # the client's, of this API
            return self.openai.completions.create(model=MODEL, prompt=prompt, **options)

    def post_chat(self, **fields):
        return self.http.post("/v1/chat/completions", json={"model": MODEL, "messages": HELLO, **fields})

    def metric(self, name, **labels):
        return self.registry.get_sample_value(name, labels) or 0


@contextmanager
def serve(api_keys, **config):
    backend, registry = ScriptedBackend(), CollectorRegistry()
    app = create_app(backend, smollm2_text(), Config(model=MODEL, api_keys=api_keys, **config), registry)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        api = Api(listener.getsockname(), backend, registry)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with api.http, api.openai:
                yield api
        finally:
            server.should_exit = True
            thread.join()
