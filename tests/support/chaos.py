"""The chaos test's requests, and the clients that send them."""

import asyncio
import random
from collections import Counter

import openai

from tests.support.checkpoints import VOCAB_SIZE


def make_requests():
    """Half are greedy, half seeded, and they share prefixes.

    No step of these has a near tie, which the rounding of another batch shape could tip.
    """
    rng = random.Random(1)
    histories = [[rng.randrange(3, VOCAB_SIZE) for _ in range(250)] for _ in range(4)]
    return [
        {
            "prompt": [*rng.choice(histories)[: rng.randrange(250)], 3 + number],
            "max_tokens": rng.choice([1, 40, 100, 160]),
            "temperature": number % 2,
            "seed": 100 + number,
        }
        for number in range(16)
    ]


class Clients:
    """Only two errors are borne: a refusal while no worker is up, and the loss of the second router."""

    def __init__(self, ports, requests, replies):
        self.counts = Counter()
        self._sdks = [
            openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
            for port in ports
        ]
        self._cases = list(zip(requests, replies, strict=True))

    async def close(self):
        for sdk in self._sdks:
            await sdk.close()

    async def send(self, rng):
        request, reply = rng.choice(self._cases)
        router, stream = rng.randrange(2), rng.random() < 0.7
        patience_s = rng.uniform(0, 1) if rng.random() < 0.15 else None
        try:
            async with asyncio.timeout(patience_s):
                await self._with_retries(router, request, reply, stream)
            self.counts["seeded" if request["temperature"] else "greedy"] += 1
        except TimeoutError:
            self.counts["cancelled"] += 1

    async def _with_retries(self, router, request, reply, stream):
        while True:
            try:
                return await self._check(self._sdks[router], request, reply, stream)
            except openai.APIConnectionError:
                assert router == 1
                router = 0
                self.counts["sent again to the other router"] += 1
            except openai.InternalServerError as error:
                assert error.status_code == 503, error
                assert "No worker is left" not in error.message
                self.counts["refusals with no worker up"] += 1
                await asyncio.sleep(1)

    @staticmethod
    async def _check(sdk, request, reply, stream):
        create = sdk.completions.with_raw_response.create
        answer = await create(model="test", stream=stream, extra_body={"ignore_eos": True}, **request)
        text = "" if stream else answer.parse().choices[0].text
        if stream:
            async with answer.parse() as chunks:
                async for chunk in chunks:
                    text += chunk.choices[0].text
                    if not reply.startswith(text):  # so a reply that is to be cut short is checked too
                        break
        assert text == reply, f"{answer.headers['x-request-id']} (see the log) got {text!a}, not {reply!a}"
