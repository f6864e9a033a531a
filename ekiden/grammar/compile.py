"""What a router and a worker must agree on, so that a grammar which passes the one runs on the other."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

T = TypeVar("T")

_STACK_BYTES = 256 << 20  # only the pages that are touched cost memory
_STACK_LOCK = threading.Lock()  # the size of new threads' stacks is one setting for the process
_LIMITS = LLParserLimits(verbose_errors=False)  # or messages would repeat the whole grammar and the reply
# Between two JSON tokens: a space, or a new line and its indentation. A model cannot loop on that.
_WHITESPACE = r"[ \t]|\n[ \t]{0,40}"


class GrammarError(Exception):
    """The grammar cannot be followed. The message is for the client."""


def with_json_options(schema: Mapping[str, object]) -> dict[str, object]:
    """The schema as it goes into a grammar. Options that it brought itself are dropped."""
    return {**schema, "x-guidance": {"whitespace_pattern": _WHITESPACE}}


def check_grammar(grammar: str) -> None:
    """Needs no vocabulary, so it cannot tell whether the tokens that a grammar names exist."""
    if problem := _on_deep_stack(lambda: LLMatcher.validate_grammar(grammar, limits=_LIMITS)):
        raise GrammarError(problem)


def load_vocabulary(folder: Path, vocab_size: int) -> LLTokenizer:
    try:
        return LLTokenizer((folder / "tokenizer.json").read_text(encoding="utf-8"), n_vocab=vocab_size)
    except (OSError, ValueError) as error:
        raise GrammarError(f"the model's tokenizer cannot be used with a grammar: {error}") from error


def compile_grammar(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    matcher = _on_deep_stack(lambda: LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS))
    if matcher.is_error():
        raise GrammarError(matcher.get_error())
    return matcher


def _on_deep_stack(call: Callable[[], T]) -> T:
    """llguidance recurses along references and over an object's keys. An overflow would end the process."""
    with ThreadPoolExecutor(1, "llguidance") as thread:
        with _STACK_LOCK:
            usual_bytes = threading.stack_size(_STACK_BYTES)
            try:
                outcome = thread.submit(call)
            finally:
                threading.stack_size(usual_bytes)
        return outcome.result()
