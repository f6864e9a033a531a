"""Reading a trace. Its format follows from its content."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ekiden.core.errors import EkidenError
from ekidenctl.load.azure import read_azure
from ekidenctl.load.entries import Entry, read_entries
from ekidenctl.load.script import Conversation, TimedRequest, Turn
from ekidenctl.load.sources import read_texts

_WEKA_BLOCK_TOKENS = 64
_MOONCAKE_BLOCK_TOKENS = 512
_MAX_NESTING = 16


@dataclass
class Trace:
    """Just one of the two is filled."""

    conversations: list[Conversation] = field(default_factory=list)  # in the order of their files' names
    requests: list[TimedRequest] = field(default_factory=list)  # in the order of time


@contextmanager
def _without_collections() -> Iterator[None]:
    """A trace has no cycles, and each full collection would walk all of it that has been read."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_without_collections()
def read_trace(path: Path) -> Trace:
    files: dict[str, list[Conversation | TimedRequest]] = {}
    first_files: dict[str, str] = {}  # by format
    for name, text in read_texts(path):
        for kind, item in _read_file(name, text):
            files.setdefault(name, []).append(item)
            first_files.setdefault(kind, name)
            if len(first_files) > 1:
                found = " and ".join(f"{file} ({each})" for each, file in first_files.items())
                raise EkidenError(f"A trace has one format, but this one mixes {found}.")
    trace = Trace()
    for name in sorted(files):
        trace.requests += (item for item in files[name] if isinstance(item, TimedRequest))
        trace.conversations += (item for item in files[name] if isinstance(item, tuple) and item)
    trace.requests.sort(key=lambda request: request.at_s)
    if not (trace.conversations or trace.requests):
        raise EkidenError(f"{path} holds no requests. A trace is made of .json, .jsonl or .csv files.")
    return trace


def _read_file(name: str, text: str) -> Iterator[tuple[str, Conversation | TimedRequest]]:
    if not (start := text.lstrip()[:1]):
        return
    if start not in "{[" and not name.lower().endswith((".json", ".jsonl")):
        yield from (("Azure", request) for request in read_azure(name, text))
        return
    for entry in read_entries(name, text):
        if "requests" in entry.fields:
            block_tokens = entry.tokens("block_size") if entry.has("block_size") else _WEKA_BLOCK_TOKENS
            yield "Weka", _weka(entry, block_tokens)
        elif entry.fields.keys() & {"timestamp", "input_length", "output_length"}:
            yield "Mooncake", _mooncake(entry)
        else:
            raise entry.error("expected `requests` (a Weka trace) or `input_length` (a Mooncake trace)")


def _mooncake(entry: Entry) -> TimedRequest:
    shape = entry.shape("input_length", "output_length", _MOONCAKE_BLOCK_TOKENS)
    ids = entry.block_ids()
    # The first block is a system prompt that all share, so the second one tells conversations apart.
    return TimedRequest(entry.time("timestamp") / 1000, shape, ids[1] if len(ids) > 1 else None)


def _weka(parent: Entry, block_tokens: int, delay_s: float = 0.0, depth: int = 0) -> Conversation:
    if depth > _MAX_NESTING:
        raise parent.error(f"subagents nest more than {_MAX_NESTING} deep")
    turns: list[Turn] = []
    early: tuple[Conversation, ...] = ()  # subagents recorded before any turn start after the first
    idle_since_s = -delay_s
    for entry in parent.entries("requests"):
        start_s = entry.time("t")
        idle_s = max(0.0, start_s - idle_since_s)
        if entry.fields.get("type") == "subagent":
            subagent = _weka(entry, block_tokens, idle_s, depth + 1)
            if turns:
                turns[-1] = turns[-1].joined_by((subagent,))
            else:
                early += (subagent,)
            continue
        think_s = entry.time("think_time") if turns and entry.has("think_time") else idle_s
        turns.append(Turn(entry.shape("in", "out", block_tokens), think_s, () if turns else early))
        idle_since_s = start_s + (entry.time("api_time") if entry.has("api_time") else 0)
    if early and not turns:
        raise parent.error("it has subagents, but no request of its own")
    return tuple(turns)
