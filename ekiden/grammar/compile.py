"""What a router and a worker must agree on, so that a grammar which passes the one runs on the other."""

from collections.abc import Mapping
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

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
    if problem := LLMatcher.validate_grammar(grammar, limits=_LIMITS):
        raise GrammarError(problem)


def load_vocabulary(folder: Path, vocab_size: int) -> LLTokenizer:
    try:
        return LLTokenizer((folder / "tokenizer.json").read_text(encoding="utf-8"), n_vocab=vocab_size)
    except (OSError, ValueError) as error:
        raise GrammarError(f"the model's tokenizer cannot be used with a grammar: {error}") from error


def compile_grammar(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
    if matcher.is_error():
        raise GrammarError(matcher.get_error())
    return matcher
