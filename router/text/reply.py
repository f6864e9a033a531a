"""A reply's tokens, as pieces of reasoning, content and tool calls."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import regex
from regex import Pattern

from router.text.conversation import Schema
from router.text.detokenizer import Detokenizer
from router.text.json_calls import read_json_call
from router.text.markup import Markup, Thinking
from router.text.reader import SPACE, Piece, Prose, Reader, Steps
from router.text.xml_calls import FUNCTION_OPEN, XmlCalls

_WORD = regex.compile(r"\S")


@dataclass(frozen=True, slots=True)
class ReplyForm:
    """What one request's replies may hold."""

    markup: Markup
    thinking: Thinking
    tools: Mapping[str, Schema]  # those that may be called
    enforced: Container[str] | None  # those whose schemas a grammar enforces; None with no grammar


class ReplyParser:
    """With no `form`, all is content."""

    def __init__(self, detokenizer: Detokenizer, form: ReplyForm | None = None) -> None:
        self._detokenizer = detokenizer
        self._steps: Steps[None] | None = None  # None once only content can follow
        self.reasoning_tokens = 0
        if form and (form.tools or form.thinking != "no"):
            self._tags = form.markup.tokens
            self._reader = Reader({ord(tag.text): tag.spelling for tag in self._tags.values()})
            self._steps = _read_reply(self._reader, form)
            next(self._steps)

    def push(self, token: int) -> list[Piece]:
        if self._steps is None:
            return [("content", text)] if (text := self._detokenizer.push(token)) else []
        reader, tag = self._reader, self._tags.get(token)
        reader.text += self._detokenizer.flush() + tag.text if tag else self._detokenizer.push(token)
        was_reasoning = reader.reasoning
        pieces = self._advance(self._steps)
        self.reasoning_tokens += was_reasoning or reader.reasoning
        return pieces

    def finish(self) -> list[Piece]:
        text = self._detokenizer.flush()
        if self._steps is None:
            return [("content", text)] if text else []
        self._reader.text += text
        self._reader.ended = True
        return self._advance(self._steps)

    def _advance(self, steps: Steps[None]) -> list[Piece]:
        if next(steps, True):
            self._steps = None
        pieces, self._reader.pieces = self._reader.pieces, []
        return pieces


class _Patterns(NamedTuple):
    think_open: Pattern[str]
    think_close: Pattern[str]
    call_open: Pattern[str]
    call_or_function_open: Pattern[str]
    call_close: Pattern[str]


@cache
def _patterns(markup: Markup) -> _Patterns:
    call_open, call_close = regex.escape(markup.call_open.text), regex.escape(markup.call_close.text)
    return _Patterns(
        regex.compile(SPACE + regex.escape(markup.think_open.text)),
        regex.compile(regex.escape(markup.think_close.text)),
        regex.compile(call_open),
        regex.compile(f"{call_open}|{FUNCTION_OPEN}"),
        regex.compile(f"{SPACE};" if markup.calls == "bare" else rf"[\s}}]{{0,64}}{call_close}"),
    )


def _read_reply(reader: Reader, form: ReplyForm) -> Steps[None]:
    patterns, content = _patterns(form.markup), Prose(reader, "content")
    if form.thinking == "open" or (
        form.thinking == "optional" and (yield from reader.take(patterns.think_open))
    ):
        yield from _read_reasoning(reader, patterns.think_close)
        content.markup()
        if not form.tools and (yield from reader.until(_WORD, content.write)):
            content.write(reader.skip(1))
    if form.tools:
        yield from _read_calls(reader, content, form)
    content.release()


def _read_reasoning(reader: Reader, close: Pattern[str]) -> Steps[None]:
    reasoning = Prose(reader, "reasoning")
    reasoning.markup()
    reader.reasoning = True
    if end := (yield from reader.until(close, reasoning.write)):
        reader.skip(end.end())
    else:
        reasoning.write(reader.rest())
    reader.reasoning = False


def _read_calls(reader: Reader, content: Prose, form: ReplyForm) -> Steps[None]:
    """A call without its tag counts only if it names a tool. With the tag, the client judges the name."""
    markup, patterns = form.markup, _patterns(form.markup)
    read, opening = read_json_call, patterns.call_open
    if markup.calls == "xml":
        read = XmlCalls(markup.call_close.text, form.tools, form.enforced).read
        if form.enforced is None:  # Qwen3-Coder often leaves the outer tag out
            opening = patterns.call_or_function_open
    may_be_bare = markup.calls == "bare"
    while True:
        tag = ""
        if not may_be_bare:
            if not (found := (yield from reader.until(opening, content.write))):
                return
            tag = "" if found[0] == FUNCTION_OPEN else reader.skip(found.end())
        if called := (yield from read(reader, content, tag, None if tag else form.tools)):
            yield from reader.take_markup(patterns.call_close)
        may_be_bare = called and markup.calls == "bare"
