"""For router_speed.py: FastAPI streaming chat chunks for ever, with no model, tokens or cluster behind it."""

import asyncio
import sys
from collections.abc import AsyncIterator

import orjson
import uvicorn
from fastapi import FastAPI, Response
from fastapi.responses import StreamingResponse

_ENVELOPE = {
    "id": "chatcmpl-" + "0" * 24,
    "object": "chat.completion.chunk",
    "created": 10**9,
    "model": "timed",
}

app = FastAPI()


async def _chunks() -> AsyncIterator[bytes]:
    choice = {"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": None}
    chunk = b"data: %b\n\n" % orjson.dumps(_ENVELOPE | {"choices": [choice]})
    while True:
        yield chunk
        await asyncio.sleep(0)  # or one stream would have the loop to itself


@app.post("/v1/chat/completions")
async def chat() -> Response:
    return StreamingResponse(_chunks(), media_type="text/event-stream")


@app.get("/ready")
async def ready() -> Response:
    return Response()


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning", access_log=False)
