"""For router_speed.py: FastAPI streaming chat chunks for ever, with no model, tokens or cluster behind it."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Callable

import uvicorn
from fastapi import FastAPI, Response
from fastapi.responses import StreamingResponse

app = FastAPI()


def _chunk() -> bytes:
    choice = {"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": None}
    fields = {
        "id": "chatcmpl-" + "0" * 24,
        "object": "chat.completion.chunk",
        "created": 10**9,
        "model": "timed",
    }
    return f"data: {json.dumps(fields | {'choices': [choice]})}\n\n".encode()


def _stream(make: Callable[[], bytes]) -> Response:
    async def chunks() -> AsyncIterator[bytes]:
        while True:
            yield make()
            await asyncio.sleep(0)  # or one stream would have the loop to itself

    return StreamingResponse(chunks(), media_type="text/event-stream")


@app.post("/fixed")
async def fixed() -> Response:
    chunk = _chunk()
    return _stream(lambda: chunk)


@app.post("/json")
async def serialised() -> Response:
    return _stream(_chunk)


@app.get("/ready")
async def ready() -> Response:
    return Response()


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning", access_log=False)
